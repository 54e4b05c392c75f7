"""Other people's logs, which are not ours to ship. Skipped where they are absent."""

import csv

import pytest
from logs_samples import ROOT

from retryledger.services.log_replay import replay

LOGS = ROOT.parent / "shared" / "logs"
pytestmark = pytest.mark.skipif(not LOGS.is_dir(), reason="the real logs are not here")


@pytest.mark.parametrize(
    ("name", "submissions", "busiest", "loops"),
    [
        ("celery-httpx-429.log", 19, 15, [("embeddings", 9)]),
        ("httpx-polling.log", 2410, 602, []),
        ("traefik.json.log", 109, 99, [("ping", 99)]),
        ("nginx-combined.log", 441, 60, []),
        ("apache-combined.log", 10_000, 807, []),
    ],
)
def test_a_real_log_gets_the_right_counts_and_verdict(name, submissions, busiest, loops):
    found = replay(LOGS / name)
    assert (found.submissions, found.top[0].submissions) == (submissions, busiest)
    assert found.unreadable == 0
    assert [
        (loop.url.rpartition("/")[2], loop.consecutive_failures) for loop in found.loops
    ] == loops
    broken_clock = name == "apache-combined.log"
    assert ["equals the month" in warning for warning in found.warnings] == [True] * broken_clock


def test_client_retries_inside_task_retries_are_told_apart():
    (loop,) = replay(LOGS / "celery-httpx-429.log").loops
    assert [found.pattern for found in loop.findings] == ["nested_retries", "ignored_rate_limit"]
    assert "3 bursts of 3" in loop.findings[0].evidence


def answers():
    table = LOGS / "small" / "answers.tsv"
    rows = csv.DictReader(table.read_text().splitlines(), delimiter="\t") if table.exists() else ()
    return [pytest.param(row, id=row["file"]) for row in rows]


@pytest.mark.parametrize("answer", answers())
def test_a_small_log_that_shows_one_fault_gets_the_right_answer(answer):
    found = replay(LOGS / "small" / answer["file"])
    counts = (found.submissions, found.failures, len(found.loops), len(found.storms))
    for name, count in zip(("submissions", "failures", "loops", "storms"), counts, strict=True):
        least, _, most = answer[name].partition("-")
        assert int(least) <= count <= int(most or least), name
    assert answer["never"] not in [each.pattern for loop in found.loops for each in loop.findings]
