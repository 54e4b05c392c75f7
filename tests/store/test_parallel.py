"""Writers on PostgreSQL work at once, and every guarantee holds among them."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import psycopg
import pytest
from processes import until
from proxy import Proxy

from retryledger import Ledger, Request, Select, StoreUnavailable, Worker
from retryledger.adapters.store.backends import postgres as backend
from retryledger.adapters.store.backends import postgres_connection
from retryledger.testing import Harness

A = "https://api.example"
RACER = Path(__file__).parent.parent / "support" / "racer.py"


@contextmanager
def racing(db, part, names="abc"):
    """Processes that all start their part at the same moment."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        racers = []
        for name in names:
            racer = subprocess.Popen([sys.executable, RACER, db, part, name], **pipes)
            racers.append(stack.enter_context(racer))
            stack.callback(racer.kill)
        assert {racer.stdout.readline() for racer in racers} == {"ready\n"}
        for racer in racers:
            racer.stdin.close()
        yield racers
        assert [racer.wait(60) for racer in racers] == [0] * len(racers)


def connect(db, **options):
    return psycopg.connect(db.partition("?")[0], **options)


def test_racing_processes_make_each_job_once_and_a_follower_misses_nothing(shared_db):
    followed = []
    with Ledger(shared_db) as ledger:
        with racing(shared_db, "mixed") as racers:
            going = True
            while going:
                going = any(racer.poll() is None for racer in racers)
                followed += ledger.events(after=followed[-1].position if followed else 0)
            made = [id for racer in racers for id in racer.stdout.read().split()]
        jobs = ledger.jobs(limit=1000)
        assert sorted(made) == sorted(job.id for job in jobs)
        assert (len(jobs), sum(job.hits for job in jobs)) == (12 * 8 + 12 * 3, 12 * 3)
        assert followed == list(ledger.events())
        for job in jobs:
            versions = [event.version for event in followed if event.job_id == job.id]
            assert versions == list(range(1, job.version + 1))
        assert (ledger.counts()["queued"], ledger.verify()) == (len(jobs), {})


def test_no_commit_overtakes_one_that_has_its_positions(postgres_db):
    """A follower that read the later position would never come back for the earlier."""
    waiting = "SELECT count(*) FROM pg_locks WHERE NOT granted"
    with (
        Ledger(postgres_db) as ledger,
        ThreadPoolExecutor(2) as pool,
        connect(postgres_db) as admin,
    ):
        job = ledger.enqueue(A).job
        admin.execute(f"SELECT FROM {postgres_db.partition('=')[2]}.rl_counters FOR UPDATE")
        pool.submit(ledger.enqueue, f"{A}/stalled")
        until(lambda: admin.execute(waiting).fetchone() == (1,))
        hit = pool.submit(ledger.hit, job)  # it changes no counter
        until(lambda: hit.done() or admin.execute(waiting).fetchone() == (2,))
        followed = list(ledger.events())
        admin.rollback()
        pool.shutdown()
        followed += ledger.events(after=followed[-1].position)
        assert [event.type for event in followed] == ["created", "created", "hit"]


def test_no_job_slips_past_the_pause_of_its_tag(postgres_db):
    with Ledger(postgres_db) as ledger:
        with racing(postgres_db, "tagged") as racers:
            for racer in racers:
                racer.stdout.readline()
            ledger.pause(Select(tag="shop"))
        assert {job.paused for job in ledger.jobs(limit=10**6)} == {True}


def test_requests_keep_their_order_whoever_applies_the_inbox(postgres_db):
    with Ledger(postgres_db) as ledger:
        with racing(postgres_db, "in_order") as racers:
            while any(racer.poll() is None for racer in racers):
                ledger.counts()
        ledger.counts()
        urls = [event.data["url"] for event in ledger.events() if event.data.get("url")]
        for start in [f"{A}/{part}{name}/" for name in "abc" for part in ("", "latest/")]:
            numbers = [int(url.removeprefix(start)) for url in urls if url.startswith(start)]
            assert numbers == list(range(25)), start
        assert ledger.verify() == {}


@pytest.mark.parametrize(
    "options",
    [{}, {"json": {"a": 1}, "tag": "shop", "ordering_key": "7", "priority": 1}, {"key": "old"}],
    ids=["plain", "with everything", "asked for again"],
)
def test_an_enqueue_takes_at_most_three_round_trips(postgres, postgres_db, options):
    with Proxy(postgres.port) as proxy, Ledger(proxy.url(postgres_db)) as ledger:
        ledger.enqueue(f"{A}/old", key="old", tag="shop")
        before = proxy.round_trips
        ledger.enqueue(A, **options)
        assert proxy.round_trips - before <= 3


@contextmanager
def frozen(postgres, db, call, at=b";COMMIT"):
    """Another client, whose link freezes in the midst of a call until the block ends."""
    with (
        patch.object(postgres_connection, "QUIET", 60),  # it does not help itself
        patch.dict(backend._FROZEN_AFTER, write=600),  # nor does the server give up on it
        Proxy(postgres.port) as proxy,
        Ledger(proxy.url(db)) as client,
        ThreadPoolExecutor(1) as pool,
    ):
        silenced = proxy.silence_at(at)
        called = pool.submit(call, client)
        assert silenced.wait(30)
        try:
            yield
        finally:
            proxy.resume()
        called.result()


