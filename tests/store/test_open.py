"""Opening what is, was, or is not a ledger."""

import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from signal import SIGKILL, SIGTERM

import pytest
from store_fixtures import FIXTURES, stored_ledger

from retryledger import Config, InvalidInput, Kind, Ledger, Select, StoreError
from retryledger.adapters.store import migrations
from retryledger.domain import codec
from retryledger.projections import read_models
from retryledger.testing import Harness

A = "https://api.example/a"
KEY = "8b07d4df0462fbb23ca173f1d9413fa6-1"  # what format 1 sent for it
AUDIT = (17, 10, 3, 1, 2)
COUNTS = {"queued": 1, "submitting": 0, "deferred": 2, "succeeded": 4, "failed": 3}


def other_database(path):
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("CREATE TABLE orders (id)")


@pytest.mark.parametrize(
    "make",
    [
        other_database,
        lambda path: path.write_text("my notes\n" * 50),
        lambda path: path.write_text("x"),
    ],
)
@pytest.mark.parametrize("create", [True, False])
def test_a_file_that_is_not_a_ledger_is_named_and_left_as_it_was(tmp_path, make, create):
    path = tmp_path / "file"
    make(path)
    before = path.read_bytes()
    with pytest.raises(StoreError, match="not a retryledger ledger"):
        Ledger(path, create=create)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])


def test_a_path_with_odd_characters_is_just_a_path(tmp_path):
    path = tmp_path / "what? 100% #1 mode=memory.db"
    Ledger(path).close()
    assert list(tmp_path.iterdir()) == [path]


def test_nothing_is_acknowledged_into_a_file_that_was_deleted(tmp_path):
    (tmp_path / "data").mkdir()
    with Ledger(tmp_path / "data" / "ledger.db") as ledger:
        shutil.rmtree(tmp_path / "data")
        with pytest.raises(StoreError, match="deleted or replaced"):
            ledger.enqueue(A)


def test_a_missing_ledger_is_not_created_by_a_reader(shared_db):
    for _ in range(2):
        with pytest.raises(StoreError, match="there is no ledger at"):
            Ledger(shared_db, create=False)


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
        h.clock.advance("500d")
        h.run()
        sent = {request.url.path: request for _, request in h.requests}
        assert sent.keys() == ({"/later", "/inbox"} if source == "store" else {"/later"})
        later = sent["/later"]
        assert (later.method, later.headers["x-shop"]) == ("PUT", "made-up")
        assert later.headers["idempotency-key"] == "a7819bc406567be7e6bb760484a13f58-54967f961e85-1"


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


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[: len(data) // 2], "cut short"),
        (lambda data: b"".join(data.splitlines(True)[:-1]), "closing record is missing"),
        (lambda data: data.replace(b"/dead", b"/deed"), "checksum"),
        (
            lambda data: b"".join(
                line for line in data.splitlines(True) if b'"hit.v1"' not in line
            ),
            "checksum",
        ),
        (lambda data: data.replace(b"\n", b"\n" + data.splitlines(True)[1], 1), "checksum"),
        (lambda data: data + data, "goes on after"),
        (lambda data: data.replace(b'"format":1', b'"format":99'), "newer retryledger"),
    ],
)
def test_a_damaged_export_is_refused_with_nothing_half_imported(
    db, tmp_path, monkeypatch, damage, cause
):
    monkeypatch.setattr("retryledger.adapters.store.backup._BATCH_BYTES", 500)
    path = tmp_path / "export.jsonl"
    path.write_bytes(damage((FIXTURES / "format-1.jsonl").read_bytes()))
    with Ledger(db) as ledger:
        with pytest.raises(InvalidInput, match=cause):
            ledger.restore(path)
        assert ledger.rebuild() == 0


def test_an_export_saved_on_windows_still_imports(tmp_path):
    path = tmp_path / "export.jsonl"
    path.write_bytes(
        b"\xef\xbb\xbf" + (FIXTURES / "format-1.jsonl").read_bytes().replace(b"\n", b"\r\n")
    )
    with Ledger(":memory:") as ledger:
        ledger.restore(path)
        assert ledger.counts() == COUNTS


def positions(ledger):
    return [(event.position, event.stream) for event in ledger.events()]


def test_positions_are_never_reused_and_move_with_an_export(db, tmp_path):
    with Ledger(db) as ledger, Ledger(":memory:") as restored:
        ledger.enqueue_many(f"{A}/{number}" for number in range(5))
        ledger.purge([f"{A}/0", f"{A}/2"])
        last = ledger.enqueue(A).job
        highest = positions(ledger)[-1][0]
        sql = "DELETE FROM rl_events WHERE originator_id = ?"
        ledger._store.write(lambda t: t.session.execute(sql, last.id))
        ledger._store.write(
            lambda t: t.session.execute("DELETE FROM rl_blobs WHERE job_id = ?", last.id)
        )
        ledger.rebuild()
        ledger.export(tmp_path / "export.jsonl")
        restored.restore(tmp_path / "export.jsonl")
        assert positions(restored) == positions(ledger)
        assert [position for position, _ in positions(ledger)[:3]] == [2, 4, 5]
        for one in (ledger, restored):
            one.enqueue(A)
            assert (positions(one)[-1][0], one.verify()) == (highest + 1, {})


EXPORT_UNTIL_SIGNAL = """
import os, sys
from retryledger.adapters.store import backup
from retryledger.cli import main

number = int(sys.argv.pop())
if sys.argv.pop() == "named":
    del os.O_TMPFILE
backup.stored_events = lambda session: os.kill(os.getpid(), number)
main()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has files with no name")
@pytest.mark.parametrize(
    ("target", "draft", "number"),
    [("out", "nameless", SIGKILL), ("-", "nameless", SIGKILL), ("out", "named", SIGTERM)],
)
def test_an_interrupted_export_leaves_no_part_behind(tmp_path, target, draft, number):
    db, folder = stored_ledger(1, str(tmp_path / "ledger.db")), tmp_path / "backups"
    folder.mkdir()
    (folder / "out").write_text("the last backup")
    command = [sys.executable, "-c", EXPORT_UNTIL_SIGNAL, "export", target, "--db", db]
    environment = os.environ | {"TMPDIR": str(folder)}
    done = subprocess.run([*command, draft, str(int(number))], cwd=folder, env=environment)
    assert done.returncode in (-number, 128 + number)
    assert [path.read_text() for path in folder.iterdir()] == ["the last backup"]


def test_only_its_owner_can_read_a_ledger_that_we_create(tmp_path):
    before = os.umask(0)
    try:
        (tmp_path / "theirs.db").touch(0o660)
        with Ledger(tmp_path / "ours.db") as ours, Ledger(tmp_path / "theirs.db"):
            ours.enqueue(A)
            modes = {path.name: path.stat().st_mode & 0o777 for path in tmp_path.iterdir()}
    finally:
        os.umask(before)
    assert [modes[f"ours.db{end}"] for end in ("", "-wal", "-shm")] == [0o600] * 3
    assert modes["theirs.db"] == 0o660
