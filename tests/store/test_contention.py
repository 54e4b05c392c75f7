"""Many writers, locks and lost connections."""

import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta

import httpx
import psycopg
import pytest
from processes import until
from proxy import Proxy

from retryledger import Ledger, StoreError, StoreUnavailable, domain
from retryledger.testing import Harness, VirtualClock

A = "https://api.example/a"


def retried(caplog):
    return any("stage=contention" in record.getMessage() for record in caplog.records)


def test_ledgers_opened_together_on_an_empty_database_do_not_collide(shared_db):
    start = threading.Barrier(8)

    def open_and_enqueue(number):
        start.wait()
        with Ledger(shared_db) as ledger:
            return [ledger.enqueue(f"{A}/{n}").status for n in range(10)]

    with ThreadPoolExecutor(8) as pool:
        statuses = [s for some in pool.map(open_and_enqueue, range(8)) for s in some]
    assert (statuses.count("queued"), statuses.count("merged")) == (10, 70)
    with Ledger(shared_db) as ledger:
        assert ledger.verify() == {}


def test_a_slow_append_cannot_be_overtaken_so_projections_skip_nothing(shared_db, caplog):
    with Ledger(shared_db) as ledger, ThreadPoolExecutor(1) as pool:
        job, quick = ledger.enqueue(A).job, []

        def slow(transaction):
            transaction.append(domain.hit(transaction.job(job.id), transaction.now))
            transaction.flush()
            quick.append(pool.submit(ledger.hit, job))
            until(lambda: retried(caplog))

        ledger._store.write(slow)
        assert (quick[0].result().hits, ledger.verify()) == (2, {})


def test_a_version_conflict_is_retried_and_overwrites_nothing(harness):
    ledger = harness().ledger
    stale = [ledger.enqueue(A).job]
    ledger.hit(A)

    def pause(transaction):
        if stale:
            transaction._jobs[stale[0].id] = stale[0]
        job = stale.pop() if stale else transaction.job(domain.job_id(A))
        return transaction.append(domain.pause(job, transaction.now)).job

    job = ledger._store.write(pause)
    assert (job.hits, job.paused) == (1, True)


def test_a_lock_that_never_clears_is_a_clear_error(tmp_path):
    path = tmp_path / "ledger.db"
    with Ledger(path) as ledger, closing(sqlite3.connect(path)) as holder:
        holder.execute("BEGIN IMMEDIATE")
        with pytest.raises(StoreUnavailable, match="database is locked"):
            ledger._store.write(lambda transaction: None, patience=0)


def test_a_cron_run_with_nothing_in_flight_gives_up_on_a_locked_store(tmp_path, monkeypatch):
    monkeypatch.setattr("retryledger.worker.shift.PATIENCE", 0)
    path = tmp_path / "ledger.db"
    with Harness(db=path) as h, closing(sqlite3.connect(path)) as holder:
        h.ledger.enqueue(A)
        holder.execute("BEGIN IMMEDIATE")
        with pytest.raises(StoreUnavailable, match="locked"):
            h.ledger.work(once=True)
        assert h.requests == []


def test_a_200_that_arrives_while_sqlite_is_locked_is_stored_when_it_clears(tmp_path, caplog):
    path = tmp_path / "ledger.db"

    def lock_then_answer(request):
        holder.execute("BEGIN IMMEDIATE")
        pool.submit(lambda: until(lambda: retried(caplog)) and holder.rollback())
        return httpx.Response(200)

    with Harness([lock_then_answer], db=path) as h, ThreadPoolExecutor(1) as pool:
        holder = sqlite3.connect(path, check_same_thread=False)
        h.ledger.enqueue(A)
        h.run("24h")
        holder.close()
        assert (len(h.requests), h.ledger.job(A).state, retried(caplog)) == (1, "succeeded", True)


