"""One bad row, an unknown kind or a fault of this machine costs only what it must."""

import asyncio
import errno
import logging
import sqlite3

import httpx
import pytest
from driving import DAY, START
from processes import until

from retryledger import AsyncLedger, Config, Kind, Ledger, Request, StoreUnavailable, Worker
from retryledger.adapters.store.backends.sqlite import SQLiteSession
from retryledger.domain import create
from retryledger.testing import Harness, VirtualClock
from retryledger.worker.peers import Lease

URLS = [f"https://api.example/{n}" for n in range(6)]


@pytest.fixture
def db(shared_db):
    return shared_db


def execute(ledger, sql, *params):
    return ledger._store.write(lambda t: t.session.execute(sql, *params))


def errors(caplog):
    return [r.retryledger for r in caplog.records if r.levelno == logging.ERROR]


@pytest.fixture
def damaged(db):
    """A harness whose projections are not expected to verify afterwards."""
    with Harness(db=db) as h:
        h.victim = h.ledger.enqueue_many(Request(url, json={"n": 1}) for url in URLS)[2].job.id
        yield h


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: b"\xff\x00",
        lambda data: b"[]\n",
        lambda data: data[:-1],
        lambda data: data.replace(b"api.", b"ap1."),
        lambda data: None,
    ],
    ids=["bytes", "shape", "cut", "host", "missing"],
)
def test_a_damaged_payload_fails_only_its_job_and_is_never_sent(damaged, spoil, caplog):
    h = damaged
    ((data,),) = execute(h.ledger, "SELECT data FROM rl_blobs WHERE job_id = ?", h.victim)
    if spoiled := spoil(bytes(data)):
        execute(h.ledger, "UPDATE rl_blobs SET data = ? WHERE job_id = ?", spoiled, h.victim)
    else:
        execute(h.ledger, "DELETE FROM rl_blobs WHERE job_id = ?", h.victim)
    report, job = h.ledger.work(drain=True), h.ledger.job(h.victim)
    assert (report.succeeded, report.failed, len(h.requests)) == (5, 1, 5)
    assert (job.state, job.submissions, job.reason) == (
        "failed",
        0,
        "its stored payload is damaged",
    )
    assert [(e["job"], e["reason"]) for e in errors(caplog)] == [(h.victim, job.reason)]


def test_a_job_whose_snapshot_and_events_are_damaged_is_named_and_the_others_go(damaged, caplog):
    h = damaged
    execute(h.ledger, "UPDATE rl_jobs SET snapshot = '{' WHERE id = ?", h.victim)
    execute(h.ledger, "UPDATE rl_events SET state = ? WHERE originator_id = ?", b"{", h.victim)
    assert h.ledger.work(drain=True).succeeded == len(h.requests) == 5
    assert h.victim in caplog.text


@pytest.mark.parametrize("column", ["send_at", "tend_at"])
def test_a_row_that_is_due_when_its_job_is_not_is_corrected(harness, column):
    h = harness()
    h.ledger.enqueue(URLS[0])
    h.run()
    execute(h.ledger, f"UPDATE rl_jobs SET {column} = 1")
    h.ledger.enqueue(URLS[1])
    assert h.ledger.work(drain=True).submissions == 1


@pytest.mark.parametrize(
    "damage", ["send_at = 'soon'", "send_at = NULL", "host = 'x'", "kind = 'x'", "tend_at = 'x'"]
)
def test_no_damaged_column_stops_the_others_or_keeps_a_drain_from_ending(damage, caplog):
    with Harness() as h:
        victim = h.ledger.enqueue_many(URLS)[2].job.id
        execute(h.ledger, f"UPDATE rl_jobs SET {damage} WHERE id = ?", victim)
        report = h.ledger.work(drain=True)
        if damage in ("send_at = NULL", "kind = 'x'"):
            assert (report.succeeded, report.left) == (5, {"damaged": 1})
            assert [error["job"] for error in errors(caplog)] == [victim]
            h.ledger.rebuild()
            h.ledger.work(drain=True)
        assert h.ledger.counts()["succeeded"] == len(h.requests) == 6


def test_a_damaged_host_state_starts_afresh(harness):
    h = harness(hosts={"api.example": {"min_interval": "1h"}})
    h.ledger.enqueue_many(URLS)
    h.run()
    execute(h.ledger, "UPDATE rl_limits SET snapshot = 'x'")
    h.run("1h")
    assert len(h.requests) == 3


def test_a_damaged_ticket_fails_its_job_and_the_accepted_work_is_not_sent_again():
    accepted = httpx.Response(202, headers={"location": "/ticket"})
    with Harness([accepted], config=Config(kinds={"default": Kind(poll="location")})) as h:
        h.ledger.enqueue(URLS[0], json={})
        h.run()
        execute(h.ledger, "UPDATE rl_blobs SET data = ? WHERE role = 'ticket'", b"\xff")
        h.run("1d")
        assert (h.ledger.job(URLS[0]).reason, len(h.requests)) == (
            "its stored ticket is damaged",
            1,
        )


