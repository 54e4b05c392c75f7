"""The faults of a chaos run. Each is injected into real processes."""

import os
import resource
import signal
import sqlite3
import subprocess
import time
from contextlib import closing, contextmanager, suppress

import psycopg

from retryledger import Ledger, Request, Select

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


def fork_application(run):
    # Only the last process to close a SQLite file can harm a child, so sometimes let it be that.
    if not run.postgres and run.injected["fork_application"] % 4 == 0:
        for worker in run.workers:
            worker.kill()
            worker.wait()
    run.tell("fork", run.chance.choice(["inherited", "own"]))


def roll_back_caller(run):
    run.tell("roll_back")


def kill_caller(run):
    run.tell("die_mid_transaction")


def starve_of_descriptors(run):
    """Two workers can open no file or socket, just as their connections have to be replaced."""
    limits = {}
    for worker in run.chance.sample(run.workers, 2):
        with suppress(ProcessLookupError):
            limits[worker.pid] = resource.prlimit(worker.pid, resource.RLIMIT_NOFILE)
            resource.prlimit(worker.pid, resource.RLIMIT_NOFILE, (8, limits[worker.pid][1]))
    drop_connections(run)
    time.sleep(1)
    for pid, limit in limits.items():
        with suppress(ProcessLookupError):
            resource.prlimit(pid, resource.RLIMIT_NOFILE, limit)


def close_kept_alive(run):
    """For a while the server promises to keep each connection, and closes it after the reply."""
    run.closing_until = time.monotonic() + 3


# For each part of a job: its table, its column, and which of the job's rows.
_PARTS = {
    "snapshot": ("rl_jobs", "snapshot", "id = ?"),
    "event": ("rl_events", "state", "originator_id = ? AND originator_version = 1"),
    "payload": ("rl_blobs", "data", "job_id = ? AND role = 'payload'"),
}


def damage_row(run):
    """Of a job that is yet to be sent. The damage stays until the run is judged."""
    part = list(_PARTS)[run.injected["damage_row"] % len(_PARTS)]
    table, column, row = _PARTS[part]
    path = f"/job/damaged-{run.injected['damage_row']}"
    with Ledger(run.db, config=run.cli.folder / "retryledger.toml") as ledger:
        id = ledger.enqueue(run.server.url(path), body=path, delay=0.5).job.id
        run.promised.add(path)

        def spoil(transaction):
            sound = transaction.session.value(f"SELECT {column} FROM {table} WHERE {row}", id)
            spoilt = sound[:-3]  # for a payload, that only shortens its body
            update = f"UPDATE {table} SET {column} = ? WHERE {column} = ? AND {row}"
            transaction.session.execute(update, spoilt, sound, id)
            return update, sound, spoilt, id

        run.damaged[id, part] = ledger._store.write(spoil)


def purge_customer(run):
    """Each time the same keys are used again, so the jobs have the ids of those purged before."""
    number, start = run.injected["purge_customer"], time.monotonic()
    paths = [f"/leaver/{number}/{key}" for key in range(6)]
    with Ledger(run.db, config=run.cli.folder / "retryledger.toml") as ledger:
        ledger.enqueue_many(
            Request(run.server.url(path), key=path[-1], body=path, tag="leaver", delay=delay)
            for path, delay in zip(paths, [None] * 4 + [3] * 2, strict=True)
        )
        time.sleep(run.chance.uniform(0, 0.5))
        ledger.purge(Select(tag="leaver"))
    if time.monotonic() < start + 3:
        run.forbidden.update(paths[4:])


# How many of each go into every 40 faults.
MIX = {
    kill_worker: 10,
    kill_enqueuer: 3,
    freeze_worker: 2,
    restart_database: 1,
    drop_connections: 5,
    hold_lock: 1,
    fill_disk: 2,
    fork_application: 3,
    roll_back_caller: 2,
    kill_caller: 2,
    starve_of_descriptors: 2,
    close_kept_alive: 2,
    damage_row: 3,
    purge_customer: 2,
}
if not hasattr(resource, "prlimit"):  # only Linux can set another process's limits
    del MIX[starve_of_descriptors]
