"""Exports, and the other files that we write."""

import hashlib
import os
import sqlite3
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from retryledger import InvalidInput, Ledger, Select

URL = "https://api.example/hook?token=hunter2hunter2"


def test_an_import_keeps_pauses_and_finds_masked_urls(shared_db, tmp_path):
    with Ledger(":memory:") as old:
        job = old.enqueue(URL, priority=3, ordering_key="order-1").job
        old.pause([Select(tag="ann"), Select(host="other.example")])
        old.export(tmp_path / "all.jsonl")
    with Ledger(shared_db) as new:
        new.restore(tmp_path / "all.jsonl")
        assert (new.job(URL), new.verify()) == (job, {})
        assert new.enqueue(URL, tag="ann").job.paused
        assert new.enqueue("https://other.example/").job.paused


@pytest.mark.parametrize("name", ["ours.db", "other.db", "other.db-wal", "link", "shop.sqlite"])
def test_an_export_never_replaces_a_database(tmp_path, name):
    (tmp_path / "link").symlink_to("other.db")
    with closing(sqlite3.connect(tmp_path / "shop.sqlite")) as shop:
        shop.execute("CREATE TABLE orders (id)")
    with Ledger(tmp_path / "ours.db") as ours, Ledger(tmp_path / "other.db") as other:
        job = other.enqueue(URL).job
        with pytest.raises(InvalidInput, match="belongs to a ledger or another database"):
            ours.export(tmp_path / name)
    with Ledger(tmp_path / "other.db") as other:
        assert other.jobs() == [job]


def test_an_export_replaces_an_older_one_and_is_its_owners_alone(tmp_path):
    path, umask = tmp_path / "all.jsonl", os.umask(0)
    path.write_text("older")
    (tmp_path / "latest").symlink_to(path)
    try:
        with Ledger(":memory:") as ledger:
            ledger.export(tmp_path / "latest")
    finally:
        os.umask(umask)
    assert (path.read_text()[:14], path.stat().st_mode & 0o777) == ('{"retryledger"', 0o600)


def test_under_another_name_an_export_replaces_only_an_export(tmp_path):
    (settings := tmp_path / "retryledger.toml").write_text("[kinds.feed]")
    (nightly := tmp_path / "nightly").touch()
    with Ledger(":memory:") as ledger:
        with pytest.raises(InvalidInput, match="which is not an export"):
            ledger.export(settings)
        ledger.export(nightly)
        ledger.enqueue(URL)
        ledger.export(nightly)
    assert settings.read_text() == "[kinds.feed]"
    assert "api.example" in nightly.read_text()


def test_an_export_can_be_imported_from_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with Ledger(":memory:") as old, Ledger(":memory:") as new, ThreadPoolExecutor() as pool:
        job = old.enqueue(URL).job
        exported = pool.submit(old.export, pipe)
        assert (new.restore(pipe), new.jobs()) == (exported.result(), [job])


def test_an_export_that_was_edited_and_given_a_new_checksum_is_refused_whole(tmp_path):
    lines = [b'{"retryledger":"export","format":3}', b'{"id":"a","topic":"created.v1"}']
    lines.append(b'{"sha256":"%b"}' % hashlib.sha256(b"".join(lines)).hexdigest().encode())
    (tmp_path / "all.jsonl").write_bytes(b"\n".join(lines))
    with Ledger(":memory:") as ledger:
        with pytest.raises(InvalidInput, match="a record that cannot be read"):
            ledger.restore(tmp_path / "all.jsonl")
        assert list(ledger.events()) == []


def test_a_huge_file_that_is_no_export_is_refused_unread(tmp_path):
    with (tmp_path / "wrong.bin").open("wb") as file:
        file.truncate(200 * 2**20)  # sparse
    with Ledger(":memory:") as ledger:
        tracemalloc.start()
        with pytest.raises(InvalidInput, match="not a retryledger export"):
            ledger.restore(tmp_path / "wrong.bin")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 20 * 2**20  # a tenth of it, since other threads are counted too
