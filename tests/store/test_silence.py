"""A connection to PostgreSQL that stays open and passes nothing on."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import psycopg
import pytest
from processes import until
from proxy import Proxy

from retryledger import Ledger, StoreUnavailable
from retryledger.adapters.store.backends import postgres_connection

A = "https://api.example/a"


@pytest.fixture
def proxy(postgres):
    with Proxy(postgres.port) as made:
        yield made


@pytest.fixture
def ledger(proxy, postgres_db, monkeypatch):
    monkeypatch.setattr(postgres_connection, "QUIET", 0.3)
    with Ledger(proxy.url(postgres_db)) as opened:
        yield opened


@pytest.mark.parametrize(
    "call",
    [
        lambda ledger: ledger.enqueue(f"{A}/2").status == "queued",
        lambda ledger: ledger.counts()["queued"] == 1,
        lambda ledger: [event.type for event in ledger.events()] == ["created"],
        lambda ledger: ledger.rebuild() == 1,
    ],
    ids=["write", "read", "feed", "exclusive"],
)
def test_any_call_connects_again_and_goes_on(ledger, proxy, call, caplog):
    ledger.enqueue(A)
    proxy.silence(new=False)
    assert call(ledger)
    assert "fell silent" in caplog.text


@pytest.mark.parametrize("delivered", [False, True], ids=["commit lost", "answer lost"])
def test_a_write_whose_commit_meets_silence_takes_effect_once(ledger, proxy, postgres, delivered):
    ledger.enqueue(A)
    silenced = proxy.silence_at(b"hit.v", delivered=delivered)
    assert (ledger.hit(A).hits, silenced.is_set()) == (1, True)
    proxy.resume()  # what was held arrives after all
    left = "SELECT count(*) FROM pg_stat_activity WHERE state LIKE 'idle in%'"
    with psycopg.connect(postgres.url(), autocommit=True) as admin:
        until(lambda: admin.execute(left).fetchone() == (0,))
    assert (ledger.job(A).hits, ledger.verify()) == (1, {})


def test_a_commit_that_arrives_during_the_next_try_is_not_made_twice(
    ledger, proxy, postgres, monkeypatch
):
    monkeypatch.setattr(postgres_connection.Connection, "_is_being_served", lambda _: False)
    waiting = "SELECT count(*) FROM pg_locks WHERE NOT granted"
    ledger.enqueue(A)
    proxy.silence_at(b"hit.v")
    with psycopg.connect(postgres.url(), autocommit=True) as admin, ThreadPoolExecutor(1) as pool:
        hit = pool.submit(ledger.hit, A)
        until(lambda: admin.execute(waiting).fetchone() != (0,))
        proxy.resume()
        assert (hit.result().hits, ledger.job(A).hits) == (1, 1)


def test_a_follower_of_the_feed_outlasts_silence(ledger, proxy, postgres_db):
    feed = ledger.events(follow=True)
    with Ledger(postgres_db) as other:
        first = other.enqueue(A).job
        assert next(feed).job_id == first.id
        proxy.silence(new=False)
        second = other.enqueue(f"{A}/2").job
        assert next(feed).job_id == second.id
    feed.close()


def test_a_time_limit_covers_a_silent_server_and_connecting_to_it(proxy, postgres_db):
    with Ledger(f"{proxy.url(postgres_db)}&connect_timeout=600") as ledger:
        earlier = set(threading.enumerate())
        proxy.silence()
        with pytest.raises(StoreUnavailable, match=r"did not answer within the time limit$"):
            ledger.enqueue(A, timeout=0.1)
        for _ in range(5):
            with pytest.raises(StoreUnavailable, match="no connection was made within the time"):
                ledger.enqueue(A, timeout=0.02)
        started = set(threading.enumerate()) - earlier
        assert [thread.name for thread in started].count("retryledger-connect") == 1


def test_a_commit_that_was_not_answered_in_time_says_that_it_may_stand(proxy, postgres_db):
    monotonic = time.monotonic
    with Ledger(proxy.url(postgres_db)) as ledger:
        silenced = proxy.silence_at(b"created.v", delivered=True)
        with (
            patch("time.monotonic", lambda: monotonic() + 600 * silenced.is_set()),
            pytest.raises(StoreUnavailable, match=r"time limit; the write may have been stored"),
        ):
            ledger.enqueue(A, timeout=60)
        until(lambda: ledger.counts()["queued"] == 1)


def test_a_caller_that_has_to_stop_waits_out_no_attempt_to_connect(proxy, postgres_db):
    with Ledger(f"{proxy.url(postgres_db)}&connect_timeout=600") as ledger:
        ledger.close()  # so that the next call has to connect
        proxy.silence()
        with pytest.raises(StoreUnavailable, match="no connection was made"):
            ledger._store.read(lambda t: t.now, give_up=lambda: True)