def test_a_deadlock_is_retried_and_costs_no_attempt(postgres_db, caplog):
    url, _, schema = postgres_db.partition("?schema=")

    def deadlock():
        """The server looks for one only once in each wait, so it may take several."""
        waiting = "SELECT count(*) FROM pg_locks WHERE NOT granted"
        while "deadlock detected" not in caplog.text:
            until(lambda: rival.execute(waiting).fetchone()[0] or "deadlock" in caplog.text)
            with rival.transaction(force_rollback=True):
                rival.execute(f"LOCK TABLE {schema}.rl_meta")  # which every writer holds
        rival.rollback()

    def answer(request):
        rival.execute("SET deadlock_timeout = '1min'")  # so that the worker is the victim
        rival.execute(f"LOCK TABLE {schema}.rl_submissions")
        pool.submit(deadlock)
        return httpx.Response(200)

    with (
        Harness([answer], db=f"{postgres_db}&options=-cdeadlock_timeout%3D200") as h,
        psycopg.connect(url) as rival,
        ThreadPoolExecutor() as pool,
    ):
        h.ledger.enqueue(A)
        h.run("24h")
        assert "deadlock detected" in caplog.text
        assert (len(h.requests), h.ledger.job(A).state) == (1, "succeeded")


@pytest.mark.parametrize("committed", [False, True], ids=["before commit", "after commit"])
@pytest.mark.parametrize("victim", ["created", "claimed", "succeeded"])
def test_a_connection_that_drops_around_a_commit_stores_once_and_sends_once(
    postgres, postgres_db, victim, committed
):
    with (
        Proxy(postgres.port) as proxy,
        Harness(db=proxy.url(postgres_db)) as h,
        ThreadPoolExecutor(1) as pool,
    ):
        silenced = proxy.silence_at(f"{victim}.v".encode(), delivered=committed)
        dropped = pool.submit(lambda: silenced.wait(30) and not proxy.cut())
        assert h.ledger.enqueue(A).status == "queued"
        h.run("24h")
        assert [e.type for e in h.ledger.history(A).events] == ["created", "claimed", "succeeded"]
        assert (len(h.requests), dropped.result()) == (1, True)


def test_two_reapers_make_one_expiry_and_the_late_success_ends_the_job(shared_db):
    def outlive_the_claim(request):
        clock = VirtualClock(h.clock.now + timedelta(seconds=600))

        def reap(_):
            with Ledger(shared_db, clock=clock, client=h.ledger._client) as other:
                other.work(once=True)

        with ThreadPoolExecutor(2) as pool:
            list(pool.map(reap, range(2)))
        return httpx.Response(200)

    with Harness([outlive_the_claim], db=shared_db) as h:
        h.ledger.enqueue(A)
        h.run()
        history = h.ledger.history(A)
        types = [e.type for e in history.events]
        assert (types.count("retry_scheduled"), history.state) == (1, "succeeded")


def test_a_result_that_is_stored_first_is_never_undone_by_a_reaper(harness):
    def finish_at_the_last_moment(request):
        h.clock.advance(601)
        return httpx.Response(200)

    h = harness([finish_at_the_last_moment])
    h.ledger.enqueue(A)
    h.run("24h")
    assert (len(h.requests), h.ledger.job(A).state) == (1, "succeeded")


def test_passwords_never_appear_in_errors(postgres):
    wrong = postgres.url().replace(postgres.PASSWORD, "hunter2")
    for url in (
        wrong,
        f"{wrong}?nonsense=1",
        wrong.replace("hunter2", "hun/ter2"),
        wrong.replace("hunter2", "hun@ter2"),
        wrong.replace("hunter2", "hun%ter2"),
    ):
        with pytest.raises((StoreError, ValueError)) as refused:
            Ledger(url)
        assert "hun" not in str(refused.value)
        assert "ter2" not in str(refused.value)


def test_tables_can_live_in_a_schema_of_their_own(postgres):
    with Ledger(postgres.url("Left")) as left, Ledger(postgres.url("user")) as right:
        left.enqueue(A)
        assert (len(left.jobs()), len(right.jobs())) == (1, 0)
    with psycopg.connect(postgres.url()) as connection:
        assert connection.execute('SELECT count(*) FROM "Left".rl_events').fetchone() == (1,)