@contextmanager
def working(db):
    with Ledger(db) as ledger, ThreadPoolExecutor(1) as pool:
        worker = Worker(ledger)
        running = pool.submit(asyncio.run, worker.run())
        try:
            yield
        finally:
            worker.stop()
        running.result()


def test_a_frozen_client_holds_up_only_the_job_that_it_has(postgres, postgres_db, server, caplog):
    def change(client):
        client.enqueue(server.url("/held"), key="held", body="new", tag="shop", ordering_key="1")

    with Ledger(postgres_db) as ledger, ExitStack() as stack:
        ledger.enqueue(server.url("/held"), key="held", tag="shop")
        with frozen(postgres, postgres_db, change):
            stack.enter_context(working(postgres_db))
            other = ledger.enqueue(server.url("/other"), tag="shop", ordering_key="1").job
            with connect(postgres_db) as connection:
                ledger.enqueue(server.url("/inbox"), connection=connection)
            until(lambda: ledger.counts()["succeeded"] == 2)
            assert (ledger.hit(other).hits, len(list(ledger.events()))) == (1, 8)
            assert "decision=retry" not in caplog.text  # no wait lasted even a second
            with pytest.raises(StoreUnavailable, match=r"lock|time limit"):
                ledger.enqueue(server.url("/held"), key="held", timeout=0.2)
        until(lambda: ledger.counts()["succeeded"] == 3)
        assert (server.seen[-1].body, len(server.seen), ledger.verify()) == (b"new", 3, {})


def test_a_client_that_stays_frozen_loses_the_job_that_it_has(postgres, postgres_db):
    with Ledger(postgres_db) as ledger, ExitStack() as stack:
        job = ledger.enqueue(A).job

        def hold_the_job(client):
            with patch.dict(backend._FROZEN_AFTER, write=1):
                client._store.write(lambda transaction: transaction.job(job.id))

        stack.enter_context(frozen(postgres, postgres_db, hold_the_job))
        assert ledger.hit(job).hits == 1


@pytest.mark.parametrize("action", ["pause", "resume"])
def test_an_enqueue_that_commits_after_a_pause_has_changed_obeys_it(postgres, postgres_db, action):
    with Ledger(postgres_db) as ledger:
        if action == "resume":
            ledger.pause(Select(tag="shop"))
        with frozen(postgres, postgres_db, lambda client: client.enqueue(A, tag="shop")):
            getattr(ledger, action)(Select(tag="shop"))
        assert ledger.job(A).paused == (action == "pause")


def test_inbox_rows_wait_only_behind_those_of_their_own_key(postgres, postgres_db, server):
    def through_the_inbox(*requests):
        with connect(postgres_db) as connection:
            ledger.enqueue_many(requests, connection=connection)

    with Ledger(postgres_db) as ledger, ExitStack() as stack:
        through_the_inbox(Request(server.url("/created"), ordering_key="7"))
        with frozen(postgres, postgres_db, Ledger.counts, at=b"created.v"):
            through_the_inbox(
                Request(server.url("/deleted"), ordering_key="7"), server.url("/other")
            )
            stack.enter_context(working(postgres_db))
            until(lambda: any(event.type == "succeeded" for event in ledger.events()))
            assert [seen.path for seen in server.seen] == ["/other"]
        until(lambda: len(server.seen) == 3)
        assert [seen.path for seen in server.seen] == ["/other", "/created", "/deleted"]


@pytest.mark.parametrize("by", ["id", "url", "key", "tag"])
def test_a_command_waits_for_a_frozen_writers_inbox_rows_only_if_it_is_about_them(
    postgres, postgres_db, by, caplog
):
    def enqueue(name, **options):
        job = ledger.enqueue(f"{A}/{name}", key=name, tag=name, **options).job
        return Select(url=job.id) if by == "id" else Select(**{by: getattr(job, by)})

    with Ledger(postgres_db) as ledger, ThreadPoolExecutor(1) as pool:
        other = enqueue("other")
        with connect(postgres_db) as connection:
            held = enqueue("held", connection=connection)
        with frozen(postgres, postgres_db, Ledger.counts, at=b"created.v"):
            assert (len(ledger.cancel(other)), "decision=retry" in caplog.text) == (1, False)
            waiting = pool.submit(ledger.cancel, held)
            with connect(postgres_db, autocommit=True) as admin:
                until(lambda: admin.execute("SELECT 1 FROM pg_locks WHERE NOT granted").fetchone())
        assert [receipt.job.key for receipt in waiting.result()] == ["held"]


def test_nothing_notifies_and_no_payload_stands_in_a_statement(postgres, postgres_db):
    """NOTIFY makes the server's commits queue, and statements are shown and logged."""
    secret = b"made-up-token"
    for text in (b"notify", b"NOTIFY", secret.hex().encode()):
        with Proxy(postgres.port) as proxy, Harness(db=proxy.url(postgres_db)) as h:
            seen = proxy.silence_at(text, delivered=True)
            h.ledger.enqueue(A, key=text.hex(), body=secret)
            with connect(proxy.url(postgres_db)) as connection:
                h.ledger.enqueue(f"{A}/{text.hex()[:9]}", connection=connection)
            assert (h.run().succeeded, seen.is_set()) == (2, False)
