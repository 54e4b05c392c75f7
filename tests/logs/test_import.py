"""`replay --db`: what is stored, and how a wrong import is corrected."""

import json

import pytest
from logs_samples import access_line, access_log, rows, write
from typer.testing import CliRunner

from retryledger import InvalidInput, Ledger, NotFound
from retryledger.cli import application
from retryledger.domain.masking import UNKEYED, mask
from retryledger.services.logs.log_import import import_submissions


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*arguments):
    done = CliRunner().invoke(
        application(), [*map(str, arguments), "--json"], catch_exceptions=False
    )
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


def test_importing_again_after_a_purge_by_age_counts_nothing_twice(tmp_path):
    log = write(tmp_path, access_log(5) + access_log(2, path="/a?token=hunter2"))
    assert imported(log) == (0, 7)
    run("purge", "--older-than", "1d", "--db", "ledger.db")
    with log.open("a") as file:
        file.write(access_line(999) + "\n")
    assert imported(log) == (0, 1)
    assert stored()[0] == 8


def test_urls_that_differ_in_a_secret_stay_apart_and_give_nothing_to_test_a_guess_on(tmp_path):
    one, other = (access_log(2, path=f"/verify?otp={pin}") for pin in (482913, 771002))
    shown = [run("replay", write(tmp_path, text))["top"] for text in (one, other, one + other)]
    assert shown[0] == shown[1]
    assert [each["url"] for each in shown[2]] == ["/verify?otp=***", "/verify?otp=***2"]
    assert [imported(write(tmp_path, text))[1] for text in (one, other, other + one)] == [2, 2, 0]
    assert stored() == (4, 2)


def test_a_log_that_was_imported_before_ledgers_had_a_key_is_not_imported_again(tmp_path):
    log = write(tmp_path, access_log(2, path="/a?token=hunter2"))
    old = mask("/a?token=hunter2", UNKEYED)
    earlier = (row._replace(job=old, url=old) for row in rows(tmp_path, log.read_text()))
    assert import_submissions("ledger.db", earlier).added == 2
    assert imported(log) == (0, 0)


def test_a_secret_in_an_error_reaches_no_output_report_or_event(tmp_path):
    error = "AuthError('Authorization: Bearer madeUpToken0123456789 password=madeUpPassword')"
    line = "[2025-03-14 09:{:02}:00,000: INFO/MainProcess] Task shop.pay[a1] retry: Retry in 60s: "
    log = write(tmp_path, "".join(f"{line.format(n)}{error}\n" for n in range(30)))
    output = json.dumps(run("replay", log, "--html", "report.html", "--db", "ledger.db"))
    events = CliRunner().invoke(application(), ["export", "-", "--db", "ledger.db"]).stdout
    for text in (output, (tmp_path / "report.html").read_text(), events):
        assert ("AuthError" in text, "madeUp" in text) == (True, False)


def test_a_loop_of_messages_is_stored_once_and_is_in_no_total(tmp_path):
    line = "2025-03-14 10:00:{:02},000 ERROR Cannot connect to redis: connection refused\n"
    log = write(tmp_path, "".join(line.format(5 * n) for n in range(12)))
    assert [imported(log), imported(log)] == [(0, 0), (0, 0)]
    audited = run("audit", "--loops", "--db", "ledger.db")
    assert (audited["submissions"], [it["submissions"] for it in audited["loops"]]) == (0, [12])
    assert imported(log, "--replace") == (0, 0)
    assert stored()[0] == 0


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
