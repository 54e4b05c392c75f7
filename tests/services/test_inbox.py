"""Jobs that commit or roll back with the caller's own transaction."""

import asyncio
import sqlite3
import sys
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from datetime import timedelta

import psycopg
import pytest
import sqlalchemy
from processes import until
from psycopg.rows import dict_row
from servers import Postgres
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from retryledger import (
    AsyncLedger,
    InvalidInput,
    Kind,
    Ledger,
    Request,
    Select,
    StoreUnavailable,
    Worker,
)
from retryledger.adapters.store.backends.postgres import PostgresBackend

URL = "https://api.example/hook"


class Undo(Exception):
    pass


def address(db):
    """What the application would connect to."""
    return db.partition("?")[0]


def engine_url(db, *, asynchronous=False):
    if db.startswith("postgresql"):
        return address(db).replace("postgresql", "postgresql+psycopg", 1)
    return f"sqlite{'+aiosqlite' * asynchronous}:///{db}"


@contextmanager
def plain(db):
    """The database's own driver, set up in ways that would trip a careless statement."""
    if db.startswith("postgresql"):
        options = {"row_factory": dict_row, "cursor_factory": psycopg.RawCursor}
        with psycopg.connect(address(db), options="-c search_path=", **options) as connection:
            yield connection
    else:
        with closing(sqlite3.connect(db)) as connection, connection:
            connection.row_factory, connection.text_factory = lambda cursor, row: None, bytes
            yield connection


@contextmanager
def engine_of(db):
    engine = sqlalchemy.create_engine(engine_url(db))
    try:
        yield engine
    finally:
        engine.dispose()


@contextmanager
def core(db):
    with engine_of(db) as engine, engine.begin() as connection:
        yield connection


@contextmanager
def session(db):
    with engine_of(db) as engine, Session(engine) as opened, opened.begin():
        yield opened


@contextmanager
def scoped(db):
    with engine_of(db) as engine:
        registry = scoped_session(sessionmaker(engine))
        with registry.begin():
            yield registry
        registry.remove()


@asynccontextmanager
async def plain_async(db):
    if not db.startswith("postgresql"):
        with plain(db) as connection:  # sqlite3 has no async form, and is used as it is
            yield connection
        return
    async with await psycopg.AsyncConnection.connect(address(db), row_factory=dict_row) as opened:
        yield opened


@asynccontextmanager
async def core_async(db):
    engine = create_async_engine(engine_url(db, asynchronous=True))
    try:
        async with engine.begin() as connection:
            yield connection
    finally:
        await engine.dispose()


@asynccontextmanager
async def session_async(db):
    async with core_async(db) as connection, AsyncSession(connection) as opened, opened.begin():
        yield opened


def stored_keys(ledger):
    return sorted(job.key for job in ledger.jobs())


@pytest.mark.parametrize("transaction", [plain, core, session, scoped])
def test_a_job_commits_and_rolls_back_with_its_caller(harness, db, transaction):
    h = harness()
    if db == ":memory:":
        with pytest.raises(InvalidInput, match="the connection is to"), transaction(db) as opened:
            h.ledger.enqueue(URL, connection=opened)
        return
    with suppress(Undo), transaction(db) as opened:
        h.ledger.enqueue(URL, key="undone", connection=opened)
        raise Undo
    with transaction(db) as opened:
        receipt = h.ledger.enqueue(URL, key="kept", body=b"\x00%s:a'\xff", connection=opened)
        assert h.ledger.enqueue_many([], connection=opened) == []
        h.ledger.enqueue_many([f"{URL}/1", f"{URL}/2"], connection=opened)
        assert h.ledger.jobs() == []
    h.run()
    sent = {str(request.url): request for _, request in h.requests}
    assert (len(h.requests), sorted(sent)) == (3, [URL, f"{URL}/1", f"{URL}/2"])
    assert sent[URL].content == b"\x00%s:a'\xff"
    assert sent[URL].headers["idempotency-key"] == receipt.job.idempotency_key


@pytest.mark.parametrize("transaction", [plain_async, core_async, session_async])
def test_an_async_caller_commits_and_rolls_back_too(shared_db, transaction):
    async def main():
        async with AsyncLedger(shared_db) as ledger:
            with suppress(Undo):
                async with transaction(shared_db) as opened:
                    await ledger.enqueue(URL, key="undone", connection=opened)
                    raise Undo
            async with transaction(shared_db) as opened:
                await ledger.enqueue(URL, key="kept", connection=opened, timeout="30s")
            return [job.key for job in await ledger.jobs()]

    assert asyncio.run(main()) == ["kept"]


def test_an_open_transaction_holds_up_nobody_and_a_late_commit_is_not_missed(postgres_db, server):
    with Ledger(postgres_db) as ledger, plain(postgres_db) as slow:
        ledger.enqueue(server.url("/slow"), key="same", connection=slow)
        with plain(postgres_db) as quick:
            ledger.enqueue(server.url("/quick"), key="same", connection=quick)
        ledger.enqueue(server.url("/direct"))
        ledger.work(drain=True)
        assert sorted(server.counts()) == ["/direct", "/quick"]
        ledger.enqueue(server.url("/late"), connection=slow)
        slow.commit()
        ledger.work(once=True)
        assert server.counts()["/late"] == 1


