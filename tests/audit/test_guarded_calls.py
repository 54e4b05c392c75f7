"""What a guard lets through and stops shows wherever submissions do, and takes little room."""

import sqlite3
from contextlib import closing
from datetime import timedelta

from guard_loops import Clock, mocked, settings, until_held
from prometheus_client import CollectorRegistry
from web_client import read

from retryledger import Ledger
from retryledger.metrics import collector

GOOD, BAD = "https://api.example/good", "https://down.example/bad"


def metric(ledger, name, **labels):
    registry = CollectorRegistry()
    registry.register(collector(ledger))
    return registry.get_sample_value(f"retryledger_{name}", labels)


def size_of(path):
    with closing(sqlite3.connect(path)) as db:
        [(pages,)], [(size,)] = db.execute("PRAGMA page_count"), db.execute("PRAGMA page_size")
    return pages * size


def test_healthy_calls_are_submissions_and_held_ones_are_counted_apart(shared_db):
    with Ledger(shared_db, config=settings(), clock=(clock := Clock())) as ledger:
        client, _ = mocked(ledger, lambda request: 503 if request.url == BAD else 200)
        until_held(lambda: client.post(BAD), clock)
        for url in [GOOD] * 5 + [BAD] * 3:
            client.post(url)
        found = ledger.audit(by="host")
        assert (found.submissions, found.imported, found.refused) == (13, 0, 3)
        assert {g.host: g.refused for g in found.top} == {"api.example": 0, "down.example": 3}

        refusals = {"kind": "guard", "reason": "backoff", "mode": "enforce"}
        assert metric(ledger, "refusals_total", **refusals) == 3
        assert metric(ledger, "submissions_total", kind="guard", outcome="ok") == 5
        assert "5 submissions" in ledger.history(GOOD).explanation
        assert "imported" not in read(ledger, "/jobs", q="good")
        assert ledger.verify() == {}


def test_a_healthy_call_costs_at_most_60_bytes_and_totals_stay_exact(tmp_path):
    shapes = ["/users/{}", "/search?q={}", "/people/name-{}x"]
    with Ledger(tmp_path / "ledger.db", clock=(clock := Clock())) as ledger:
        client, _ = mocked(ledger, 200)
        empty = size_of(tmp_path / "ledger.db")
        for number in range(3000):
            word = "".join("ghijklmnop"[int(digit)] for digit in str(number))
            shape = shapes[number // 1000]
            client.get("https://api.example" + shape.format(number if number < 1000 else word))
            clock.wait(0.01)
            if number % 50 == 49:  # the counts of half a second, at 100 calls a second
                ledger.audit(top=0)
        found = ledger.audit(top=100)
        assert found.submissions == sum(group.submissions for group in found.top) == 3000
        assert {group.url for group in found.top[:3]} == {
            f"https://api.example/{rest}" for rest in ("users/{id}", "search?*", "*")
        }
    assert size_of(tmp_path / "ledger.db") - empty <= 60 * 3000


def test_a_url_that_repeats_or_fails_keeps_its_own_count(tmp_path):
    with Ledger(tmp_path / "ledger.db") as ledger:
        client, _ = mocked(ledger, lambda request: 403 if "77" in request.url.path else 200)
        for number in [*range(100), *[500] * 200]:
            client.get(f"https://api.example/users/{number}")
        assert ledger.audit(url="https://api.example/users/77").submissions == 1
        assert ledger.audit(url="https://api.example/users/500").submissions >= 190


def test_a_purge_by_age_leaves_no_url_behind(shared_db, tmp_path):
    clock = Clock()
    clock.now -= timedelta(days=3)
    with Ledger(shared_db, clock=clock) as ledger:
        client, _ = mocked(ledger, lambda request: 500 if "7" in str(request.url) else 200)
        for number in range(30):
            client.get(f"https://api.example/users?email=person{number}@example.com")
    with Ledger(shared_db) as ledger:
        ledger.purge(older_than="1d")
        ledger.export(tmp_path / "export.jsonl")
        assert ledger.audit().submissions == 30
    assert "person" not in (tmp_path / "export.jsonl").read_text()


def test_loops_of_successes_and_of_changing_requests_are_named(quick_cli):
    cli = quick_cli
    with Ledger(cli.db, config=settings(), clock=(clock := Clock())) as ledger:
        client, _ = mocked(ledger, lambda request: 400 if request.url == BAD else 200)
        for url, differs in ((GOOD, False), ("https://api.example/chat", True), (BAD, True)):
            for number in range(200):
                client.post(url, json=number * differs)
                clock.wait(0.3)
    report = cli("audit", "--loops").stdout.partition("loop")[2]
    assert [word in report for word in (GOOD, BAD, "count_successes", "test_guarded_calls.py")] == [
        True
    ] * 4
    found = cli.json("audit", "--loops")
    assert sorted(each["url"] for each in found["loops"]) == [GOOD, BAD]
