"""`replay --follow`, on real files and a clock that the test moves."""

import gzip
import json
import re
import signal
import sqlite3
import subprocess
import sys
from contextlib import ExitStack, closing
from datetime import timedelta

import httpx
import polars as pl
import pytest
from logs_samples import ROOT, START, access_line, access_log, write
from typer.testing import CliRunner

from retryledger import InvalidInput, Ledger, Policy, Thresholds
from retryledger.adapters.logs import growing
from retryledger.adapters.logs.options import ReadOptions
from retryledger.adapters.logs.reader import read_logs
from retryledger.cli import application
from retryledger.projections.loops import window
from retryledger.services.logs import log_import, log_watch
from retryledger.services.logs.log_watch import watching

HOW_TO = ROOT / "docs" / "how-to" / "watching.md"


class Watcher:
    def __init__(self, watch, path, said):
        self.watch, self.path, self.said = watch, path, said
        self.now = 0.0
        self.reports = []

    def log(self, *lines, path=None):
        with (path or self.path).open("a") as file:
            file.writelines(f"{line}\n" for line in lines)

    def wait(self, seconds, steps=3):
        for _ in range(steps):
            self.reports += self.watch.step(self.now)
            self.now += seconds / steps
        self.reports += self.watch.step(self.now)

    def stop(self):
        self.reports += self.watch.step(self.now, last=True)

    @property
    def events(self):
        return [(report.event, report.finding.submissions) for report in self.reports]


@pytest.fixture
def follow(tmp_path, monkeypatch):
    # The watch rests longer after a slow judgement, and a test must not depend on that.
    monkeypatch.setattr(log_watch, "process_time", lambda: 0.0)
    with ExitStack() as stack:

        def start(*others, db=None):
            path = tmp_path / "app.log"
            path.touch()
            said = []
            arguments = ReadOptions(), Policy.of("default"), Thresholds(), said.append, db
            return Watcher(stack.enter_context(watching([path, *others], *arguments)), path, said)

        yield start


def stamp(second):
    return f"{START + timedelta(seconds=second):%Y-%m-%d %H:%M:%S},000"


def failing(start, count, gap=1):
    return [access_line(start + gap * n) for n in range(count)]


def stored(db):
    with Ledger(db) as ledger:
        return ledger.audit().submissions


def test_a_loop_is_reported_once_and_again_when_the_log_goes_quiet(follow):
    it = follow()
    it.wait(60)
    it.log(*failing(0, 20))
    it.wait(20, steps=10)
    assert it.events == [("loop", 20)]
    assert it.reports[0].finding.simulated == 1
    it.log(*failing(20, 20))
    it.wait(20)
    assert len(it.events) == 1
    it.wait(60)
    assert it.events == [("loop", 20), ("ended", 40)]
    assert it.reports[1].finding.first == START


def test_a_restart_reports_the_loop_that_goes_on_and_not_the_one_that_is_over(follow):
    it = follow()
    it.log(*(access_line(n, "/earlier") for n in range(20)), *failing(4000, 12))
    it.wait(10, steps=10)
    assert [(each.event, each.finding.url) for each in it.reports] == [("loop", "/jobs")]
    assert it.watch.reported == {"loop": 1}
    assert "1 finding had ended before the watch began" in it.said[-1]
    it.wait(60)
    assert it.events[1:] == [("ended", 12)]


def test_a_straggler_is_not_the_loop_come_back_but_a_new_run_is(follow):
    it = follow()
    it.log(*failing(0, 20))
    it.wait(60)
    it.log(*failing(60, 1))
    it.wait(60)
    assert it.events == [("loop", 20), ("ended", 20)]
    it.log(*failing(4000, 12))
    it.wait(15)
    assert [event for event, _ in it.events] == ["loop", "ended", "loop"]


def test_a_slow_loop_outlasts_the_healthy_traffic_around_it(follow, monkeypatch):
    monkeypatch.setattr(window, "LATEST_ROWS", 100)
    it = follow()
    for minute in range(18):
        pages = (access_line(60 * minute + n / 4, f"/page/{n}", 200, "GET") for n in range(200))
        it.log(*failing(60 * minute, int(minute < 12)), *pages)
        it.wait(60, steps=2)
        assert len(it.events) == (minute >= 7) + (minute >= 13), minute
    assert it.events == [("loop", 8), ("ended", 12)]


