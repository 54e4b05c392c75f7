"""The short form of `make chaos`."""

import sys

import pytest
from chaos import CONFIG, HOT_JOBS, chaos
from servers import postgres_bin

# A worker that sends one request in five without storing its claim.
BROKEN = """
import itertools
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.cli import main

append, count = Transaction.append, itertools.count()

def forgetful(transaction, step):
    return step if step.status == "claimed" and next(count) % 5 == 0 else append(transaction, step)

Transaction.append = forgetful
main()
"""


@pytest.mark.parametrize("store", ["sqlite", "postgres"])
def test_nothing_is_lost_or_sent_too_often_under_faults(store, needs):
    if store == "postgres":
        needs(postgres_bin(), "PostgreSQL")
    report = chaos(store, jobs=400, faults=10)
    assert (report["violations"], report["acknowledged"]) == ({}, 400)
    assert report["expired_claims"] > 0  # the faults did hit
    assert report["states"]["deferred"] == HOT_JOBS


def test_the_check_fails_when_the_claim_is_broken():
    report = chaos("sqlite", jobs=60, faults=1, worker=[sys.executable, "-c", BROKEN])
    assert "a request had no stored claim" in report["violations"]


def test_the_check_fails_when_the_cap_and_the_budget_are_loosened():
    loose = CONFIG.replace("budget = 8", "budget = 50\nmax_attempts = 4")
    report = chaos("sqlite", jobs=80, faults=0, config=loose)
    assert {"a job passed its cap", "a job passed its budget"} <= set(report["violations"])
