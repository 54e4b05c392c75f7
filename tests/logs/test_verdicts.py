"""Loop, storm or set aside: each case is a client whose behaviour is known."""

from itertools import accumulate
from random import Random

import pytest
from logs_samples import analysis, every, sent

from retryledger.projections.loops.summary import headline, incidents

BROWSER = {"agent": "Mozilla/5.0 (X11; Linux x86_64) Firefox/133.0", "client": "192.0.2.1"}
PROGRAM = {"agent": "python-requests/2.32", "client": "192.0.2.1"}
CHAT = "https://api.example/v1/chat/completions"
HOUR = 3600


def gaps(*waits, start=0):
    return list(accumulate(waits, initial=start))


def at(url, times, status=500, **fields):
    return sent(times, status, url=url, job=url, **fields)


def each(count, rows_of):
    return [row for number in range(count) for row in rows_of(number)]


PERSON = gaps(40, 21, 2, 7, 190, 12, 5, 6, 2, 25)


@pytest.mark.parametrize(
    ("rows", "rhythm"),
    [
        pytest.param(sent(every(30, 12), **BROWSER), "every 30 s", id="a page's timer"),
        pytest.param(sent(gaps(*[1, 2, 4, 45] * 4), **BROWSER), "bursts of 4", id="equal bursts"),
        pytest.param(sent(gaps(*[0.01, 0.09, 0.02] * 20), **BROWSER), "", id="too fast by hand"),
        pytest.param(sent(every(60, 30) + every(60, 30, 25)), "", id="two timers"),
        pytest.param(sent(PERSON, work="task-1"), "a median", id="one task id"),
        pytest.param(sent(gaps(1, 2, 4, 8, *[16] * 40)), "every 16 s", id="a ceiling, no cap"),
        pytest.param(
            each(12, lambda n: at(f"/feed?_={1700000000 + n}", [5 * n], method="GET")),
            "every 5 s",
            id="a cache buster",
        ),
    ],
)
def test_a_machine_that_repeats_one_piece_of_work_is_a_loop(rows, rhythm):
    found = analysis(rows)
    (loop,) = found.loops
    assert (loop.submissions, found.storms, found.set_aside) == (len(rows), (), ())
    assert rhythm in loop.rhythm


@pytest.mark.parametrize(
    ("code", "rows"),
    [
        ("backed_off", sent(gaps(1, 2, 4, 8, 16, 32, 64, 128))),
        ("backed_off", sent(gaps(20, 45, 31, 140, 290, 700, 1400, 2500), work="jid")),
        ("waited_as_told", sent(every(30, 12), 429, retry_after=30.0)),
        ("waited_as_told", each(9, lambda n: sent([n], 429, work=f"call:{n}", wait=40.0))),
        ("no_rhythm", sent(PERSON, **BROWSER)),
        ("no_rhythm", sent(gaps(8, 5, 4, 4, 6, 3028, 4, 152), **BROWSER)),
        (
            "missing_asset",
            at("/", every(5, 12), 200, method="GET", **BROWSER)
            + at("/favicon.ico", every(5, 12), 404, method="GET", **BROWSER),
        ),
        ("different_work", each(30, lambda n: sent([n], work=f"task-{n}"))),
        ("different_work", each(30, lambda n: sent([n], payload=f"body-{n}"))),
        ("unknown_work", sent(every(5, 30), 200)),
        ("unknown_work", at(CHAT, every(0.3, 50), 401)),
        ("unknown_work", at(CHAT, every(5, 9), 200) + at(CHAT, every(5, 9, 45))),
        ("unknown_work", at("ImportLikes", every(1, 14), kind="delayed_job", method=None)),
        ("unknown_work", at(CHAT, gaps(*([0.001] * 5 + [5]) * 4), 429)),
        ("missing_asset", at("/a.jpg", gaps(*[0.4, 20, 0.4, 75] * 9), 404, method="GET")),
        ("no_clock", [row._replace(at=0) for row in sent(every(1, 9), source="a.log")]),
    ],
)
def test_what_is_not_a_loop_is_set_aside_with_the_reason(code, rows):
    found = analysis(rows)
    assert (found.loops, found.storms, found.what_if.jobs) == ((), (), 0)
    assert [entry.code for entry in found.set_aside] == [code]


