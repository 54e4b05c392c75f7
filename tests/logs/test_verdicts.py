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
        pytest.param(sent(gaps(*[0.04, 0.3, 0.1] * 7), **BROWSER), "", id="a short, tight one"),
        pytest.param(at("/cam.jpg", every(2, 20), method="GET", **BROWSER), "", id="an image"),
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
        ("unknown_work", at(CHAT, every(1.5, 60), 401)),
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


def test_an_outage_of_a_busy_server_makes_hardly_any_loops():
    def client(number):
        times = sorted(by_chance(60, 3600, number))
        return at(f"/page/{number}", times[:40], 200, method="GET") + at(
            f"/page/{number}", times[40:], 503, method="GET"
        )

    assert len(analysis(each(100, client)).loops) <= 2


def test_a_probe_whose_first_gaps_grow_is_still_on_its_schedule():
    rows = at("/health", gaps(1, 2, 5, 11, *[30] * 99), 502, method="GET")
    assert [loop.pattern for loop in analysis(rows).loops] == ["failing_schedule"]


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


def by_chance(count, seconds, seed=1):
    random = Random(seed)
    return [random.uniform(0, seconds) for _ in range(count)]


def in_turn(statuses, gap, **fields):
    return [sent([n * gap], status, **fields)[0] for n, status in enumerate(statuses)]


@pytest.mark.parametrize(
    ("rows", "failures"),
    [
        pytest.param(sent(every(2, 300)) + sent(by_chance(300, 600), 200), 300, id="healthy calls"),
        pytest.param(sent(every(5, 60)) + sent(by_chance(900, 300), 200), 60, id="many of them"),
        pytest.param(
            sent(map(int, every(1.5, 200))) + sent(map(int, by_chance(400, 300)), 200),
            200,
            id="in whole seconds",
        ),
        pytest.param(sent(every(2, 40)) + sent(every(2, 40, 1), 200), 40, id="every other call"),
        pytest.param(in_turn(([503] * 5 + [200]) * 8, 2), 40, id="between successes"),
        pytest.param(
            sent(gaps(700, 90, 2000, 800, *[2] * 11, 900, 150, 3000, 410), **BROWSER),
            12,
            id="between pauses",
        ),
        pytest.param(sent(gaps(*[1, 2, 4, 9, 15, 30] * 5)), 31, id="a backoff that restarts"),
        pytest.param(sent(every(5, 12), 307) + sent(every(5, 12, 0.1)), 12, id="after a redirect"),
        pytest.param(
            sent(gaps(*[9, 447, 270, 83] * 2, *[60] * 9, 596, 4, 173, 7, 411), **BROWSER),
            18,
            id="even for a while, among others at odd times",
        ),
        pytest.param(
            sent(gaps(30, 30, 90, 30, 30, 30, 60, 30, 30, 120, 30, 30), **BROWSER),
            13,
            id="a timer that skips some turns",
        ),
        pytest.param(sent(gaps(*[1, 2, 4, 8] * 2, 17, 33, *[1, 2, 4, 8] * 2)), 19, id="restarts"),
        pytest.param(sent(by_chance(300, 24 * HOUR), **BROWSER), 300, id="day and night"),
        pytest.param(
            sent(gaps(*(2 ** (n % 7) * jitter for n, jitter in enumerate(by_chance(63, 1))))),
            64,
            id="a backoff with full jitter that restarts",
        ),
        pytest.param(each(60, lambda n: at(f"/orders/{n}/pay", [2 * n])), 60, id="a new id"),
        pytest.param(each(60, lambda n: sent([2 * n], 400, payload=f"{n}")), 60, id="a new nonce"),
    ],
)
def test_a_loop_need_not_be_one_clean_run(rows, failures):
    (loop,) = analysis(rows).loops
    assert loop.failures == failures


