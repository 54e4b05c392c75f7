"""What each release stored opens whole: on SQLite, on PostgreSQL and from an export."""

from datetime import UTC, datetime

import pytest
from store_fixtures import FIXTURES, stored_ledger

from retryledger import Config, InvalidInput, Kind, Ledger, Select, StoreError, domain
from retryledger.adapters.store import migrations
from retryledger.domain import codec
from retryledger.projections import read_models
from retryledger.testing import Harness

A = "https://api.example/a"
KEY = "8b07d4df0462fbb23ca173f1d9413fa6-1"  # what format 1 sent for it
AUDIT = (17, 10, 3, 1, 2)
COUNTS = {"queued": 1, "submitting": 0, "deferred": 2, "succeeded": 4, "failed": 3}


@pytest.mark.parametrize("part", ["format", "projections"])
def test_a_newer_store_is_refused(shared_db, part):
    with Ledger(shared_db) as ledger:
        ledger._store.write(
            lambda t: t.session.execute("UPDATE rl_meta SET value = 99 WHERE name = ?", part)
        )
    with pytest.raises(StoreError, match=f"newer retryledger.*{part} 99"):
        Ledger(shared_db)


def test_an_older_store_is_migrated_once_and_all_or_nothing(shared_db, monkeypatch):
    with Ledger(shared_db) as ledger:
        ledger.enqueue(A)
        ledger._store.write(lambda t: t.session.execute("DROP TABLE rl_kinds"))

    def add_column(session):
        session.execute("ALTER TABLE rl_pauses ADD COLUMN note text")

    monkeypatch.setattr(read_models, "VERSION", read_models.VERSION + 1)
    monkeypatch.setattr(
        migrations, "MIGRATIONS", [*migrations.MIGRATIONS, add_column, lambda _: 1 / 0]
    )
    with pytest.raises(ZeroDivisionError):
        Ledger(shared_db)
    migrations.MIGRATIONS.pop()
    for _ in range(2):  # adding the column a second time would raise
        with Ledger(shared_db) as ledger:
            assert (ledger.job(A).state, ledger.verify()) == ("queued", {})
            assert (
                ledger._store.read(lambda t: t.session.execute("SELECT note FROM rl_pauses")) == []
            )


def test_an_older_event_is_upgraded_as_it_is_read(monkeypatch):
    old = b'{"number": 7, "at": "2030-01-01T00:00:00Z"}'
    monkeypatch.setitem(codec.UPGRADES, "hit", [lambda e: {"version": e.pop("number"), **e}])
    event = codec.load_event("hit.v1", old)
    assert (event.version, codec.dump_event(event)[0]) == (7, "hit.v2")
    with pytest.raises(StoreError, match="newer retryledger"):
        codec.load_event("hit.v3", old)


def assert_is_the_format_1_ledger(db):
    config = Config(kinds={"css": Kind(poll="location"), "feed": Kind()})
    with Harness(config=config, db=db) as h:
        ledger = h.ledger
        assert ledger.verify() == {}
        topics = ledger._store.read(
            lambda t: t.session.execute("SELECT DISTINCT topic FROM rl_events")
        )
        assert len(topics) == 24  # every type of event that format 1 has
        audit = ledger.audit()
        assert (audit.submissions, audit.urls, audit.imported, audit.forced, audit.polls) == AUDIT
        assert ledger.counts() == COUNTS
        assert ledger.result("https://api.example/done").body == b"\x00\xff result"
        assert [e.ending for e in ledger.history("https://api.example/dead").episodes] == [
            "exhausted"
        ]
        assert ledger.job(Select(key="order-7")).url.startswith(
            "https://api.example/waiting?token=***"
        )
        h.clock.advance("30d")
        h.run()
        sent = {str(request.url): request for _, request in h.requests}
        order = sent["https://api.example/waiting?token=made-up"]
        assert (order.content, order.headers["idempotency-key"]) == (b'{"order":7}', KEY)
        assert ledger.enqueue("https://api.example/done", if_new=True).job.version > 1


def test_the_format_1_store_opens_whole(shared_db):
    assert_is_the_format_1_ledger(stored_ledger(1, shared_db))


@pytest.mark.parametrize("source", ["store", "export"])
def test_format_2_opens_whole(shared_db, source):
    if source == "store":
        stored_ledger(2, shared_db)
    config = Config(kinds={"hook": Kind(policy="webhook", once=True), "feed": Kind(url_budget=5)})
    with Harness(config=config, db=shared_db) as h:
        ledger = h.ledger
        if source == "export":
            ledger.restore(FIXTURES / "format-2.jsonl")
        events = [event for event in ledger.events() if event.position <= 98]
        assert (len(events), len({event.type for event in events})) == (95, 33)  # every type
        assert (ledger.audit().submissions, ledger.verify()) == (29, {})
        assert ledger.enqueue(A, tag="customer-3").job.paused
        guarded = ledger.history(Select(kind="send-mail"))
        assert (guarded.job.guarded, guarded.job.key) == (True, "7")
        [calls] = ledger.audit(kind="send-mail").top
        assert (calls.submissions, calls.failures, calls.refused) == (5, 5, 2)
        h.clock.advance("500d")
        h.run()
        sent = {request.url.path: request for _, request in h.requests}
        assert sent.keys() == ({"/later", "/inbox"} if source == "store" else {"/later"})
        later = sent["/later"]
        assert (later.method, later.headers["x-shop"]) == ("PUT", "made-up")
        assert later.headers["idempotency-key"] == "a7819bc406567be7e6bb760484a13f58-54967f961e85-1"


