"""Opening what is or is not a ledger, and moving one."""

import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from signal import SIGKILL, SIGTERM

import pytest
from store_fixtures import FIXTURES, stored_ledger

from retryledger import InvalidInput, Ledger, StoreError

A = "https://api.example/a"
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
@pytest.mark.parametrize("db", ["sqlite", "postgres"], indirect=True)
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
    [
        ("out.jsonl", "nameless", SIGKILL),
        ("-", "nameless", SIGKILL),
        ("out.jsonl", "named", SIGTERM),
    ],
)
def test_an_interrupted_export_leaves_no_part_behind(tmp_path, target, draft, number):
    db, folder = stored_ledger(1, str(tmp_path / "ledger.db")), tmp_path / "backups"
    folder.mkdir()
    (folder / "out.jsonl").write_text("the last backup")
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