@pytest.mark.parametrize(
    "rows",
    [
        pytest.param(
            sent(by_chance(99, 600, 2)) + sent(by_chance(900, 600), 200), id="a flaky API"
        ),
        pytest.param(in_turn(([200] * 9 + [500]) * 30, 1), id="every tenth call"),
        pytest.param(
            [
                sent([at], 200 if n % 15 else 502)[0]
                for n, at in enumerate(sorted(by_chance(1500, 900)))
            ],
            id="one bad server of many",
        ),
        pytest.param(sent(every(9, 40), 401) + sent(every(9, 40, 0.1), 204), id="a handshake"),
        pytest.param(each(300, lambda n: at(f"/p/{n}", [n], 404)), id="a scan"),
        pytest.param(
            each(300, lambda n: at(f"/p/{n}", [n], 500 if n % 5 else 200)), id="some ids succeed"
        ),
        pytest.param(each(40, lambda n: at(f"/p/{n}", [n / 5])), id="a short list in an outage"),
        pytest.param(
            each(200, lambda n: at(f"/p/{n}", [n], 200 if n < 50 else 503)), id="a long one"
        ),
        pytest.param(
            sent(gaps(*(gap for pause in PERSON[:5] for gap in (1, 2, 60 * pause)), 1, 2)),
            id="a few calls at odd times that each use up their retries",
        ),
        pytest.param(
            sent(gaps(*(g for pause in PERSON for g in (0.3, 0.3, 0, 0, 9 * pause))), **BROWSER),
            id="a test suite that is run now and then",
        ),
        pytest.param(sent(every(5, 99), 301, method="GET"), id="a check that is redirected"),
        pytest.param(sent(every(1, 99), 301, method="GET"), id="the same each second"),
        pytest.param(
            each(50, lambda n: at(f"/p/{n}", [n / 9], 301, method="GET")), id="pages that moved"
        ),
    ],
)
def test_failures_that_only_look_like_one_are_no_loop(rows):
    assert analysis(rows).loops == ()


@pytest.mark.parametrize("gap", [0.2, 0.3, 0.45, 0.5, 0.7, 1.5])
def test_a_quick_beat_shows_through_a_clock_in_whole_seconds(gap):
    rows = sent(map(int, every(gap, 40)), agent="curl/8.0", client="192.0.2.1")
    assert [loop.submissions for loop in analysis(rows).loops] == [40]


@pytest.mark.parametrize("hop", [0.1, 0.8])
def test_two_pages_that_redirect_to_each_other_are_one_loop(hop):
    urls = [f"{('/home', '/login')[n % 2]}?next={n}" for n in range(20)]
    rows = each(20, lambda n: at(urls[n], [n * hop], 302, method="GET", **BROWSER))
    (loop,) = analysis(rows).loops
    assert (loop.url, loop.submissions, loop.pattern) == ("/home", 20, "redirect_loop")
    assert "all were redirected" in incidents(analysis(rows))[0].what


@pytest.mark.parametrize(
    ("pattern", "rows"),
    [
        ("missing_route", at("/healthz", every(10, 40), 404, method="GET", **PROGRAM)),
        ("failing_schedule", at("/health", gaps(1, 0, 1, *[30] * 99), 502, method="GET")),
        ("bad_credentials", at("/feed", every(60, 40), 401, method="GET", **PROGRAM)),
        ("competing_pollers", at("/bot/getUpdates", gaps(1, 2, 4, 8, 16, 32, 64), 409)),
        ("failing_schedule", in_turn([200] * 9 + [500] * 40, 2, method="GET")),
    ],
)
def test_no_retry_setting_is_advised_where_a_failure_does_not_cause_the_next_try(pattern, rows):
    found = analysis(rows)
    (loop,) = found.loops
    assert [(each.pattern, each.setting) for each in loop.findings] == [(pattern, None)]
    assert found.of_retries().loops == ()


def test_a_refusal_that_no_wait_cures_is_not_told_to_back_off():
    (loop,) = analysis(sent(every(1, 30), 401)).loops
    assert loop.change.startswith("mend the credentials")
    assert "multiplier" not in loop.change


def test_a_fetch_on_each_page_view_is_told_what_to_change():
    times = [at + nth / 50 for at in PERSON for nth in range(2)]
    (entry,) = analysis(at("/api/users/undefined", times, method="GET", **PROGRAM)).set_aside
    assert entry.code == "page_views"
    assert "a value that is missing" in entry.change