def test_failures_that_arrive_by_chance_are_seldom_taken_for_a_timer():
    random = Random(1)

    def client(number):
        times = gaps(*(random.expovariate(1 / 120) for _ in range(40)))
        return sent(times, agent="Mozilla/5.0", client=f"c{number}")

    found = analysis(each(100, client))
    assert len(found.loops) <= 2
    assert len(found.loops) + len(found.set_aside) == 100


def test_a_scheduled_job_that_sends_new_payloads_is_not_a_loop():
    assert analysis(each(40, lambda n: sent([n * 60], 200, work="j", payload=f"{n}"))).loops == ()


def test_a_loop_is_its_own_stretch_and_ends_with_its_recovery():
    before, after = sent([-HOUR, -60], 200), sent(every(HOUR, 5, HOUR), 200)
    rows = sent(every(5, 10)) + sent([50], 200)
    found = analysis(before + rows + after)
    (case,) = found.cases
    assert case.rows["at"].to_list() == [row.at for row in rows]
    assert (case.loop.submissions, case.loop.failures, case.loop.ending) == (11, 10, "recovered")
    assert (case.loop.last - case.loop.first).total_seconds() == 50
    assert found.what_if.observed == 11


def test_a_run_that_stopped_by_itself_is_not_said_to_have_no_cap():
    (loop,) = analysis(sent(every(5, 26)) + at("/later", [HOUR], 200)).loops
    assert (loop.ending, [found.pattern for found in loop.findings]) == ("stopped", ["no_backoff"])


def test_a_preflight_that_succeeds_does_not_end_the_run_of_its_post():
    rows = sent(every(5, 10), 204, method="OPTIONS") + sent(every(5, 10, 0.1))
    assert [loop.failures for loop in analysis(rows).loops] == [10]


def test_calls_that_each_use_up_their_retries_in_turn_get_no_what_if():
    found = analysis(each(4, lambda n: at(CHAT, gaps(0.5, 1, start=9 * n), work=f"call:{n}")))
    (loop,) = found.loops
    assert (loop.pattern, loop.suspected, loop.simulated) == ("nested_retries", True, None)
    assert (found.what_if.jobs, found.what_if.left_out) == (0, 12)


def retried(number, tries=5, **fields):
    return at(f"https://api.example/orders/{number}", every(1, tries, number), **PROGRAM | fields)


def test_many_jobs_that_are_retried_at_once_are_a_storm():
    found = analysis(each(40, retried))
    (storm,) = found.storms
    assert (storm.host, storm.jobs, storm.submissions) == ("api.example", 40, 200)
    assert (storm.amplification, found.loops) == (5, ())
    assert headline(found, 250) == "1 retry storm made 200 of 250 submissions"


@pytest.mark.parametrize(
    "rows",
    [
        pytest.param(each(40, lambda n: retried(n, tries=1)), id="an outage with no retries"),
        pytest.param(each(40, lambda n: retried(n * HOUR)), id="at different times"),
        pytest.param(each(40, lambda n: retried(n, status=404)), id="a scanner"),
        pytest.param(each(40, lambda n: retried(n, retry_after=1.0)), id="waiting as told"),
        pytest.param(
            each(12, retried) + each(99, lambda n: retried(n / 7 + 0.01, 1, status=200)),
            id="a small part of the traffic",
        ),
        pytest.param(
            each(20, lambda n: at(f"/s/{n}", every(9, 5), 200, method="GET", **PROGRAM))
            + each(20, lambda n: at(f"/s/{n}", every(9, 5, 45), method="GET", **PROGRAM)),
            id="pollers that keep their pace",
        ),
    ],
)
def test_failures_that_do_not_multiply_the_load_are_no_storm(rows):
    assert analysis(rows).storms == ()


def test_near_identical_loops_are_told_once_with_who_did_it():
    rows = each(3, lambda n: at(f"/orders/{n}", every(60, 30 - n), **PROGRAM))
    rows += at("/login", every(5, 9), 401, cause="Token expired", **BROWSER)
    orders, login = incidents(analysis(rows))
    assert (orders.name, orders.submissions) == ("/orders/0 and 2 like it", 87)
    assert orders.who == "192.0.2.1, user agent python-requests/2.32"
    assert orders.when.startswith("2025-03-14 13:00:07 to 13:29:07 UTC (29 min)")
    assert "max_attempts" in orders.change
    assert (login.label, "Token expired" in login.what) == ("Loop 4", True)