def test_scattered_failures_do_not_become_a_loop_when_the_successes_are_forgotten(
    follow, monkeypatch
):
    monkeypatch.setattr(window, "LATEST_ROWS", 100)
    it = follow()
    for turn in range(12):
        statuses = [500, *[200] * 59]
        it.log(*(access_line(60 * turn + n, f"/o/{turn}{n}", s) for n, s in enumerate(statuses)))
        it.wait(60, steps=1)
    assert it.events == []


def test_a_loop_of_two_messages_is_one_loop_whichever_came_last(follow):
    it = follow()
    for n in range(14):
        it.log(f"{stamp(5 * n)} ERROR Could not get updates: connection refused")
        it.wait(2.5, steps=1)
        it.log(f"{stamp(5 * n)} WARNING Trying again in 5 s (tries = {n})")
        it.wait(2.5, steps=1)
    it.wait(90)
    assert [event for event, _ in it.events] == ["loop", "ended"]
    assert "connection refused" in it.reports[0].finding.message
    assert it.events[1] == ("ended", 14)


def test_two_loops_of_messages_at_once_are_each_reported(follow):
    it = follow()
    for n in range(240):
        if n % 10 == 0:
            it.log(f"{stamp(n)} ERROR Cannot connect to redis: connection refused")
        if n >= 120:
            it.log(f"{stamp(n)} ERROR Could not get updates: request timed out")
        if n % 60 == 59:
            it.wait(20, steps=2)
    it.wait(90)
    assert sorted(it.events[2:]) == [("ended", 24), ("ended", 120)]


def test_one_message_about_a_second_url_is_a_second_loop(follow):
    it = follow()
    for start, name in ((0, "a"), (20, "b")):
        text = f"ERROR PUT https://a.example/{name} failed with status 503"
        it.log(*(f"{stamp(start + n)} {text}" for n in range(20)))
        it.wait(20)
    started = [each.finding.url for each in it.reports if each.event == "loop"]
    assert started == ["https://a.example/a", "https://a.example/b"]


def test_rows_wait_while_the_store_is_out_and_are_stored_after(follow, tmp_path, monkeypatch):
    monkeypatch.setattr(log_import, "_PATIENCE", 0.01)
    db = str(tmp_path / "ledger.db")
    it = follow(db=db)
    with closing(sqlite3.connect(db)) as other:
        other.execute("BEGIN IMMEDIATE")
        it.log(*failing(0, 20))
        it.wait(9, steps=1)
        assert it.events == [("loop", 20)]
        assert "will be stored later" in it.said[-1]
    it.wait(9, steps=1)
    assert stored(db) == 20


def test_a_storm_is_reported_once(follow):
    it = follow()
    for turn in range(4):
        it.log(
            *(access_line(10 * turn + n / 5, f"/job/{n}", client=f"10.0.0.{n}") for n in range(40))
        )
        it.wait(10)
    it.wait(200)
    assert [event for event, _ in it.events] == ["storm", "ended"]
    assert it.events[1] == ("ended", 160)


def test_a_file_in_another_zone_does_not_end_a_loop(follow, tmp_path):
    it = follow(write(tmp_path, access_line(7200, "/", 200) + "\n", "ahead.log"))
    it.log(*failing(0, 20))
    it.wait(15)
    assert it.events == [("loop", 20)]


def test_challenges_are_no_loop_once_their_answers_have_left_the_window(follow, monkeypatch):
    monkeypatch.setattr(window, "LATEST_ROWS", 100)
    watcher = follow()
    line = '192.0.2.1 - {} [{:%d/%b/%Y:%H:%M:%S %z}] "GET {} HTTP/1.1" {} 5 "-" "git/2.39"'.format
    for minute in range(20):
        at = START + timedelta(minutes=minute)
        watcher.log(line("-", at, "/repo", 401), line("ci", at, "/repo", 200))
        watcher.log(*(line("-", at, f"/page/{number}", 200) for number in range(150)))
        watcher.wait(60, steps=2)
    watcher.stop()
    assert watcher.events == []


