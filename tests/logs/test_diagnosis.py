from datetime import UTC, datetime
from itertools import accumulate

import pytest
from logs_samples import AT, analysis, every, sent

from retryledger.domain.policy import Policy
from retryledger.domain.time import to_micros


def patterns(rows):
    (loop,) = analysis(rows).loops
    return {finding.pattern: finding for finding in loop.findings}


def gaps(*waits):
    return list(accumulate(waits, initial=0))


@pytest.mark.parametrize(
    ("pattern", "rows", "evidence"),
    [
        ("no_cap", sent(every(60, 100)), "100 failures (500)"),
        ("no_cap", sent(gaps(*[1, 1, 30] * 20)), "61 failures"),
        ("no_backoff", sent(every(60, 10)), "1 min at first, 1 min later"),
        ("nested_retries", sent(gaps(1, 2, 30, 1, 2, 60, 1, 2)), "3 bursts of 3"),
        ("nested_retries", sent(gaps(*[0.5, 20] * 6, 0.5)), "7 bursts of 2"),
        ("ignored_rate_limit", sent(every(0.5, 9), 429), "8 of 8"),
        ("ignored_rate_limit", sent(gaps(*[0, 0, 0, 0, 0, 1] * 9), 429), "45 of 54"),
        ("no_backoff", sent(every(5, 9), 429), "does not show whether a Retry-After asked"),
        ("ignored_rate_limit", sent(every(90, 9), 503, retry_after=300.0), "asked for 5 min"),
        ("overlapping_sends", sent(every(60, 9), duration=150.0), "8 requests"),
        ("resubmission_after_success", sent(every(60, 30), 200, payload="p"), "30 successful POST"),
    ],
)
def test_a_pattern_is_named_with_its_evidence_and_a_real_setting(pattern, rows, evidence):
    finding = patterns(rows)[pattern]
    assert evidence in finding.evidence
    assert finding.setting in Policy.model_fields


@pytest.mark.parametrize(
    ("pattern", "rows"),
    [
        pytest.param("no_cap", sent(gaps(1, 2, 30, 1, 2, 60, 1, 2)), id="two capped layers"),
        pytest.param("no_cap", sent(every(60, 30), 200, payload="p"), id="no failures"),
        pytest.param("no_backoff", sent(gaps(1, 2, 4, 8, *[16] * 99)), id="doubling to a ceiling"),
        pytest.param("nested_retries", sent(every(60, 30)), id="a steady beat"),
        pytest.param("nested_retries", sent(gaps(*[0, 1] * 20)), id="a clock in whole seconds"),
        pytest.param("ignored_rate_limit", sent(every(2, 9), 429), id="may be as told"),
        pytest.param("ignored_rate_limit", sent(every(1, 9), 503), id="no limit was set"),
        pytest.param("overlapping_sends", sent(every(60, 9), duration=59.0), id="back to back"),
        pytest.param("overlapping_sends", sent([0] * 9, duration=0.1), id="within one second"),
        pytest.param("resubmission_after_success", sent(every(60, 30)), id="no successes"),
    ],
)
def test_a_pattern_is_not_named_without_its_signs(pattern, rows):
    found = patterns(rows)
    assert found
    assert pattern not in found


def test_a_long_poll_that_backs_off_to_a_ceiling_and_stays_there_is_a_loop():
    polls = [10] * 20
    times = gaps(*polls, 1, 1.5, 2.3, 3.4, 5, 7.6, 11, 17, 26, *[30] * 200)
    found = patterns(sent(times[:20], 200) + sent(times[20:], 409))
    assert "210 failures (409)" in found["no_cap"].evidence


def test_evidence_points_at_the_lines_that_show_it():
    limited = sent(every(5, 8), 429, retry_after=60.0)
    rows = [row._replace(source="a.log", line=10 + n) for n, row in enumerate(limited)]
    finding = patterns(rows)["ignored_rate_limit"]
    assert (finding.source, finding.lines) == ("a.log", tuple(range(11, 18)))


def clock_warnings(times):
    seconds = [(to_micros(datetime(2025, 5, *time, tzinfo=UTC)) - AT) / 1e6 for time in times]
    return analysis(sent(seconds, 200, method="GET", source="a.log")).warnings


@pytest.mark.parametrize(
    ("times", "words"),
    [
        ([(1, n % 24, 5, n) for n in range(60)], "equals the month"),
        ([(1, n % 24, 17, n) for n in range(60)], "never changes"),
        ([(1, 9, 30, 0)] * 20, "same time"),
        ([(1, h % 12 + 1, m, 0) for h in range(9, 15) for m in range(20)], "AM or PM"),
    ],
)
def test_a_broken_clock_gets_a_warning(times, words):
    (warning,) = clock_warnings(times)
    assert warning.startswith("a.log: ")
    assert words in warning


@pytest.mark.parametrize(
    "times",
    [
        pytest.param([(1, hour, 5, hour % 2) for hour in range(24)], id="hourly at five past"),
        pytest.param([(1, 9, 5, second) for second in range(60)], id="one busy minute"),
        pytest.param([(day, h, day, 0) for day in (1, 2) for h in range(1, 13)], id="mornings"),
    ],
)
def test_a_sound_clock_gets_none(times):
    assert clock_warnings(times) == ()
