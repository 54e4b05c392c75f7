"""One of several processes that write to a ledger at once: `racer.py DB PART NAME`."""

import random
import sys

import psycopg

from retryledger import Ledger, Request

A = "https://api.example"


def mixed(ledger, name):
    """Requests for jobs that the others ask for too, in any order, and for jobs of its own."""
    rng = random.Random(name)
    for turn in range(12):
        common = [f"{A}/{turn}/{number}" for number in range(8)]
        rng.shuffle(common)
        receipts = ledger.enqueue_many([*common, f"{A}/own/{name}/{turn}"])
        print(*(r.job.id for r in receipts if r.status == "queued"), flush=True)
        ledger.hit(common[0])


def tagged(ledger, name):
    """Ever more jobs under one tag, until one of them starts paused."""
    number = 0
    while not ledger.enqueue(f"{A}/{name}/{number}", tag="shop").job.paused:
        print(number := number + 1, flush=True)


def in_order(ledger, name):
    """Jobs in one line and changes to one job, by way of the inbox and directly."""
    rng = random.Random(name)
    with psycopg.connect(sys.argv[1].partition("?")[0], autocommit=True) as connection:
        for number in range(25):
            requests = [
                Request(f"{A}/{name}/{number}", ordering_key=name),
                Request(f"{A}/latest/{name}/{number}", key=name),
            ]
            ledger.enqueue_many(requests, connection=connection if rng.random() < 0.8 else None)
            if rng.random() < 0.3:
                ledger.counts()  # which applies anyone's rows


if __name__ == "__main__":
    with Ledger(sys.argv[1]) as opened:
        print("ready", flush=True)
        sys.stdin.read()
        globals()[sys.argv[2]](opened, sys.argv[3])
