"""The application of a chaos run. It obeys standard input, and prints each path that was stored.

A line is a command and its words. A command that has a name ends by printing that.
"""

import os
import signal
import sqlite3
import sys
import threading
import time
from contextlib import closing

from retryledger import Ledger, Request

DB = os.environ["RETRYLEDGER_DB"]


def say(*words):
    os.write(1, f"{' '.join(words)}\n".encode())


def request(path):
    return Request(base + path, body=path, if_new=True)


def connect():
    if not DB.startswith("postgres"):
        return sqlite3.connect(DB, timeout=30)
    import psycopg

    return psycopg.connect(DB)


def order(connection, path):
    """Save a row of our own and ask for its job, in one transaction."""
    connection.execute(f"INSERT INTO orders VALUES ('{path}') ON CONFLICT DO NOTHING")
    ledger.enqueue_many([request(path)], connection=connection)


def enqueue(*paths):
    ledger.enqueue_many(request(path) for path in paths if path.startswith("/job/"))
    for path in paths:
        if path.startswith("/order/"):
            with closing(connect()) as connection:
                order(connection, path)
                connection.commit()
    say(*paths)
    # An operator who keeps asking, so that the budget has something to stop.
    hot = (f"/hot/{number}" for number in range(hot_jobs))
    ledger.enqueue_many(Request(base + path, body=path, trigger="explicit") for path in hot)


def roll_back(name):
    with closing(connect()) as connection:
        order(connection, f"/never/{name}")
        time.sleep(0.3)  # long enough for a worker to see it, if it could
        connection.rollback()


def die_mid_transaction(name):
    if (child := os.fork()) == 0:
        try:
            connection = connect()
            order(connection, f"/never/{name}")
            time.sleep(0.3)
        finally:
            os.kill(os.getpid(), signal.SIGKILL)
    os.waitpid(child, 0)


def fork(name, whose):
    """The child enqueues before and after its parent closes, and a thread does during the fork."""

    def one(using, part):
        using.enqueue_many([request(path := f"/job/{name}-{part}")])
        say(path)

    thread = threading.Thread(target=lambda: [one(ledger, number) for number in range(3)])
    thread.start()
    (closed, closing_it), (started, starting) = os.pipe(), os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.close(closing_it)
            using = ledger if whose == "inherited" else Ledger(config="retryledger.toml")
            one(using, "before")
            os.close(starting)
            os.read(closed, 1)
            one(using, "after")
        finally:
            os._exit(0)
    os.close(starting)
    os.read(started, 1)
    thread.join()
    ledger.close()
    for descriptor in (closing_it, closed, started):
        os.close(descriptor)
    os.waitpid(child, 0)


ledger, base, hot_jobs = Ledger(config="retryledger.toml"), sys.argv[1], int(sys.argv[2])
for line in sys.stdin:
    command, *words = line.split()
    globals()[command](*words)
    if command != "enqueue":
        say(words[0])
