"""The pages by host and by kind, and the time ranges that they share with the others."""

import re
from datetime import UTC, datetime

import httpx
import pytest
import web_stores
from web_client import fetch, links, read, words
from web_stores import INCIDENT

from retryledger import Config, Ledger
from retryledger.testing import Harness
from retryledger.web import dashboard, traffic

FEED = "https://feed.example/rss"


def test_failing_since_and_the_last_success_reach_back_before_the_range(shared_db):
    config = Config(policy={"max_attempts": 1}, kinds={"feed": {"every": "6h"}})
    with Harness([500, 200, 503], config=config, db=shared_db) as harness:
        harness.ledger.enqueue(FEED, kind="feed")
        harness.run("3d")
        _, success, first, *rest = harness.ledger.submissions()["at"]
        for path in (
            {"path": "/hosts", "host": "feed.example"},
            {"path": "/kinds", "kind": "feed"},
        ):
            text = read(harness.ledger, **path)
            assert f"Failing since {first:%F %T}" in text
            assert f"with {1 + len(rest)} failures in a row" in text
            assert f"The last success was at {success:%F %T}" in text
        then = read(harness.ledger, "/hosts", since="2030-01-01", until="2030-01-01T08:00")
        assert "feed.example 500 Internal Server Error · 3 d ago some failures" in then


@pytest.mark.parametrize(
    ("outcomes", "verdict", "start"),
    [
        ("." * 30 + "x" * 40 + ".", "failing", "with 40 failures in 41 submissions"),
        ("." * 30 + "xxx." * 10 + "..", "failing", "with 30 failures in 42 submissions"),
        ("x" * 25 + "." * 30 + "xxx", "failing", "with 3 failures in a row"),
        ("." * 30 + "x" * 40 + "." * 10, "some failures", None),
        ("." * 30 + "x", "some failures", None),
    ],
)
def test_trouble_goes_by_the_recent_share_of_failures(tmp_path, outcomes, verdict, start):
    statuses = [503 if each == "x" else 200 for each in outcomes]
    log = web_stores.write_loops(
        tmp_path / "a.log", [{"url": FEED}], len(outcomes), statuses=statuses
    )
    web_stores.import_log(log, tmp_path / "l.db")
    with Ledger(tmp_path / "l.db") as ledger:
        text = read(ledger, "/hosts", host="feed.example", day="last")
    assert f"Show {verdict} " in text
    if start:
        first = outcomes.index("x", 30)
        assert re.search(rf"Failing since 2030-01-01 00:{first}:00 \(.*?\), {start}", text)


def test_an_old_logs_failures_are_no_part_of_todays_trouble(tmp_path):
    web_stores.import_log(INCIDENT, tmp_path / "l.db")
    with Harness([503], db=tmp_path / "l.db") as harness:
        harness.ledger.enqueue(FEED)
        harness.run("1h")
        for since in ("24h", "all"):
            text = read(harness.ledger, "/kinds", kind="default", since=since)
            assert "since 2030-01-01 00:00:00 ( 1 h ago ), with 3 failures in a row" in text


def test_a_quiet_hosts_trouble_is_found_behind_a_busy_one(shared_db, tmp_path, monkeypatch):
    monkeypatch.setattr(traffic, "_AT_A_TIME", 5)
    busy = [{"url": "https://busy.example/"}, {"url": "https://busy.example/b", "status": 200}]
    for name, jobs, times, statuses in (
        ("a", [{"url": FEED}], 7, [503]),
        ("b", busy, 40, [200, 500]),
    ):
        log = web_stores.write_loops(tmp_path / name, jobs, times, statuses=statuses)
        web_stores.import_log(log, shared_db)
    with Ledger(shared_db) as ledger:
        text = read(ledger, "/hosts", day="last")
    assert re.search(
        r"feed.example .* failing .*\(7 in a row\).* busy.example .* some failures", text
    )