def test_calls_that_all_meet_a_rate_limit_are_not_simulated_as_one_job():
    found = analysis(at("https://mail.example/accounts/42/send?key=***", every(1.5, 30), 429))
    assert ([loop.suspected for loop in found.loops], found.what_if.jobs) == ([True], 0)


def test_two_users_behind_one_address_are_two_callers():
    rows = each(4, lambda n: sent(every(4, 5, n), user=f"user-{n}"))
    assert analysis(rows).loops == ()


def test_an_even_storm_is_named_by_its_route():
    (incident,) = incidents(analysis(each(40, retried)))
    assert incident.name == "https://api.example/orders/{id}"


@pytest.mark.parametrize("status", [200, 500])
def test_an_operators_resend_is_no_storm(status):
    def job(n):
        url, own = f"/orders/{n}", {"work": f"job-{n}", "attempt": 1}
        return at(url, [n / 10], **own) + at(url, [40 + n / 10], status, **own)

    assert analysis(each(30, job)).storms == ()


SITE = {"site": "shop/pay.py:12"}


def test_a_guarded_loop_with_a_new_request_each_time_names_its_line():
    rows = each(20, lambda n: sent([n / 4], job=f"j{n}", work=f"w{n}", site="shop/api.py:7"))
    rows = rows[:12] + [row._replace(**SITE) for row in rows[12:]]
    found = analysis(rows, slowings=[(SITE["site"], rows[-2].at)])
    (loop,) = found.loops
    assert (loop.submissions, loop.site, incidents(found)[0].who) == (20, *[SITE["site"]] * 2)


@pytest.mark.parametrize(("site", "earlier"), [("shop/mail.py:3", 0), (SITE["site"], HOUR)])
def test_a_guarded_batch_is_no_loop_unless_its_own_line_was_slowed_meanwhile(site, earlier):
    rows = each(200, lambda n: sent([n / 50], job=f"j{n}", work=f"w{n}", **SITE))
    found = analysis(rows, slowings=[(site, rows[0].at - earlier * 10**6)])
    assert (found.loops, [entry.code for entry in found.set_aside]) == ((), ["different_work"])


def signing_in(challenges, status=200, **fields):
    """A client that is asked for its login at each visit, in a log of whole seconds."""
    visit = {"method": "GET", **PROGRAM}
    return each(
        60,
        lambda n: (
            sent([60 * n] * challenges, 401, **visit) + sent([60 * n], status, **visit | fields)
        ),
    )


@pytest.mark.parametrize("user", [None, "ci"])
@pytest.mark.parametrize("challenges", [1, 2])
def test_a_challenge_that_is_answered_is_no_failure(challenges, user):
    found = analysis(signing_in(challenges, user=user))
    assert (found.loops, found.storms, found.set_aside) == ((), (), ())


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        pytest.param(signing_in(1, 500, user="ci"), "status 500", id="what follows it fails"),
        pytest.param(signing_in(1, agent="curl/8", user="ci"), "status 401", id="another program"),
        pytest.param(signing_in(5, user="ci"), "status 401", id="more than a handshake has"),
    ],
)
def test_a_challenge_hides_no_loop(rows, cause):
    assert [loop.cause for loop in analysis(rows).loops] == [cause]


def test_a_guarded_read_that_repeats_does_not_hide_its_own_loop():
    same = {"method": "GET", "work": "same", **SITE}
    rows = sent(every(60, 30) + every(60, 30, HOUR), 200, **same) + sent(every(1, 20, 2000), **same)
    assert [loop.failures for loop in analysis(rows).loops] == [20]


def test_a_guards_repeated_successes_are_named_with_the_setting_that_limits_them():
    counted = {"calls": 50, "span": 9.8, "work": "same", **SITE}
    (loop,) = analysis(sent(every(10, 2), 200, **counted)).loops
    (read,) = analysis(sent(every(10, 2), 200, method="GET", **counted)).set_aside
    assert (loop.submissions, read.submissions, read.code) == (100, 100, "repeated_success")
    assert "count_successes" in loop.change
    assert "count_successes" in read.change
    assert analysis(sent(every(10, 99), 200, **counted | {"work": None})).loops == ()