def test_a_damaged_result_fails_only_the_handler_that_needs_it(caplog):
    seen = []

    def handler(done):
        seen.append(done.url)
        if done.attempt == 1:
            raise RuntimeError("not yet")

    with Harness(config=Config(kinds={"default": Kind(handlers=[handler])})) as h:
        victim = h.ledger.enqueue_many(URLS[:2])[0].job.id
        h.run()
        sql = "UPDATE rl_blobs SET data = ? WHERE job_id = ? AND role = 'result'"
        execute(h.ledger, sql, b"x", victim)
        h.run("1h")
    assert seen[2:] == [URLS[1]]
    assert [(e["job"], e["decision"]) for e in errors(caplog)] == [(victim, "failed")]


@pytest.mark.parametrize("made_with", [{}, {"mail": Kind()}])
def test_a_kind_that_the_configuration_lacks_is_left_and_named_once(
    shared_db, server, caplog, made_with
):
    with Ledger(shared_db, config=Config(kinds=made_with)) as ledger:
        ledger.enqueue_many([Request(server.url("/mail"), kind="mail"), server.url("/plain")])
    with Ledger(shared_db, config=Config(kinds={"hook": Kind()})) as ledger:
        assert ledger.work(drain=True).left == {"unknown_kind": 1}
    assert server.counts() == {"/plain": 1}
    assert caplog.text.count("decision=unknown_kind") == 1
    assert 'this configuration has only hook" kind=mail' in caplog.text


def test_a_guarded_job_is_neither_sent_nor_waited_for_even_if_its_row_is_due(harness):
    h = harness()
    step = create(URLS[0], START, guarded=True)
    h.ledger._store.write(lambda t: t.append(step))
    assert h.ledger.work(drain=True).left == {}
    execute(h.ledger, "UPDATE rl_jobs SET send_at = 1")
    h.ledger.enqueue(URLS[1])
    assert h.ledger.work(drain=True).submissions == 1
    assert [str(request.url) for _, request in h.requests] == [URLS[1]]


def test_a_fault_of_this_machine_eases_off_and_counts_against_nothing(caplog):
    config = Config(
        policy={"max_attempts": 1},
        hosts={"*": {"circuit_failures": 1, "circuit_open": "1d"}},
        kinds={"default": Kind(url_budget=1)},
    )
    shortage = httpx.ConnectError("cannot connect")
    shortage.__cause__ = OSError(errno.EMFILE, "Too many open files")
    with Harness([shortage], config=config) as h:
        h.ledger.enqueue_many(f"https://api.example/{n}" for n in range(300))
        h.run("1m")
        assert 20 < len(h.requests) < 100  # one wave and its halves, then a probe now and then
        assert "decision=eased_off" in caplog.text
        h.replies = [200]
        h.run("1h")
        assert h.ledger.counts()["succeeded"] == 300


def test_a_lease_or_a_claim_from_a_clock_that_was_put_back_keeps_nobody_out(db, server):
    clock, release = VirtualClock(), server.hold("hang")
    config = Config(hosts={"127.0.0.1": {"max_in_flight": 1}})

    async def die_with_a_claim(ledger):
        worker = asyncio.create_task(Worker(ledger).run())
        await asyncio.to_thread(until, lambda: server.seen)
        worker.cancel()
        await asyncio.gather(worker, return_exceptions=True)

    with Ledger(db, clock=clock, config=config) as ledger:
        clock.advance(365 * DAY)
        ledger.enqueue(server.url("/hang"))
        asyncio.run(die_with_a_claim(ledger))
        release()
        assert ledger._store.write(Lease().hold)
        clock.now = START
        ledger.enqueue(server.url("/next"))
        assert asyncio.run(Worker(ledger, exclusive=True).run(once=True)).succeeded == 1


def test_a_full_disk_does_not_keep_a_worker_from_stopping(tmp_path, server, monkeypatch):
    monkeypatch.setattr("retryledger.worker.shift.STOP_GRACE", 0.05)
    monkeypatch.setattr("retryledger.worker.runner.STALLED_AFTER", 0.05)
    release, prepare = server.hold("slow"), SQLiteSession.begin

    def capped(session, mode):
        session.execute("PRAGMA max_page_count = 1")  # which means the present size
        return prepare(session, mode)

    async def large(request, hold=server.routes["slow"]):
        response = await hold(request)
        response.body = b"x" * 200_000
        return response

    async def scenario():
        async with AsyncLedger(tmp_path / "ledger.db") as ledger, Worker(ledger) as worker:
            await ledger.enqueue(server.url("/slow"))
            await asyncio.to_thread(until, lambda: server.seen)
            monkeypatch.setattr(SQLiteSession, "begin", capped)
            release()
            await asyncio.to_thread(until, lambda: worker.health().state == "stalled")

    server.routes["slow"] = large
    with pytest.raises(StoreUnavailable, match=r"without storing 1 result.*full"):
        asyncio.run(scenario())
    with sqlite3.connect(tmp_path / "ledger.db") as connection:
        assert connection.execute("SELECT state FROM rl_jobs").fetchall() == [("submitting",)]
