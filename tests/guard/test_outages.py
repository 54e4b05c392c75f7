"""The guard must not be the outage: a store that is down or slow, forks, and floods."""

import asyncio
import os
import sqlite3
import threading
from contextlib import closing, contextmanager, suppress

import pytest
from guard_loops import fail, mocked, refusal, settings, succeed, until_held
from processes import until

from retryledger import AsyncLedger, HostLimits, Select
from retryledger.guarding import counts, memory


@contextmanager
def locked(path):
    with closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        yield


def test_a_locked_store_leaves_the_rules_in_force_and_then_catches_up(
    open_ledger, tmp_path, clock, caplog
):
    ledger = open_ledger(store_timeout=0.2, budget=100)
    with locked(tmp_path / "ledger.db"):
        succeed(ledger, key="healthy")
        until_held(lambda: fail(ledger, key="bad"), clock)
        clock.wait(7)
        fail(ledger, key="bad")
        assert refusal(lambda: succeed(ledger, key="bad")).reason == "backoff"
    assert "go on in memory" in caplog.text
    audit = ledger.audit()
    assert (audit.submissions, audit.refused) == (10, 1)
    assert refusal(lambda: succeed(open_ledger(), key="bad")).reason == "backoff"


def test_a_claim_that_comes_too_late_is_counted_once(open_ledger, tmp_path, clock):
    ledger = open_ledger(store_timeout=0.2)
    until_held(lambda: fail(ledger), clock)
    ledger.audit()
    clock.wait(7)
    with locked(tmp_path / "ledger.db"):
        succeed(ledger)
    assert ledger.audit().submissions == 9
    assert ledger.job(Select(kind="work")).state == "succeeded"


def test_holds_and_limits_apply_if_the_store_cannot_even_be_opened(clock, caplog, shut_port):
    db = f"postgresql://me:s3cret@127.0.0.1:{shut_port}/none"
    config = settings(hosts={"api.example": HostLimits(rate="2/1m")})
    ledger = AsyncLedger(db, config=config, clock=clock)
    until_held(lambda: fail(ledger), clock)
    assert refusal(lambda: succeed(ledger)).reason == "backoff"
    client, _ = mocked(ledger, 200)
    refused = [bool(refusal(lambda: client.get("http://api.example/"))) for _ in range(3)]
    assert refused == [False, False, True]
    asyncio.run(ledger.close())
    assert "go on in memory" in caplog.text
    assert "s3cret" not in caplog.text
    assert 'decision="not stored" reason="the store is down" calls=10' in caplog.text


def test_the_event_loop_runs_while_a_call_waits_for_the_store(open_ledger, tmp_path, clock):
    ledger = open_ledger()
    until_held(lambda: fail(ledger), clock)
    clock.wait(7)

    async def retry():
        async with ledger.attempt("work"):
            pass

    async def main():
        with locked(tmp_path / "ledger.db"):
            waiting = asyncio.create_task(retry())
            await asyncio.sleep(0)
            async with ledger.attempt("work", key="healthy"):  # it waits for no lock
                assert not waiting.done()
        await waiting

    asyncio.run(main())
    ledger.audit()
    assert ledger.job(Select(kind="work")).state == "succeeded"


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_stores_its_own_calls_and_not_its_parents(open_ledger, shared_db):
    ledger = open_ledger(shared_db)
    for _ in range(5):
        succeed(ledger, "parent")
    if (child := os.fork()) == 0:
        with suppress(BaseException):
            fail(ledger, "child")  # a first failure is stored before its caller sees it
        os._exit(0)
    os.waitpid(child, 0)
    sent = {group.kind: group.submissions for group in ledger.audit(by="kind").top}
    assert sent == {"parent": 5, "child": 1}


def test_memory_is_bounded_and_what_could_not_be_kept_is_owned_up_to(
    open_ledger, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(memory, "MOST_KNOWN", 40)
    monkeypatch.setattr(counts, "MOST_WAITING", 100)
    ledger = open_ledger(store_timeout=0.2)
    with locked(tmp_path / "ledger.db"):
        for key in range(300):
            fail(ledger, key=key)
        assert len(ledger._guarding().recorder.known.jobs) <= 40
    stored = ledger.audit().submissions
    assert 100 <= stored < 300
    assert f"calls={300 - stored}" in caplog.text


def test_closing_ends_the_thread_and_a_later_call_still_counts(ledger):
    before = set(threading.enumerate())
    for _ in range(2):
        succeed(ledger)
        ledger.close()
        until(lambda: all("retryledger" not in it.name for it in {*threading.enumerate()} - before))
    assert ledger.audit().submissions == 2
