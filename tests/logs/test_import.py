"""`replay --db`: what is stored, and how a wrong import is corrected."""

import json

import pytest
from logs_samples import access_line, access_log, write
from typer.testing import CliRunner

from retryledger import InvalidInput, Ledger, NotFound
from retryledger.cli import app


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*arguments):
    done = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    return json.loads(done.stdout)


def imported(log, *arguments, db="ledger.db"):
    found = run("replay", log, "--db", db, *arguments)["imported"]
    return found["replaced"], found["added"]


def stored(db="ledger.db"):
    with Ledger(db) as ledger:
        assert ledger.verify() == {}
        found = ledger.audit()
    return found.submissions, found.urls


def test_a_wrong_import_is_replaced_and_other_files_are_left(tmp_path, shared_db):
    lines = "".join(f"2025-03-14 10:00:0{n},/a?n={n},503\n" for n in range(5))
    log = write(tmp_path, "time,url,status\n" + lines, "a.csv")
    imported(write(tmp_path, access_log(3), "other.log"), db=shared_db)
    imported(log, db=shared_db)
    assert stored(shared_db) == (8, 6)
    right = ("--replace", "--ignore-query", "--timezone", "Asia/Tokyo")
    assert imported("./a.csv", *right, db=shared_db) == (5, 5)
    assert stored(shared_db) == (8, 2)
    assert imported(log, *right, db=shared_db) == (5, 5)
    assert stored(shared_db) == (8, 2)


def test_replacing_spares_an_earlier_log_of_the_same_name_and_other_servers(tmp_path):
    imported(write(tmp_path, access_log(4)))
    today = write(tmp_path, access_line(86_400) + "\n")
    imported(today)
    imported(today, "--source", "web-2")
    with today.open("a") as file:
        file.write(access_line(86_500) + "\n")
    assert imported(today, "--replace") == (1, 2)
    assert stored() == (7, 1)


def test_a_file_that_was_edited_replaces_its_own_period(tmp_path):
    imported(write(tmp_path, access_log(4, path="/wrong")))
    assert imported(write(tmp_path, access_log(4, path="/right")), "--replace") == (4, 4)
    assert stored() == (4, 1)
    with pytest.raises(NotFound):
        run("history", "/wrong", "--db", "ledger.db")


def test_times_with_no_date_need_one_to_be_stored(tmp_path):
    log = write(tmp_path, "time,url,status\n10:00:00,/a,503\n10:00:05,/a,200\n", "a.csv")
    with pytest.raises(InvalidInput, match="--date"):
        imported(log)
    assert imported(log, "--date", "2025-03-14") == (0, 2)
    assert run("audit", "--since", "2025-03-14", "--db", "ledger.db")["submissions"] == 2


def test_a_log_with_no_times_cannot_be_stored(tmp_path):
    with pytest.raises(InvalidInput, match="needs a time"):
        imported(write(tmp_path, 'INFO:     192.0.2.1:5000 - "GET /a HTTP/1.1" 200 OK\n'))
    assert not (tmp_path / "ledger.db").exists()


def test_the_audit_of_an_import_gives_the_verdicts_of_its_replay(tmp_path):
    task = (
        "[2025-03-14 13:00:{:02},000: INFO/MainProcess] Task shop.send[a1] retry: Retry in 5s: {}\n"
    )
    tasks = "".join(task.format(5 * n, "OSError('down')") for n in range(9))
    healthy = access_log(30, path="/orders", status=200)
    logs = write(tmp_path, access_log(9) + healthy), write(tmp_path, tasks, "celery.log")
    replayed = run("replay", *logs, "--db", "ledger.db")
    audited = run("audit", "--loops", "--db", "ledger.db")
    told = [(loop["agent"], loop["work"], loop["cause"]) for loop in audited["loops"]]
    assert told == [(None, "a1", "OSError('down')"), ("agent/1.0", None, "status 503")]
    for name in ("loops", "set_aside"):
        # A ledger knows a job by its id.
        assert [each | {"job": ""} for each in audited[name]] == [
            each | {"job": ""} for each in replayed[name]
        ]
