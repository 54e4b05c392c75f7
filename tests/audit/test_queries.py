"""The audit's answers, against a plain count of the same submissions."""

import json
import random
from collections import defaultdict
from datetime import UTC, date, datetime, timedelta
from itertools import combinations

import pytest
import web_stores
from hypothesis import given
from hypothesis import strategies as st

from retryledger import Config, InvalidInput, Ledger
from retryledger.adapters.store.queries import scopes
from retryledger.domain.limits import Rate
from retryledger.domain.time import to_micros
from retryledger.projections.audit.questions import GROUPINGS
from retryledger.services.auditing.auditor import over_quota
from retryledger.testing import Harness

START = datetime(2030, 1, 1, tzinfo=UTC)
HOUR, DAY = timedelta(hours=1), timedelta(days=1)
A, B, SITE = "https://a.example/x", "https://b.example:8443/y", "https://site.example/page"
FIELDS = [name for name in GROUPINGS if name != "prefix"]
TO_AN_ENDPOINT = {"endpoint": "https://api.example/optimize?u={url}"}


def logged(tmp_path, db, lines):
    log = tmp_path / "a.log"
    log.write_text("".join(json.dumps(line, default=datetime.isoformat) + "\n" for line in lines))
    web_stores.import_log(log, db)


@pytest.fixture
def mixed(shared_db, tmp_path):
    """Two days of imported traffic, and live jobs with tags and an endpoint."""
    pick = random.Random(1)
    lines = [
        {
            "time": START - 2 * DAY + number * HOUR / 4,
            "url": pick.choice([A, B, "/bare", f"{A}/{number % 7}"]),
            "status": pick.choice([200, 200, 404, 503]),
            "client": pick.choice(["10.0.0.1", "10.0.0.2", None]),
            "method": pick.choice(["POST", "GET"]),
            "remote_user": pick.choice(["ann", "bo", None]),
        }
        for number in range(190)
    ]
    logged(tmp_path, shared_db, lines)
    config = Config(kinds={"optimize": TO_AN_ENDPOINT})
    with Harness([500, 200], config=config, db=shared_db) as harness:
        harness.ledger.enqueue(A, tag="customer-7")
        harness.ledger.enqueue(B)
        harness.ledger.enqueue(SITE, kind="optimize", tag="customer-8")
        harness.run("1h")
        yield harness.ledger


def rows_of(ledger):
    for row in ledger.submissions().iter_rows(named=True):
        at = row["at"]
        hour = at.replace(minute=0, second=0, microsecond=0)
        group = row["status"] and f"{row['status'] // 100}xx"
        yield row | {"job": row["job_id"], "day": at.date(), "hour": hour, "status_class": group}


def counted(rows, by):
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[name] for name in by)].append(row)
    return {
        key: (len(of), sum(r["failed"] for r in of), 1 - len({r["url"] for r in of}) / len(of))
        for key, of in groups.items()
    }


def audited(found, by):
    return {
        tuple(getattr(g, name) for name in by): (
            *(g.submissions, g.failures),
            pytest.approx(g.repeat_share),
        )
        for g in found.top
    }


def test_any_mix_of_groups_equals_a_plain_count(mixed):
    rows = list(rows_of(mixed))
    assert len(rows) == 190 + sum(job.submissions for job in mixed.jobs())
    assert {row["user"] for row in rows} == {"ann", "bo", None}
    for by in [*combinations(FIELDS, 1), *combinations(FIELDS, 2), FIELDS]:
        found = mixed.audit(by=by, top=1000)
        assert audited(found, by) == counted(rows, by), by
        assert (found.submissions, found.groups) == (len(rows), len(found.top))
        sizes = [group.submissions for group in found.top]
        assert sizes == sorted(sizes, reverse=True)
        assert mixed.audit(by=by, top=2).top == found.top[:2]