def test_savepoints_and_strict_isolation_work_and_no_statement_is_left_prepared(postgres_db):
    """A prepared statement would be lost to a caller behind a transaction pooler."""
    with Ledger(postgres_db) as ledger, plain(postgres_db) as one, plain(postgres_db) as other:
        one.isolation_level = other.isolation_level = psycopg.IsolationLevel.SERIALIZABLE
        for _ in range(7):
            ledger.enqueue(URL, key="both", connection=one)
        with one.transaction(force_rollback=True):
            ledger.enqueue(URL, key="undone", connection=one)
        ledger.enqueue(URL, key="both", connection=other)
        other.commit()
        assert stored_keys(ledger) == ["both"]
        ledger.enqueue_many([Request(URL, key=key) for key in "ab"], connection=one)
        one.commit()
        assert stored_keys(ledger) == ["a", "b", "both"]
        assert one.execute("SELECT name FROM pg_prepared_statements").fetchall() == []


def test_a_commit_wakes_an_idle_worker(postgres_db, server, monkeypatch):
    monkeypatch.setattr(PostgresBackend, "poll_interval", 3600)

    async def main():
        async with AsyncLedger(postgres_db) as ledger, Worker(ledger):
            for number in (1, 2):  # the second comes when the worker is surely listening
                async with plain_async(postgres_db) as opened:
                    await ledger.enqueue(server.url(f"/{number}"), connection=opened)
                await asyncio.to_thread(until, lambda n=number: len(server.seen) == n)

    asyncio.run(main())


def test_requests_keep_their_order_and_operators_reach_them(shared_db):
    with Ledger(shared_db) as ledger:
        with plain(shared_db) as opened:
            for body in "abc":
                ledger.enqueue(URL, key="first", body=body, connection=opened)
            ledger.enqueue(URL, key="second", body="old", connection=opened)
            ledger.enqueue(URL, key="third", tag="gone", connection=opened)
        newest = ledger.enqueue(URL, key="second", body="new").job.payload
        assert len(ledger.cancel(Select(tag="gone"))) == 1
        assert ledger.job(Select(key="second")).payload == newest
        last = ledger.enqueue(URL, key="other", body="c").job.payload
        assert ledger.job(Select(key="first")).payload == last


@pytest.mark.parametrize("db", ["sqlite", "postgres"], indirect=True)
def test_a_delay_counts_from_the_call_and_once_holds(harness, db):
    h = harness(kinds={"event": Kind(once=True)})
    start = h.clock.now
    with plain(db) as opened:
        for _ in range(2):
            h.ledger.enqueue(URL, kind="event", key="7", delay="10m", connection=opened)
            h.ledger.enqueue(URL, kind="event", delay="10m", connection=opened)
    h.clock.advance("4m")
    h.run("3h")
    assert [at - start for at, _ in h.requests] == [timedelta(minutes=10)] * 3


@pytest.mark.parametrize(
    "damage", ["request = '{'", "payload = substr(payload, 1, 20)", "url = 'x', request = ''"]
)
def test_a_row_that_cannot_be_applied_is_a_failed_job_and_blocks_nothing(shared_db, damage):
    with Ledger(shared_db) as ledger:
        ledger.enqueue(URL, key="taken", tag="one")
        with plain(shared_db) as opened:
            ledger.enqueue(URL, key="damaged", tag="bad", connection=opened)
            ledger.enqueue(URL, key="taken", tag="other", body="kept", connection=opened)
            ledger.enqueue(URL, key="sound", connection=opened)
        sql = f"UPDATE rl_inbox SET {damage} WHERE tag = 'bad'"
        ledger._context().store.write(lambda t: t.session.execute(sql))
        failed = {job.tag: job for job in ledger.jobs(Select(state="failed"))}
        assert failed["bad"].reason.endswith("its row in the inbox was damaged")
        assert failed["other"].reason.endswith("the job with this key has another tag")
        assert failed["other"].payload is not None
        assert sorted(job.key for job in ledger.jobs(Select(state="queued"))) == ["sound", "taken"]
        assert ledger.verify() == {}


def test_an_export_holds_what_callers_have_committed(shared_db, tmp_path):
    with Ledger(shared_db) as ledger, Ledger(":memory:") as copy:
        with plain(shared_db) as opened:
            ledger.enqueue(URL, key="kept", connection=opened)
        ledger.export(tmp_path / "export.jsonl")
        copy.restore(tmp_path / "export.jsonl")
        assert stored_keys(copy) == ["kept"]