@pytest.mark.parametrize("source", ["store", "export"])
def test_format_3_opens_whole(shared_db, source):
    if source == "store":
        stored_ledger(3, shared_db)
    config = Config(kinds={"hook": Kind(policy="webhook", once=True), "feed": Kind(url_budget=5)})
    with Harness(config=config, db=shared_db) as h:
        ledger, h.clock.now = h.ledger, datetime(2030, 3, 1, tzinfo=UTC)
        if source == "export":
            ledger.restore(FIXTURES / "format-3.jsonl")
        assert (len({event.type for event in ledger.events()}), ledger.verify()) == (38, {})
        calls = ledger.audit(kind="guard", by="site").top
        assert {row.site: row.submissions for row in calls} == {"shop.py:2": 3, "shop.py:4": 24}
        # It is found by the digest of its token, for which the ledger keeps its own key.
        plain = "https://api.example/plain?token=made-up"
        assert ledger.audit(url=plain).submissions == 1
        assert ledger.result(plain).body == b"\x00\xff new"
        assert ledger.enqueue("https://paused.example/").job.paused
        h.run()
        assert h.requests == []
        h.run("500d")
        paths = [request.url.path for _, request in h.requests]
        line = ["/first", "/second", "/third"][: 3 if source == "store" else 2]
        assert [path for path in paths if path in line] == line


def test_text_that_an_older_release_let_into_an_event_fits_every_store(db):
    created = domain.create(A, datetime(2030, 1, 1, tzinfo=UTC), key="7").events[0]
    events = (created.model_copy(update={"key": "a\0b"}),)
    step = domain.Step(domain.fold(events), events, "queued")
    with Ledger(db) as ledger:
        ledger._store.write(lambda transaction: transaction.append(step))
        assert (ledger.jobs()[0].key, ledger.verify()) == ("a\0b", {})


def test_an_upgrade_lifts_no_limit(shared_db):
    config = Config(hosts={"api.example": {"rate": "1/1h"}})
    with Harness(config=config, db=stored_ledger(2, shared_db)) as h:
        h.clock.now = datetime(2030, 1, 31, 0, 1, tzinfo=UTC)  # a minute after its last request
        h.ledger.enqueue(A, priority=1)
        h.run("58m")
        assert h.requests == []
        h.run("2m")
        assert [str(request.url) for _, request in h.requests] == [A]


def layout(db):
    """Every table, column, index and view, as the database describes them."""
    sql = ["SELECT name, replace(sql, '\"', '') FROM sqlite_master"]
    if db.startswith("postgres"):
        ours = "relnamespace = current_schema()::regnamespace"
        sql = [
            f"SELECT relname, reloptions, pg_get_indexdef(oid, 0, true) FROM pg_class WHERE {ours}",
            "SELECT relname, attname, attnum, atttypid, attnotnull, attcollation FROM pg_attribute "
            f"JOIN pg_class c ON c.oid = attrelid WHERE {ours}",
        ]
    with Ledger(db) as ledger:
        return ledger._store.read(lambda t: {str(r) for one in sql for r in t.session.execute(one)})


@pytest.mark.parametrize("number", range(1, migrations.current_format() + 1))
def test_a_stored_ledger_ends_up_laid_out_as_a_new_one(shared_db, number):
    assert layout(stored_ledger(number, shared_db)) == layout(f"{shared_db}_new")


def test_the_format_1_export_opens_whole(shared_db):
    with Ledger(shared_db) as ledger:
        ledger.restore(FIXTURES / "format-1.jsonl")
    assert_is_the_format_1_ledger(shared_db)


def test_an_export_survives_the_trip_through_any_store_unchanged(db, tmp_path):
    with Ledger(db) as ledger:
        ledger.restore(FIXTURES / "format-1.jsonl")
        ledger.export(tmp_path / "again.jsonl")
        with pytest.raises(InvalidInput, match="already holds events"):
            ledger.restore(FIXTURES / "format-1.jsonl")
    again, first = (
        path.read_bytes().splitlines()[1:-1]  # the header and the checksum name the format
        for path in (tmp_path / "again.jsonl", FIXTURES / "format-1.jsonl")
    )
    assert again == first
