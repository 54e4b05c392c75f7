"""The short form of `make chaos`, and runs of broken code that its checks must catch."""

import sys

import chaos_faults as faults
import pytest
from chaos import CONFIG, ENQUEUER, HOT_JOBS, chaos
from servers import postgres_bin

from retryledger import Ledger
from retryledger.adapters.store import rebuild

pytestmark = pytest.mark.slow

# It sends one request in five without storing its claim, and trusts any payload.
BROKEN_WORKER = """
import itertools
from retryledger.adapters.payloads import Payload
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.cli import main
from retryledger.worker import batch

append, count = Transaction.append, itertools.count()

def forgetful(transaction, step):
    return step if step.status == "claimed" and next(count) % 5 == 0 else append(transaction, step)

Transaction.append = forgetful
batch._payload_of = lambda ref, data: Payload.load(data)
main()
"""
# It loses what a child enqueues, and commits a job whatever becomes of the caller's transaction.
BROKEN_ENQUEUER = """
import os, runpy, sys
from retryledger import Ledger

enqueue_many, parent = Ledger.enqueue_many, os.getpid()

def careless(ledger, requests, connection=None):
    if connection:
        connection.rollback()
    return enqueue_many(ledger, requests) if os.getpid() == parent else []

Ledger.enqueue_many = careless
runpy.run_path(sys.argv.pop(1))
"""


@pytest.mark.parametrize("store", ["sqlite", "postgres"])
def test_nothing_is_lost_or_sent_too_often_under_faults(store, needs):
    if store == "postgres":
        needs(postgres_bin(), "PostgreSQL")
    report = chaos(store, jobs=300, faults=len(faults.MIX))
    assert report["violations"] == {}
    assert report["acknowledged"] > 300
    assert report["expired_claims"] > 0  # the faults did hit
    assert report["states"]["deferred"] >= HOT_JOBS


def test_the_checks_fail_when_the_code_is_broken(monkeypatch):
    monkeypatch.setattr(Ledger, "purge", lambda *_: None)
    monkeypatch.setattr(rebuild, "damaged_blobs", lambda _: [])
    plan = [faults.fork_application, faults.roll_back_caller, faults.purge_customer]
    report = chaos(
        "sqlite",
        jobs=40,
        faults=plan + [faults.damage_row] * 3,
        worker=[sys.executable, "-c", BROKEN_WORKER],
        enqueuer=[sys.executable, "-c", BROKEN_ENQUEUER, ENQUEUER[1]],
    )
    assert report["violations"].keys() >= {
        "a request had no stored claim",
        "a damaged payload was sent",
        "verify missed a damaged row",
        "an acknowledged enqueue was lost",
        "an order and its job did not commit together",
        "a job that was never committed was sent",
        "a purged job remains",
        "a purged job was sent",
    }


def test_the_check_fails_when_the_cap_and_the_budget_are_loosened():
    loose = CONFIG.replace("budget = 8", "budget = 50\nmax_attempts = 4")
    report = chaos("sqlite", jobs=80, faults=0, config=loose)
    assert {"a job passed its cap", "a job passed its budget"} <= set(report["violations"])