def test_another_database_is_refused_and_its_transaction_goes_on(postgres, postgres_db, tmp_path):
    with psycopg.connect(address(postgres_db), autocommit=True) as admin:
        admin.execute("DROP DATABASE IF EXISTS elsewhere")
        admin.execute("CREATE DATABASE elsewhere")
    other, file = Postgres("fsync=off"), str(tmp_path / "other.db")
    with closing(other), Ledger(postgres_db) as on_server, Ledger(tmp_path / "l.db") as on_file:
        for ledger, db, cause in [
            (on_server, address(postgres_db)[:-8] + "elsewhere", "elsewhere on the same server"),
            (on_server, other.url(), "postgres on another server"),
            (on_server, file, "a sqlite database"),
            (on_file, file, "other.db, but the ledger is in"),
            (on_file, postgres_db, "a postgresql database"),
        ]:
            with plain(db) as opened:
                with pytest.raises(InvalidInput, match=cause) as refusal:
                    ledger.enqueue(URL, connection=opened)
                opened.execute("SELECT 1")
            assert postgres.PASSWORD not in str(refusal.value)


def test_what_is_no_connection_is_named(tmp_path):
    db = str(tmp_path / "ledger.db")
    with Ledger(db) as ledger, engine_of(db) as engine:
        with pytest.raises(InvalidInput, match=r"this is a sqlalchemy\.engine\.base\.Engine"):
            ledger.enqueue(URL, connection=engine)
        with pytest.raises(InvalidInput, match="needs an AsyncLedger"):
            ledger.enqueue(URL, connection=AsyncSession())


def test_a_caller_that_dies_before_its_commit_leaves_no_job(any_cli, shared_db):
    driver = "psycopg" if shared_db.startswith("postgresql") else "sqlite3"
    script = (
        f"import os, {driver}, retryledger\n"
        f"ledger, opened = retryledger.Ledger(), {driver}.connect({address(shared_db)!r})\n"
        f"ledger.enqueue({URL!r}, key='kept', connection=opened); opened.commit()\n"
        f"ledger.enqueue({URL!r}, key='undone', connection=opened); os._exit(9)\n"
    )
    assert any_cli.spawn([sys.executable, "-c", script]).wait(60) == 9
    with Ledger(shared_db) as ledger:
        assert stored_keys(ledger) == ["kept"]


def test_enqueue_gives_up_at_its_time_limit(shared_db):
    with Ledger(shared_db) as ledger, Ledger(shared_db) as other:

        def while_locked(transaction):
            with pytest.raises(StoreUnavailable):
                ledger.enqueue(URL, timeout=0.05)

        other._context().store.write(while_locked, exclusive=True)
        assert ledger.jobs() == []
        with pytest.raises(InvalidInput, match="longer than 0"):
            ledger.enqueue(URL, timeout=0)


def test_sqlalchemy_leaves_no_statement_prepared_either(postgres_db):
    with Ledger(postgres_db) as ledger, core(postgres_db) as opened:
        for turn in range(7):
            ledger.enqueue_many([f"{URL}/{turn}/{n}" for n in range(60)], connection=opened)
        assert opened.exec_driver_sql("SELECT name FROM pg_prepared_statements").all() == []
        opened.commit()
        assert ledger.counts()["queued"] == 420


@pytest.mark.parametrize("db", ["sqlite", "postgres"], indirect=True)
def test_jobs_from_successive_transactions_go_oldest_first_unless_one_is_urgent(harness, db):
    h, urls = (
        harness(hosts={"api.example": {"max_in_flight": 1}}),
        [f"{URL}/{n}" for n in range(20)],
    )
    for url in urls:
        with plain(db) as opened:
            h.ledger.enqueue(url, priority=int(url == urls[-1]), connection=opened)
    h.run()
    assert [str(sent.request.url) for sent in h.requests] == [urls[-1], *urls[:-1]]


@pytest.mark.parametrize("db", ["sqlite", "postgres"], indirect=True)
def test_a_row_brings_all_that_a_direct_request_does(harness, db):
    trace = {"traceparent": "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"}
    options = {"priority": -3, "ordering_key": "order 7", "headers": trace}
    ledger = harness().ledger
    direct = ledger.enqueue(f"{URL}?token=made-up", key="direct", **options).job
    with plain(db) as opened:
        promised = ledger.enqueue(f"{URL}?token=made-up", connection=opened, **options).job
    for job in (promised, ledger.job(promised.id)):
        assert (job.priority, job.ordering_key) == (-3, "order 7")
        assert (job.url, job.trace) == (direct.url, direct.trace)
    assert "0af7651916cd43dd8448eb211c80319c" in direct.trace


@pytest.mark.parametrize("db", ["sqlite", "postgres"], indirect=True)
@pytest.mark.parametrize("in_the_inbox", [0, 1, 2, 3])
def test_a_job_that_is_asked_for_again_goes_behind_those_asked_for_since(harness, db, in_the_inbox):
    h = harness()
    requests = [Request(URL, body=body, ordering_key="lamp") for body in ("on", "off", "on")]
    with plain(db) as opened:
        h.ledger.enqueue_many(requests[:in_the_inbox], connection=opened)
    h.ledger.enqueue_many(requests[in_the_inbox:])
    h.run()
    assert [sent.request.content for sent in h.requests] == [b"off", b"on"]
