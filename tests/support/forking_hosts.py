"""Programs that fork, or otherwise mistreat an open ledger. Each prints the jobs it was promised.

They run in a process of their own, since pytest's has threads and connections that are not theirs.
"""

import ctypes
import multiprocessing
import os
import shutil
import sqlite3
import sys
import threading
import traceback
from contextlib import suppress
from datetime import UTC, datetime

from retryledger import Ledger, NotFound, StoreError


def enqueue(ledger, name, count=3):
    for number in range(count):
        job = ledger.enqueue(f"https://api.example/{name}/{number}").job
        os.write(1, f"{job.url}\n".encode())


def forked(child, fork=os.fork):
    """Start `child`, which takes a function that pauses it. Return how to resume and await it."""
    (wait, resume), (paused, pausing) = os.pipe(), os.pipe()
    if pid := fork():
        os.close(pausing)
        os.read(paused, 1)

        def finish():
            os.write(resume, b".")
            assert os.waitpid(pid, 0)[1] == 0

        return finish
    try:
        child(lambda: (os.write(pausing, b"."), os.read(wait, 1)))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def around_a_pause(ledger_of):
    def child(pause):
        ledger = ledger_of()
        enqueue(ledger, "before")
        pause()
        enqueue(ledger, "after")

    return child


def parent_closes(db, ledger, fork=os.fork):
    finish = forked(around_a_pause(lambda: ledger), fork)
    ledger.close()
    finish()


def child_opens_its_own(db, ledger):
    finish = forked(around_a_pause(lambda: Ledger(db)))
    with suppress(NotFound):
        ledger.job("https://api.example/none")
    ledger.close()
    finish()


def child_closes(db, ledger):
    forked(lambda pause: ledger.close())()
    enqueue(ledger, "before")
    enqueue(ledger, "after")


def fork_in_c(db, ledger):
    """As uWSGI does it, with none of Python's hooks."""
    parent_closes(db, ledger, ctypes.PyDLL(None).fork)


def daemon(db, ledger):
    def child(pause):
        pause()
        os.closerange(3, 256)
        enqueue(ledger, "before")
        enqueue(ledger, "after")

    finish = forked(child)
    ledger.close()
    finish()


def pool_beside_a_busy_thread(db, ledger):
    stop = threading.Event()

    def busy():
        for number in iter(lambda: stop.is_set() or os.urandom(4).hex(), True):
            enqueue(ledger, number, 1)

    thread = threading.Thread(target=busy)
    thread.start()
    fork = multiprocessing.get_context("fork")
    children = [fork.Process(target=enqueue, args=(ledger, n)) for n in range(4)]
    for child in children:
        child.start()
    stop.set()
    thread.join()
    ledger.close()
    for child in children:
        child.join()
        assert child.exitcode == 0


def thread_stuck_in_a_transaction(db, ledger):
    inside, go_on = threading.Event(), threading.Event()
    parent = os.getpid()

    def clock():
        """The store asks for the time inside its transaction."""
        if os.getpid() == parent:
            inside.set()
            go_on.wait()
        return datetime.now(UTC)

    def child(pause):
        pause()
        enqueue(ledger, "after")

    ledger._store.clock = clock
    thread = threading.Thread(target=enqueue, args=(ledger, "before"))
    thread.start()
    inside.wait()
    finish = forked(child)
    go_on.set()
    thread.join()
    ledger.close()
    finish()


def copies_the_file(db, ledger):
    """Closing any descriptor of a file drops all of the process's POSIX locks on it."""

    def visitor(pause):
        pause()
        Ledger(db).close()

    finish = forked(visitor)
    enqueue(ledger, "before")
    for suffix in ("", "-shm"):
        shutil.copy(db + suffix, f"{db}.copy")
    finish()
    enqueue(ledger, "after")
    os._exit(0)


def own_connection_crosses_the_fork(db, ledger):
    own = sqlite3.connect(db)
    own.execute("SELECT * FROM rl_meta").fetchall()
    finish = forked(around_a_pause(lambda: ledger))
    ledger.close()
    own.close()
    finish()


def own_connection_outlives_the_log(db, ledger):
    """Nothing can be stored safely in such a child, so nothing may be promised."""
    own = sqlite3.connect(db)
    own.execute("SELECT * FROM rl_meta").fetchall()

    def child(pause):
        pause()
        try:
            enqueue(ledger, "lost")
        except StoreError as error:
            if "before forking" in str(error):
                return
        raise AssertionError("it was not refused")

    finish = forked(child)
    ledger.close()
    own.close()
    finish()
    enqueue(ledger, "before")
    enqueue(ledger, "after")


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        name, _, url = argument.partition("=")

        def scenario(pause, name=name, url=url):
            opened = Ledger(url)
            enqueue(opened, "first", 1)
            globals()[name](url, opened)

        forked(scenario)()
        os.write(1, b"end\n")
