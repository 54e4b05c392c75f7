"""The faults of a fault run. Each is injected into real processes, and takes a seeded `chance`."""

import os
import resource
import signal
import sqlite3
import subprocess
import time
from contextlib import closing, contextmanager, suppress

import psycopg

from retryledger import Request, Select, StoreError

CLAIM_TIMEOUT = 1.5
PAST_A_CLAIM = CLAIM_TIMEOUT + 0.5


@contextmanager
def small_disk(folder, size="500m"):
    """Mount a disk that can really fill up, and say whether that was allowed: it takes root."""
    command = ["mount", "-t", "tmpfs", "-o", f"size={size},mode=1777", "tmpfs", folder]
    mounted = os.geteuid() == 0 and subprocess.run(command, check=False).returncode == 0
    try:
        yield mounted
    finally:
        if mounted:
            subprocess.run(["umount", "--lazy", folder], check=True)


# Workers die, or the store goes away. These take turns, so that no death can excuse a job that
# is delivered twice after an outage.


def kill_worker(run, chance):
    run.kill(chance.choice(run.workers))


def restart_database(run, chance):
    """PostgreSQL crashes and recovers. SQLite lives in its processes, so they all die at once."""
    if run.postgres:
        with run.outage():
            run.postgres.stop("immediate")
            run.postgres.start()
    else:
        run.kill(*run.workers, run.enqueuer)


def long_outage(run, chance):
    """Nobody can write for longer than a claim, while workers hold replies."""
    with run.outage():
        if run.postgres:
            connection, lock = psycopg.connect(run.db), "LOCK TABLE rl_events IN EXCLUSIVE MODE"
        else:
            connection, lock = sqlite3.connect(run.db, timeout=60), "BEGIN IMMEDIATE"
        with closing(connection), suppress(psycopg.OperationalError):
            connection.execute(lock)
            time.sleep(PAST_A_CLAIM)


def silence_proxy(run, chance):
    """The connections to PostgreSQL stay open, and carry nothing for longer than a claim.

    One time in five they stay so for good, and the workers have to find that out for themselves.
    """
    for_good = run.injected["silence_proxy"] % 5 == 0
    with run.cut_off(*run.workers * for_good), run.outage():
        run.proxy.silence()
        time.sleep(PAST_A_CLAIM)
        run.proxy.resume(old=not for_good)
        if for_good:
            run.expect_requests("the workers stayed on a silent connection")
            run.proxy.cut()


def fill_disk(run, chance):
    with run.outage():
        if not run.postgres:  # or SQLite would go on reusing the space that its log already has
            with closing(sqlite3.connect(run.db, timeout=1)) as connection, suppress(sqlite3.Error):
                connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        filler = run.disk / "filler"
        with filler.open("wb", buffering=0) as file, suppress(OSError):
            while True:
                file.write(bytes(2**20))
        time.sleep(0.5)
        filler.unlink()
        if run.postgres:
            run.postgres.revive()


def fork_application_alone(run, chance):
    """Only the last process to close a SQLite file can harm a child, so let the parent be that."""
    with run.without_workers():
        fork_application(run, chance)


# A worker stalls


def freeze_worker(run, chance):
    """Past the claim timeout, and perhaps while it holds the store's lock."""
    worker = chance.choice(run.workers)
    # On SQLite, the one lock that it may hold stalls every other worker too.
    with run.cut_off(*([worker] if run.postgres else run.workers)):
        worker.with_children(os.kill, signal.SIGSTOP)
        time.sleep(PAST_A_CLAIM)
        worker.with_children(os.kill, signal.SIGCONT)


def starve_of_descriptors(run, chance):
    """A worker can open no file or socket, just as its connections have to be replaced.

    It takes turns with outages. A worker that cannot connect again after one looks dead to others.
    """
    with run.reconnecting:
        worker, usual = chance.choice(run.workers), resource.getrlimit(resource.RLIMIT_NOFILE)
        worker.with_children(resource.prlimit, resource.RLIMIT_NOFILE, (8, usual[1]))
        drop_connections(run, chance)
        time.sleep(0.3)
        worker.with_children(resource.prlimit, resource.RLIMIT_NOFILE, usual)