def test_each_filter_narrows_and_they_combine(mixed, monkeypatch):
    monkeypatch.setattr(scopes, "FEW", 100)  # so that both ways to read a period run
    rows, job = list(rows_of(mixed)), mixed.job(B).id
    for filters, keep in [
        ({"url": "HTTPS://A.example:443/x#part"}, lambda r: r["url"] == A),
        ({"url": job}, lambda r: r["job"] == job),
        ({"host": "B.example"}, lambda r: r["url"] == B),
        ({"host": "b.example:8443"}, lambda r: r["url"] == B),
        ({"host": "https://a.example/any"}, lambda r: r["host"] == "a.example"),
        ({"host": "a.example:443"}, lambda r: r["host"] == "a.example"),
        ({"kind": "optimize"}, lambda r: r["url"] == SITE),
        ({"tag": "customer-7"}, lambda r: r["url"] == A and not r["imported"]),
        (
            {"client": "10.0.0.1", "status": 503},
            lambda r: (r["client"], r["status"]) == ("10.0.0.1", 503),
        ),
        (
            {"outcome": "ok", "since": START - HOUR * 5},
            lambda r: r["outcome"] == "ok" and r["at"] >= START - HOUR * 5,
        ),
        ({"until": START}, lambda r: r["imported"]),
        ({"url": [B, "/bare"]}, lambda r: r["url"] in (B, "/bare")),
        ({"url": [job[:8], "/bare"]}, lambda r: r["job"] == job or r["url"] == "/bare"),
        ({"host": ["b.example", "site.example"]}, lambda r: r["url"] in (B, SITE)),
        ({"status": ["5XX", 404]}, lambda r: r["status"] != 200),
        ({"method": "post", "user": "bo"}, lambda r: (r["method"], r["user"]) == ("POST", "bo")),
        ({"route": "/x/{id}"}, lambda r: r["url"].startswith(f"{A}/")),
        ({"route": [f"{A}/99?page=2", "/bare"]}, lambda r: r["url"] not in (A, B, SITE)),
        ({"status": "404, 5xx", "method": "get,post"}, lambda r: r["status"] != 200),
        ({"prefix": "/x/*"}, lambda r: r["url"].startswith(f"{A}/")),
        ({"prefix": "/x"}, lambda r: r["url"].startswith(A)),
        ({"prefix": ["a.example/x/", "/ba"]}, lambda r: r["url"] not in (A, B, SITE)),
        *(
            ({"prefix": text}, lambda r: r["url"] == B)
            for text in ("B.example/y", "b.example", "y")
        ),
        *(
            ({"route": text}, lambda r: r["url"].startswith(f"{A}/"))
            for text in ("/x/:id", "x/{orderId}", "a.example/x/<int:id>", f"{A}/*")
        ),
        ({"prefix": "HTTPS://b.example:8443"}, lambda r: r["url"] == B),
    ]:
        wanted = counted(filter(keep, rows), ["url"])
        assert wanted, filters
        assert audited(mixed.audit(top=99, **filters), ["url"]) == wanted, filters
        assert mixed.submissions(**filters).height == sum(n for n, *_ in wanted.values())
    for nothing in (
        *({"host": "example"}, {"host": "b.example:1"}, {"client": "' OR 1=1 --"}, {"tag": []}),
        *({"prefix": text} for text in ("/%", "/_", "/X", "/a.example", "http://a.example/")),
    ):
        assert (mixed.audit(**nothing).submissions, mixed.audit(**nothing).top) == (0, ())


def test_a_host_that_finds_nothing_in_a_log_of_paths_says_why(mixed):
    for filters in ({"host": "ours.example"}, {"prefix": "https://ours.example/bare"}):
        assert "only paths, and no host" in mixed.audit(**filters).notes[0]
    assert mixed.audit(prefix="/elsewhere").notes == mixed.audit(host="a.example").notes == ()


def test_a_url_keeps_the_submissions_of_a_job_that_has_moved_on(harness):
    h = harness()
    for url, key in ((A, "moves"), (B, "moves"), (A, "stays")):
        h.ledger.enqueue(url, key=key, trigger="explicit")
        h.run()
    assert [h.ledger.audit(url=url).submissions for url in (A, B)] == [2, 1]


def test_the_endpoint_of_a_kind_can_be_seen_beside_the_jobs_own_host(mixed):
    (site,) = mixed.audit(by="host", kind="optimize").top
    assert (site.host, site.endpoint) == ("site.example", "api.example")
    assert mixed.audit(by="endpoint", kind="optimize").top[0].endpoint == "api.example"
    assert mixed.audit(by="host", host="api.example").top == (site,)


@given(st.lists(st.integers(0, 60), max_size=30), st.integers(1, 6), st.integers(1, 20))
def test_a_quota_is_broken_exactly_when_some_window_holds_too_many(times, most, window):
    peak = max((sum(t <= u < t + window for u in times) for t in times), default=0)
    found = over_quota([("u", t * 10**6) for t in times], Rate(most, window))
    assert [over.peak for over in found] == [peak] * (peak > most)
    if found:
        over = [t for t in times if sum(t - window < u <= t for u in times) > most]
        assert [to_micros(found[0].first), to_micros(found[0].last)] == [
            10**6 * end(over) for end in (min, max)
        ]


def test_a_quota_rolls_over_midnight_and_an_hourly_job_just_keeps_it(shared_db, tmp_path):
    burst = [{"time": START + (n - 13) * HOUR / 2, "url": A, "status": 500} for n in range(26)]
    hourly = [{"time": START + n * HOUR, "url": B, "status": 200} for n in range(60)]
    logged(tmp_path, shared_db, burst + hourly)
    with Ledger(shared_db) as ledger:
        assert [g.submissions for g in ledger.audit(by="day", url=A).top] == [13, 13]
        (over,) = ledger.audit(quota="24/24h").over_quota
        assert (over.url, over.peak, over.first) == (A, 26, START + 5.5 * HOUR)
        assert ledger.audit(quota="24/day", host="b.example").over_quota == ()
        assert ledger.audit().over_quota is None