def test_times_with_no_date_run_on_past_midnight(follow):
    it = follow()
    for second in range(-12, 12, 4):
        clock = (f"{'23:59' if s < 0 else '00:00'}:{s % 60:02}" for s in range(second, second + 4))
        it.log(*(f"{time} ERROR Cannot connect to redis: connection refused" for time in clock))
        it.wait(4, steps=1)
    it.wait(90)
    assert it.events[1:] == [("ended", 24)]


def renamed(it):
    old = it.path.rename(it.path.with_suffix(".log.1"))
    it.wait(3)
    it.path.touch()
    it.wait(3)
    it.log(*failing(5, 1), path=old)  # the writer has not yet been told


def deleted(it):
    it.log(*failing(5, 1))
    it.path.unlink()


def truncated(it):
    it.log(*failing(5, 1))
    it.wait(1)
    it.path.with_suffix(".log.1").unlink()
    it.path.with_suffix(".log.1").write_bytes(it.path.read_bytes())
    it.path.write_text("")


def truncated_under_its_writer(it):
    it.log(*failing(5, 1))
    it.wait(1)
    it.path.write_bytes(bytes(it.path.stat().st_size))


@pytest.mark.parametrize("rotate", [renamed, deleted, truncated, truncated_under_its_writer])
def test_each_line_counts_once_through_a_rotation(follow, tmp_path, rotate):
    db = str(tmp_path / "ledger.db")
    archive = write(tmp_path, gzip.compress(access_log(1, path="/old").encode()), "app.log.2.gz")
    it = follow(write(tmp_path, "", "app.log.1"), archive, db=db)
    it.log(*failing(0, 5))
    it.wait(3)
    rotate(it)
    it.log(*failing(6, 14))
    it.wait(90, steps=9)
    assert it.events[1:] == [("ended", 20)]
    assert stored(db) == 21


def test_half_a_line_waits_for_its_other_half(follow):
    it = follow()
    text = access_log(9).encode()
    for at in range(0, len(text), 211):
        with it.path.open("ab") as file:
            file.write(text[at : at + 211])
        it.wait(3, steps=1)
    it.stop()
    assert (it.events[0][0], it.watch.logs.unreadable.total()) == ("loop", 0)


def test_nothing_is_stored_twice_by_a_restart_or_a_replay(follow, shared_db):
    it = follow(db=shared_db)
    for _ in range(3):
        it.log(*[access_line(path="/hook?token=hunter2")] * 2)
        it.wait(10)
    assert stored(shared_db) == 6
    again = follow(db=shared_db)
    again.log(access_line(path="/hook?token=hunter2"))
    again.stop()
    assert stored(shared_db) == 7
    done = CliRunner().invoke(application(), ["replay", str(it.path), "--db", shared_db, "--json"])
    assert json.loads(done.stdout)["imported"]["already_stored"] == 7


SPLIT = ["rails", "openai", "rq", "sidekiq", "botocore", "retryledger", "w3c", "cri", "csv"]


@pytest.mark.parametrize("name", SPLIT)
def test_a_log_that_comes_a_line_at_a_time_gives_the_rows_of_the_whole(tmp_path, name):
    (format,) = (each for each in growing.checked_formats(ReadOptions()) if each.name == name)
    text, path = format.sample[0].text, write(tmp_path, "")
    logs, parts = growing.GrowingLogs([path], ReadOptions(), print), []
    for number, line in enumerate(text.splitlines(keepends=True)):
        with path.open("a") as file:
            file.write(line)
        parts.append(logs.read(number * 0.4))
    path.unlink()
    parts.append(logs.read(99))
    logs.close()
    rows = pl.concat(part.frame for part in parts if part).sort("line")
    assert rows.equals(read_logs([write(tmp_path, text)], ReadOptions()).frame)


