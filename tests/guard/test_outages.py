"""The guard must not be the outage: a store that is down or slow, forks, and floods."""

import asyncio
import os
import sqlite3
import threading
from contextlib import closing, contextmanager, suppress

import pytest
from guard_loops import fail, hammer, refusal, settings, succeed
from processes import until
from servers import free_port

from retryledger import AsyncLedger, Select
from retryledger.guarding import memory, recorder


@contextmanager
def locked(path):
    with closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        yield


def test_a_locked_store_leaves_the_rules_in_force_and_then_catches_up(
    open_ledger, tmp_path, clock, caplog
):
    ledger = open_ledger(store_timeout=0.2)
    with locked(tmp_path / "ledger.db"):
        assert hammer(lambda: succeed(ledger, key="healthy"), clock, 1) == []
        assert len(hammer(lambda: fail(ledger, key="bad"), clock)) == 26
    assert "go on in memory" in caplog.text
    audit = ledger.audit()
    assert (audit.submissions, audit.refused) == (14, 26)
    restarted = open_ledger()
    assert clock.until(refusal(lambda: succeed(restarted, key="bad")).run_at) == 3.375


def test_a_claim_that_comes_too_late_is_counted_once(open_ledger, tmp_path):
    ledger = open_ledger(store_timeout=0.2)
    fail(ledger)
    with locked(tmp_path / "ledger.db"):
        succeed(ledger)
    assert ledger.audit().submissions == 2
    assert ledger.job(Select(kind="work")).state == "succeeded"


def test_calls_go_on_if_the_store_cannot_even_be_opened(clock, caplog):
    db = f"postgresql://me:s3cret@127.0.0.1:{free_port()}/none"
    ledger = AsyncLedger(db, config=settings(store_timeout=0.2), clock=clock)
    numbers = iter(range(1000))
    assert len(hammer(lambda: fail(ledger, "one"), clock)) == 26
    assert len(hammer(lambda: fail(ledger, "many", key=next(numbers)), clock, 4, 1 / 64)) == 234
    asyncio.run(ledger.close())
    assert "go on in memory" in caplog.text
    assert "s3cret" not in caplog.text
    assert 'decision="not stored" reason="the store is down" calls=28' in caplog.text


def test_the_event_loop_runs_while_a_call_waits_for_the_store(open_ledger, tmp_path):
    ledger = open_ledger()
    fail(ledger)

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
    assert ledger.job(Select(kind="work")).state == "succeeded"


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_stores_its_own_calls_and_not_its_parents(open_ledger, shared_db):
    ledger = open_ledger(shared_db)
    for _ in range(5):
        succeed(ledger, "parent")
    if (child := os.fork()) == 0:
        with suppress(BaseException):
            succeed(ledger, "child")
            fail(ledger, "child")  # a failure is stored before its caller sees it
        os._exit(0)
    os.waitpid(child, 0)
    counts = {group.kind: group.submissions for group in ledger.audit(by="kind").top}
    assert counts == {"parent": 5, "child": 2}


def test_memory_is_bounded_however_many_distinct_requests_pass(
    open_ledger, tmp_path, monkeypatch, caplog
):
    for module, name in ((memory, "MOST_FAILING"), (memory, "MOST_KEPT")):
        monkeypatch.setattr(module, name, 50)
    monkeypatch.setattr(recorder, "MOST_WAITING", 100)
    ledger = open_ledger(store_timeout=0.2, endpoint_failures=False)
    with locked(tmp_path / "ledger.db"):
        for key in range(300):
            fail(ledger, key=key)
            succeed(ledger, key=-key - 1)
        kept = ledger._guards._recorder
        assert (
            max(len(table) for table in vars(kept.memory).values() if isinstance(table, dict)) == 50
        )
        assert len(kept._ended) <= 101
    stored = ledger.audit().submissions
    assert f"calls={600 - stored}" in caplog.text  # what could not be kept is owned up to


def test_closing_ends_the_thread_and_a_later_call_still_counts(ledger):
    before = set(threading.enumerate())
    for _ in range(2):
        succeed(ledger)
        ledger.close()
        until(lambda: set(threading.enumerate()) <= before)
    assert ledger.audit().submissions == 2