def test_a_comparison_splits_each_group_and_gives_rates(shared_db, tmp_path):
    looping = [{"time": START - n * HOUR / 10, "url": A, "status": 500} for n in range(1, 21)]
    fixed = [{"time": START + n * HOUR, "url": url, "status": 200} for n, url in ((0, A), (4, B))]
    logged(tmp_path, shared_db, looping + fixed)
    with Ledger(shared_db) as ledger:
        found = ledger.audit(compare=START)
    assert [(g.url, g.before, g.after) for g in found.top] == [(A, 20, 1), (B, 0, 1)]
    sides = [
        (s.submissions, s.failures, s.repeat_share, s.per_hour) for s in (found.before, found.after)
    ]
    assert sides == [(20, 20, 0.95, 10), (2, 0, 0, 0.5)]


def test_silence_after_a_fix_counts_up_to_now_in_a_live_ledger():
    with Harness([500]) as harness:
        harness.ledger.enqueue(A)
        harness.run("10h")
        after = harness.ledger.audit(compare=START + timedelta(seconds=1)).after
    assert (after.submissions, after.per_hour) == (2, pytest.approx(0.2, rel=0.01))


def test_purged_days_stay_in_the_totals_and_say_what_they_cannot_answer(mixed):
    questions = [
        {"by": "url"},
        {"by": "route,prefix", "prefix": ["/x", "/x/"]},
        {"by": "day,host,kind,outcome,tag"},
        {"by": "day", "host": "a.example", "since": START - DAY, "until": START + DAY},
        {"by": "url", "compare": START - DAY},
    ]

    def answers():
        return [
            (
                a.submissions,
                a.urls,
                a.notes,
                [(g.submissions, g.failures, g.urls, g.before) for g in a.top],
            )
            for a in (mixed.audit(**question) for question in questions)
        ]

    before, total = answers(), mixed.audit().submissions
    mixed.purge(older_than="1h")
    live = mixed.submissions().height
    assert live == total - 190
    assert answers() == before
    assert mixed.audit().purged == 190

    by_hour = mixed.audit(by="hour")
    assert (by_hour.submissions, sum(g.submissions for g in by_hour.top)) == (total, live)
    assert by_hour.notes == (
        "A purge left only counts by UTC day of 190 submissions from 2029-12-30 to 2029-12-31, "
        "which have no hour, so they are in the totals but in no group.",
    )
    assert "no client, so they are left out" in mixed.audit(client="10.0.0.1").notes[0]
    assert "the quota check does not cover them" in mixed.audit(quota="24/24h").notes[0]
    assert "neither as before nor as after" in mixed.audit(compare=START - HOUR).notes[0]
    part = mixed.audit(since=START - DAY - HOUR, by="day")
    assert "only part of such a day, so 96 submissions" in part.notes[0]
    assert min(g.day for g in part.top) == date(2029, 12, 31)
    assert mixed.audit(since=START, by="hour", quota="24/24h").notes == ()


@pytest.mark.parametrize(
    ("question", "cause"),
    [
        ({"by": "host,shop"}, "cannot group by 'shop'"),
        ({"by": "prefix"}, "give each prefix"),
        ({"timezone": "Paris"}, "no time zone is called"),
        ({"status": "5x"}, "not an HTTP status"),
        ({"by": []}, "cannot group by"),
        ({"quota": "24"}, "not a quota"),
        ({"quota": "24/24"}, "not a quota"),
        ({"quota": "24/0h"}, "not a quota"),
        ({"host": " "}, "cannot be empty"),
        ({"outcome": "sad"}, "no outcome is called"),
        ({"status": 10**30}, "not an HTTP status"),
        ({"since": "24h"}, "not a time"),
        ({"compare": START.replace(tzinfo=None)}, "no zone"),
        ({"since": START, "compare": START - DAY}, "must lie between"),
    ],
)
def test_a_bad_question_is_refused_with_the_cause(question, cause):
    with Ledger(":memory:") as ledger, pytest.raises(InvalidInput, match=cause):
        ledger.audit(**question)


def test_an_empty_ledger_answers_every_question(db):
    with Ledger(db) as ledger:
        found = ledger.audit(by=GROUPINGS, prefix=A, quota="1/1h", compare=START)
        assert (found.submissions, found.top, found.over_quota) == (0, (), ())
        assert (found.after.submissions, found.after.per_hour) == (0, None)
        assert ledger.submissions().shape == (0, 29)
