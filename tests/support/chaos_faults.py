"""The faults of a chaos run. Each is injected into real processes and undone before it returns."""

import os
import signal
import sqlite3
import subprocess
import time
from contextlib import closing, contextmanager, suppress

import psycopg

CLAIM_TIMEOUT = 2


@contextmanager
def small_disk(folder, size="400m"):
    """Mount a disk that can really fill up, and say whether that was allowed: it takes root."""
    command = ["mount", "-t", "tmpfs", "-o", f"size={size},mode=1777", "tmpfs", folder]
    mounted = os.geteuid() == 0 and subprocess.run(command, check=False).returncode == 0
    try:
        yield mounted
    finally:
        if mounted:
            subprocess.run(["umount", "--lazy", folder], check=True)


def kill_worker(run):
    run.chance.choice(run.workers).kill()


def kill_enqueuer(run):
    run.enqueuer.kill()


def freeze_worker(run):
    """Past the claim timeout, and perhaps while it holds the store's lock."""
    worker = run.chance.choice(run.workers)
    worker.send_signal(signal.SIGSTOP)
    time.sleep(CLAIM_TIMEOUT + 0.5)
    worker.send_signal(signal.SIGCONT)


def restart_database(run):
    """PostgreSQL crashes and recovers. SQLite lives in its processes, so they all die at once."""
    if run.postgres:
        run.postgres.stop("immediate")
        run.postgres.start()
    else:
        for process in (*run.workers, run.enqueuer):
            process.kill()


def drop_connections(run):
    """Those to the HTTP server, and those to PostgreSQL."""
    run.server.drop_connections()
    if run.postgres:
        with psycopg.connect(run.postgres.url()) as connection:
            connection.execute(
                "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
                "WHERE application_name = 'retryledger'"
            )


def hold_lock(run):
    if run.postgres:
        connection, lock = psycopg.connect(run.db), "LOCK TABLE rl_events IN EXCLUSIVE MODE"
    else:
        connection, lock = sqlite3.connect(run.db, timeout=60), "BEGIN IMMEDIATE"
    with closing(connection):
        connection.execute(lock)
        time.sleep(CLAIM_TIMEOUT + 0.5)


def fill_disk(run):
    if not run.postgres:  # or SQLite would go on reusing the space that its log already has
        with closing(sqlite3.connect(run.db, timeout=1)) as connection, suppress(sqlite3.Error):
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    filler = run.disk / "filler"
    with filler.open("wb", buffering=0) as file, suppress(OSError):
        while True:
            file.write(bytes(2**20))
    time.sleep(1.5)
    filler.unlink()
    if run.postgres:
        run.postgres.revive()


# How many of each go into every 20 faults.
MIX = {
    kill_worker: 8,
    kill_enqueuer: 2,
    freeze_worker: 2,
    restart_database: 1,
    drop_connections: 4,
    hold_lock: 1,
    fill_disk: 2,
}
