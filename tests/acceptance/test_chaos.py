"""The short form of `make chaos`, and runs of broken code that its checks must catch."""

import chaos_faults as faults
import pytest
from chaos import CONFIG, HOT_JOBS, chaos
from servers import postgres_bin

from retryledger import Ledger
from retryledger.adapters.store import rebuild

pytestmark = pytest.mark.slow

# Of every five claims it stores four, and likewise of successes. It trusts any payload.
BROKEN_WORKER = """
import collections
from retryledger.adapters.payloads import Payload
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.worker import batch

append, counts = Transaction.append, collections.Counter()

def forgetful(transaction, step):
    counts[step.status] += 1
    forgets = step.status in ("claimed", "succeeded") and counts[step.status] % 5 == 1
    return step if forgets else append(transaction, step)

Transaction.append = forgetful
batch._payload_of = lambda ref, data: Payload.load(data)
"""
# It loses what a child enqueues, drops ordering keys, and commits a job whatever becomes of the
# caller's transaction.
BROKEN_ENQUEUER = """
import dataclasses, os
from retryledger import Ledger

enqueue_many, parent = Ledger.enqueue_many, os.getpid()

def careless(ledger, requests, connection=None):
    if connection:
        connection.rollback()
    requests = [dataclasses.replace(request, ordering_key=None) for request in requests]
    return enqueue_many(ledger, requests) if os.getpid() == parent else []

Ledger.enqueue_many = careless
"""


@pytest.mark.parametrize("store", ["sqlite", "postgres"])
def test_nothing_is_lost_doubled_or_misordered_under_faults(store, needs):
    if store == "postgres":
        needs(postgres_bin(), "PostgreSQL")
    report = chaos(store, jobs=100, faults=25)
    assert report["violations"] == {}
    assert report["faults"].keys() >= {"long_outage", "kill_worker", "purge_customer"}
    assert ("silence_proxy" in report["faults"]) == (store == "postgres")
    assert report["acknowledged"] > 100
    assert report["expired_claims"] > 0  # the faults did hit
    assert report["states"]["deferred"] >= HOT_JOBS


def test_the_checks_fail_when_the_code_is_broken(monkeypatch):
    monkeypatch.setattr(Ledger, "purge", lambda *_: None)
    monkeypatch.setattr(rebuild, "damaged_blobs", lambda _: [])
    plan = [faults.fork_application, faults.roll_back_caller, faults.purge_customer]
    report = chaos(
        "sqlite",
        jobs=80,
        faults=plan + [faults.damage_row] * 3,
        sabotage={"worker": BROKEN_WORKER, "enqueuer": BROKEN_ENQUEUER},
        config=CONFIG.replace("budget = 8", "budget = 50\nmax_attempts = 4"),
    )
    assert report["violations"].keys() >= {
        "a job was delivered twice, though no process died and no reply was lost",
        "jobs with an ordering key went out of order",
        "a request had no stored claim",
        "a job passed its cap",
        "a job passed its budget",
        "a damaged payload was sent",
        "verify missed a damaged row",
        "an acknowledged enqueue was lost",
        "an order and its job did not commit together",
        "a job that was never committed was sent",
        "a purged job remains",
        "a purged job was sent",
    }