def test_what_is_kept_stops_growing_over_a_day(follow, monkeypatch):
    for name in ("LATEST_ROWS", "REPEATING_ROWS", "STRAY_ROWS", "MESSAGE_ROWS", "_OF_ONE_JOB"):
        monkeypatch.setattr(window, name, 100)
    it, sizes = follow(), []
    for hour in range(0, 24, 2):
        for n in range(150):
            at, word = 3600 * hour + 48 * n, "".join(chr(103 + int(d)) for d in f"{hour}{n}")
            it.log(
                access_line(at, f"/{word}", (200, 404)[n % 2]),
                f"{stamp(at)} ERROR No such user as {word}",
            )
        it.wait(7200, steps=1)
        sizes.append(len(it.watch.window))
    assert max(sizes) <= 400
    assert it.events == []


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.log", "--follow"], "cannot read missing.log"),
        ([ROOT / "README.md", "--metrics-port", 0], "needs --follow"),
        ([ROOT / "README.md", "--follow", "--html", "a.html"], "--html is for a whole log"),
    ],
)
def test_what_cannot_be_followed_is_refused(arguments, cause):
    with pytest.raises(InvalidInput, match=cause):
        CliRunner().invoke(application(), ["replay", *map(str, arguments)], catch_exceptions=False)


def test_a_json_document_cannot_be_followed_but_the_first_of_json_lines_can(follow):
    it = follow()
    it.log('{"time": "2025-03-14T13:00:07Z", "url": "/a", "status": 200}')
    it.wait(3)
    assert it.watch.logs.lines.total() == 1
    it.path.write_text('{"log": {"entries": [\n')
    with pytest.raises(InvalidInput, match="cannot be followed"):
        it.wait(3)


def command(*arguments, **options):
    start = [sys.executable, "-m", "retryledger", "replay", "--follow", *map(str, arguments)]
    return subprocess.Popen(start, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)


def test_standard_input_is_followed_until_it_is_closed():
    lines = [*failing(0, 20), access_line(600, "/", 200, "GET")]
    with command("-", "--fail-on-loop", stdin=subprocess.PIPE, text=True) as process:
        output, _ = process.communicate("\n".join(lines), timeout=60)
    assert process.returncode == 1
    assert re.findall("(?m)^Loop 1.*", output) == [
        "Loop 1: /jobs",
        "Loop 1 has ended: /jobs",
    ]


@pytest.mark.slow
def test_the_documented_alert_fires_during_a_loop_and_at_no_other_time(tmp_path):
    log = write(tmp_path, access_line(path="/", status=200) + "\n")
    with command(log, "--json", "--metrics-port", 0, text=True) as process:
        try:
            address = process.stderr.readline().split()[-1]
            scrapes = [httpx.get(address, trust_env=False).text]
            for lines, event in ((failing(1, 20), "loop"), ([access_line(900, "/", 200)], "ended")):
                with log.open("a") as file:
                    file.writelines(f"{line}\n" for line in lines)
                assert json.loads(process.stdout.readline())["event"] == event
                scrapes.append(httpx.get(address, trust_env=False).text)
        finally:
            process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 0
    samples = [dict(re.findall(r"(?m)^(retryledger\S+) (\S+)$", text)) for text in scrapes]
    series = [
        {"series": name, "values": " ".join(f"{each.get(name, 0)}+0x9" for each in samples)}
        for name in samples[-1]
    ]
    (rules,) = re.findall(r"(?s)```yaml\n(.*?)```", HOW_TO.read_text())
    firing = {"labels": 'ALERTS{alertname="LoopInLog", alertstate="firing", finding="loop"}'}
    checks = [
        {"expr": "ALERTS", "eval_time": at, "exp_samples": [firing | {"value": 1}] * fires}
        for at, fires in (("5m", False), ("15m", True), ("25m", False))
    ]
    test = {"interval": "1m", "input_series": series, "promql_expr_test": checks}
    suite = {"rule_files": [str(write(tmp_path, rules, "rules.yml"))], "tests": [test]}
    subprocess.run(["promtool", "test", "rules", write(tmp_path, json.dumps(suite))], check=True)
