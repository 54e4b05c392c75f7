"""The application of a fault run. It obeys a pipe, and writes down each path that was stored.

A line is a command and its words. A command that has a name ends by writing that down.
"""

import os
import signal
import sqlite3
import threading
import time
from contextlib import closing

from retryledger import Ledger, Request

HOT_JOBS = 5


def path_of(number):
    """Every tenth job is enqueued in the application's own transaction, and two are in a line."""
    if number % 5 == 0:
        return f"/line/{number // 25}/{number}"
    return f"/order/{number}" if number % 10 == 3 else f"/job/{number}"


class Application:
    def __init__(self, base):
        self.base, self.db = base, os.environ["RETRYLEDGER_DB"]
        self.ledger = Ledger(config="retryledger.toml")
        self._acknowledged = os.open("acknowledged", os.O_WRONLY | os.O_APPEND)

    def say(self, *words):
        os.write(self._acknowledged, f"{' '.join(words)}\n".encode())

    def request(self, path):
        line = path.rpartition("/")[0] if path.startswith("/line/") else None
        return Request(self.base + path, body=path, if_new=True, ordering_key=line)

    def connect(self):
        if not self.db.startswith("postgres"):
            return sqlite3.connect(self.db, timeout=30)
        import psycopg

        return psycopg.connect(self.db)

    def order(self, connection, path):
        """Save a row of our own and ask for its job, in one transaction."""
        connection.execute(f"INSERT INTO orders VALUES ('{path}') ON CONFLICT DO NOTHING")
        self.ledger.enqueue_many([self.request(path)], connection=connection)

    def enqueue(self, *paths):
        orders = [path for path in paths if path.startswith("/order/")]
        self.ledger.enqueue_many(self.request(path) for path in paths if path not in orders)
        for path in orders:
            with closing(self.connect()) as connection:
                self.order(connection, path)
                connection.commit()
        self.say(*paths)

    def press(self):
        """An operator who keeps asking, so that the budget has something to stop."""
        hot = (f"/hot/{number}" for number in range(HOT_JOBS))
        self.ledger.enqueue_many(
            Request(self.base + path, body=path, trigger="explicit") for path in hot
        )

    def roll_back(self, name):
        with closing(self.connect()) as connection:
            self.order(connection, f"/never/{name}")
            time.sleep(0.1)  # long enough for a worker to see it, if it could
            connection.rollback()
        self.say(name)

    def die_mid_transaction(self, name):
        if (child := os.fork()) == 0:
            try:
                connection = self.connect()
                self.order(connection, f"/never/{name}")
                time.sleep(0.1)
            finally:
                os.kill(os.getpid(), signal.SIGKILL)
        os.waitpid(child, 0)
        self.say(name)

    def fork(self, name, whose):
        """The child enqueues before and after its parent closes, and a thread during the fork."""

        def one(using, part):
            using.enqueue_many([self.request(path := f"/job/{name}-{part}")])
            self.say(path)

        thread = threading.Thread(target=lambda: [one(self.ledger, number) for number in range(3)])
        thread.start()
        (closed, closing_it), (started, starting) = os.pipe(), os.pipe()
        if (child := os.fork()) == 0:
            try:
                os.close(closing_it)
                using = self.ledger if whose == "inherited" else Ledger(config="retryledger.toml")
                one(using, "before")
                os.close(starting)
                os.read(closed, 1)
                one(using, "after")
            finally:
                os._exit(0)
        os.close(starting)
        os.read(started, 1)
        thread.join()
        self.ledger.close()
        for descriptor in (closing_it, closed, started):
            os.close(descriptor)
        os.waitpid(child, 0)
        self.say(name)


def serve(base, pipe):
    application = Application(base)
    with open(pipe) as commands:
        for line in commands:
            command, *words = line.split()
            getattr(application, command)(*words)