# The application


def kill_enqueuer(run, chance):
    run.kill(run.enqueuer)


def fork_application(run, chance):
    run.tell("fork", chance.choice(["inherited", "own"]))


def roll_back_caller(run, chance):
    run.tell("roll_back")


def kill_caller(run, chance):
    run.tell("die_mid_transaction")


# The network


def drop_connections(run, chance):
    """Those to the HTTP server, or those to PostgreSQL."""
    if run.postgres and chance.random() < 0.5:
        run.proxy.cut()
    else:
        run.server.drop_connections()


def close_kept_alive(run, chance):
    """For a while the server promises to keep each connection, and closes it after the reply."""
    run.closing_until = time.monotonic() + 0.5


# The rows

# For each part of a job: its table, its column, and which of the job's rows.
_PARTS = {
    "snapshot": ("rl_jobs", "snapshot", "id = ?"),
    "event": ("rl_events", "state", "originator_id = ? AND originator_version = 1"),
    "payload": ("rl_blobs", "data", "job_id = ? AND role = 'payload'"),
}


def damage_row(run, chance):
    """Of a job that is yet to be sent. The damage stays until the run is judged."""
    part = list(_PARTS)[run.injected["damage_row"] % len(_PARTS)]
    table, column, row = _PARTS[part]
    path = f"/job/damaged-{run.injected['damage_row']}"
    asked = Request(run.server.url(path), body=path, delay=0.5, if_new=True)
    id = _until_stored(lambda: run.ledger.enqueue_many([asked]))[0].job.id
    run.promised.add(path)
    sql = f"SELECT {column} FROM {table} WHERE {row}"
    sound = _until_stored(lambda: run.store.read(lambda t: t.session.value(sql, id)))
    spoilt = sound[:-3]  # for a payload, that only shortens its body
    update = f"UPDATE {table} SET {column} = ? WHERE {column} = ? AND {row}"
    _until_stored(lambda: run.store.write(lambda t: t.session.execute(update, spoilt, sound, id)))
    run.damaged[id, part] = update, sound, spoilt, id


def purge_customer(run, chance):
    """Each time the same keys are used again, so the jobs have the ids of those purged before."""
    number, start = run.injected["purge_customer"], time.monotonic()
    paths = [f"/leaver/{number}/{key}" for key in range(6)]
    requests = [
        Request(
            run.server.url(path), key=path[-1], body=path, tag="leaver", delay=delay, if_new=True
        )
        for path, delay in zip(paths, [None] * 4 + [3] * 2, strict=True)
    ]
    _until_stored(lambda: run.ledger.enqueue_many(requests))
    time.sleep(chance.uniform(0, 0.3))
    _until_stored(lambda: run.ledger.purge(Select(tag="leaver")))
    if time.monotonic() < start + 3:
        run.forbidden.update(paths[4:])


def _until_stored(call):
    """Another fault may have the store down just now."""
    for _ in range(100):
        with suppress(StoreError):
            return call()
        time.sleep(0.1)
    return call()


# The groups strike at the same time, each with one fault after another. The numbers are how many
# of each fault go into every 100.
GROUPS = (
    {
        kill_worker: 22,
        restart_database: 1,
        long_outage: 1,
        silence_proxy: 1,
        fill_disk: 1,
        fork_application_alone: 1,
    },
    {freeze_worker: 2, starve_of_descriptors: 8},
    {kill_enqueuer: 9, fork_application: 5, roll_back_caller: 7, kill_caller: 7},
    {drop_connections: 15, close_kept_alive: 10},
    {damage_row: 7, purge_customer: 3},
)


def possible(run, *, small_disk):
    """How many of each fault that this store and this machine allow go into a round."""
    left_out = {
        fork_application_alone if run.postgres else silence_proxy,
        None if small_disk else fill_disk,
        None if hasattr(resource, "prlimit") else starve_of_descriptors,  # only Linux has it
    }
    return {fault: n for group in GROUPS for fault, n in group.items() if fault not in left_out}