def test_an_imported_host_leads_to_its_jobs_and_one_day_is_a_range(shared_db, tmp_path):
    jobs = [
        {"url": url} for url in (FEED, "https://feed.example:8443/b", f"https://a.example/{FEED}")
    ]
    web_stores.import_log(web_stores.write_loops(tmp_path / "a.log", jobs), shared_db)
    with Ledger(shared_db) as ledger:
        app, day = dashboard(ledger), {"since": "2030-01-01", "until": "2030-01-01"}
        page = fetch(app, "/hosts", params={"host": "feed.example", **day}).text
        assert "10 of 10 submissions failed" in words(page)
        listed = fetch(app, next(link for link in links(page) if "jobs?host" in link)[1:]).text
        assert "In imported logs 2 in all" in words(listed)
        short = re.search(r"job ([0-9a-f]{8})", listed)[1]
        assert "Known only from imported logs" in read(ledger, f"/jobs/{short}")


def test_a_held_host_is_listed_with_no_traffic_and_without_the_workers_settings(shared_db):
    config = Config(hosts={"feed.example:443": {"hold_on_retry_after": True}})
    told = httpx.Response(429, headers={"Retry-After": "36000"})
    with Harness([told], config=config, db=shared_db) as harness:
        id = harness.ledger.enqueue(FEED).job.id
        harness.run("2h")
        with Ledger(shared_db, clock=harness.clock) as plain:
            text = read(plain, "/hosts", since="1h")
            assert "1 host in the last hour" in text
            assert "held at the host's request, ends in 8 h 1 job held by Retry-After" in text
            assert "holds its host" in read(plain, f"/jobs/{id}")


def test_a_log_without_hosts_has_a_page_too(tmp_path):
    web_stores.import_log(INCIDENT, tmp_path / "l.db")
    with Ledger(tmp_path / "l.db") as ledger:
        listed = fetch(dashboard(ledger), "/hosts?since=all").text
        link = next(link for link in links(listed) if "host=" in link)
        assert "1,475 failures in a row" in fetch(dashboard(ledger), link[1:]).text
        assert "7 URLs in this period" in read(ledger, "/urls", since="2025-03-04")
        assert "0 URLs in the last 7 days" in read(ledger, "/urls", since="7d")


def test_a_storm_and_what_was_set_aside_are_those_of_the_audit(tmp_path):
    jobs = [{"url": f"https://api.example/item/{number}"} for number in range(30)]
    start, db = datetime(2030, 1, 1, tzinfo=UTC), tmp_path / "l.db"
    web_stores.import_log(web_stores.write_loops(tmp_path / "a.log", jobs, 4, start), db)
    config = Config(policy={"max_attempts": 9, "base_delay": 5, "jitter": 0})
    with Harness([500], config=config, db=db) as harness:
        id = harness.ledger.enqueue(FEED).job.id
        harness.run("3h")
        text = read(harness.ledger, "/loops")
        assert "A retry storm at https://api.example/item/{id} 30 jobs made 120 submissions" in text
        assert FEED in text.partition("Set aside")[2]
        assert "Not called a loop" in read(harness.ledger, f"/jobs/{id}")
        member = harness.ledger.audit(by="job", host="api.example").top[0].job
        assert "A retry storm at https://api" in read(harness.ledger, f"/jobs/{member}")


def test_a_loop_over_urls_with_a_timestamp_leads_to_its_jobs(tmp_path):
    line = (
        '{{"time": "2025-01-01T00:{0:02}:00Z", "url": "/poll?_=17000000{0:02}", "status": 500}}\n'
    )
    (tmp_path / "a.log").write_text("".join(map(line.format, range(12))))
    web_stores.import_log(tmp_path / "a.log", tmp_path / "l.db")
    with Ledger(tmp_path / "l.db") as ledger:
        app = dashboard(ledger)
        (link,) = (link for link in links(fetch(app, "/loops?day=last").text) if "poll" in link)
        assert "12 in all" in fetch(app, link[1:]).text


@pytest.mark.parametrize(
    ("query", "status"),
    [
        ("since=soon", 400),
        ("since=1h&until=2h", 400),
        ("since=0001-01-01", 400),
        ("until=9999-12-31T23:59:59", 400),
        ("since=1970-01-01&until=4000-01-01", 200),
        ("since=all", 200),
        ("day=last", 200),
        ("host=%00%ff'&kind=%00", 200),
    ],
)
def test_any_range_is_shown_or_refused_with_navigation(query, status):
    with Ledger(":memory:") as ledger:
        for path in ("/", "/hosts", "/kinds", "/loops", "/urls"):
            reply = fetch(dashboard(ledger), f"{path}?{query}")
            assert (reply.status_code, "./jobs" in links(reply.text)) == (status, True), path
