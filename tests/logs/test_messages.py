"""Loops in logs that have no requests, only the same sentence again and again."""

import json
from datetime import timedelta
from itertools import accumulate
from random import Random

import pytest
from logs_samples import START, access_line, every, write
from web_client import words

from retryledger import replay
from retryledger.projections.loops.summary import incidents

REFUSED = "ERROR Could not reach the warehouse: connection refused"
ODD_TIMES = list(accumulate([3, 170, 41, 9, 420, 66, 15, 260, 5, 98, 31, 530]))


def lines(times, *texts):
    """Each text at each time, with `{n}` counted from 1."""
    return [
        (at, f"{START + timedelta(seconds=at):%Y-%m-%d %H:%M:%S.%f} {text.replace('{n}', str(n))}")
        for n, at in enumerate(times, 1)
        for text in texts
    ]


@pytest.fixture
def log(tmp_path):
    def of(*parts, name="app.log"):
        ordered = sorted((line for part in parts for line in part), key=lambda line: line[0])
        return write(tmp_path, "".join(f"{text}\n" for _, text in ordered), name)

    return of


@pytest.mark.parametrize(
    "text",
    [
        "- app.sync - ERROR - Could not reach the warehouse: [Errno 111] Connection refused",
        "WARN 41 --- [pool-{n}] c.e.Client   : java.net.SocketTimeoutException: timed out",
        "[error] dial tcp 10.0.0.7:5432: i/o timeout",
        "INFO Lost the broker, reconnecting in 3s",
        "ERROR Task died\nTraceback (most recent call last):\n  File x\nConnectError: no route",
        "ERROR request 7f3a{n}c0-91d2-4e failed after {n} ms: socket hang up",
        "WARNING Unexpected status code: 502",
        "WARN Bootstrap broker db:9092 disconnected",
        "INFO Trying to connect to the broker (attempt {n})",
        "WARN -- : Net::ReadTimeout with #<TCPSocket:(closed)>",
        "[WRN] BrokerUnreachableException: None of the addresses were reachable",
        "ERROR You exceeded your current quota",
        "ERROR 无法连接到服务器",
        "ERROR Ошибка подключения к серверу",
        "WARNING Error de conexión, reintentando",
        "ERREUR Échec de la requête vers l'API",
    ],
)
def test_a_failed_call_that_repeats_is_a_suspected_loop(log, text):
    found = replay(log(lines(every(3, 20), text)))
    (loop,) = found.loops
    assert (loop.submissions, loop.suspected, loop.rhythm) == (20, True, "every 3 s")
    assert (found.submissions, found.unexplained_lines, found.recommended) == (0, 0, None)


@pytest.mark.parametrize(
    "text",
    [
        "INFO heartbeat ok, connection alive",
        "WARNING DeprecationWarning: retry_on_error is deprecated; the request will fail in 3.0",
        "INFO Sync finished: 12 sent, 0 failed",
        "INFO Sent a batch to the API: ok=40 failed=2",
        "INFO Checking for failed requests",
        "DEBUG Connecting with timeout=30 retry=3",
        "INFO Polling the export (attempt {n})",
        "INFO Export not ready yet, retrying in 3 s",
        "INFO Fetched https://status.example/errors?failed=1",
        "INFO Connection closed",
        "INFO Returned 404 rows in 503 ms",
        "INFO Long poll timed out with no updates",
        "INFO No new messages, retrying in 3 s",
        "DEBUG client (protocol.py:connection_lost:1514) | the connection is CLOSED",
        "WARNING Disk is 91% full",
        "ERROR Server tick: TypeError: 'NoneType' object is not subscriptable",
    ],
)
def test_what_repeats_but_is_no_failed_call_is_no_loop(log, text):
    assert replay(log(lines(every(3, 40), text))).loops == ()


@pytest.mark.parametrize(
    ("times", "text"),
    [
        pytest.param(ODD_TIMES, REFUSED, id="whenever someone asks"),
        pytest.param(ODD_TIMES, "WARNING Timed out, retrying (attempt 1)", id="single retries"),
        pytest.param(every(2, 99), "ERROR Fetch failed for https://a.example/p/{n}", id="a crawl"),
        pytest.param(
            every(9, 20), "ERROR Timed out for wallet T{n}ab3Kq9ZsWx7Lm2Pd5RvYc", id="ids"
        ),
        pytest.param(every(0.1, 60), "ERROR API fetch failed", id="one batch"),
        pytest.param(
            [at * 9 + n for at in ODD_TIMES[:5] for n in range(3)],
            f"{REFUSED}; retrying",
            id="blips",
        ),
        pytest.param([2**n for n in range(10)], f"{REFUSED}; retrying", id="a backoff"),
    ],
)
def test_failed_calls_that_are_not_retried_without_end_are_set_aside(log, times, text):
    found = replay(log(lines(times, text)))
    assert found.loops == ()
    assert [entry.failures for entry in found.set_aside] == [len(times)]


def test_calls_that_each_give_up_at_a_rate_limit_may_be_different_work(log):
    def tries(text):
        parts = (lines(every(180, 6, 30 * n), f"{text} (retry {n}/3)") for n in (1, 2, 3))
        return replay(log(*parts))

    assert tries("WARNING Rate limited").set_aside[0].code == "unknown_work"
    assert tries(REFUSED).loops[0].pattern == "nested_retries"


def test_a_status_that_is_healthy_is_not_taken_for_the_one_that_failed(log):
    text = "INFO The API responded with {}"
    found = replay(log(lines([0], text.format(503)), lines(every(3, 40, 3), text.format(200))))
    assert (found.loops, found.unexplained_lines) == ((), 1)


def test_a_line_with_no_subject_is_quoted_like_those_that_have_one(log):
    text = "ERROR Request failed for {}: connection refused"
    found = replay(
        log(lines([0], text.format(7)), lines(every(3, 20, 3), text.format("100000{n}")))
    )
    (entry,) = found.set_aside
    assert (entry.submissions, entry.url.startswith("Request failed for")) == (21, True)


def test_a_count_of_tries_that_keeps_rising_needs_no_rhythm(log):
    (loop,) = replay(log(lines(ODD_TIMES, f"{REFUSED} (attempt {{n}})"))).loops
    assert loop.submissions == len(ODD_TIMES)


def test_retries_with_full_jitter_are_found_by_their_number(log):
    random = Random(3)
    times = accumulate(random.expovariate(1 / 8) for _ in range(60))
    assert len(replay(log(lines(times, f"{REFUSED}, retrying"))).loops) == 1


def test_a_flood_of_one_failure_needs_no_word_of_retrying(log):
    random = Random(3)
    times = map(int, accumulate(random.expovariate(1 / 1.2) for _ in range(90)))
    assert len(replay(log(lines(times, "ERROR Redis client error:"))).loops) == 1


def test_lines_that_fire_together_are_one_loop_with_the_cause_from_either(log):
    failure = lines(every(5, 12), "ERROR Sync failed", "ERROR Cause: getaddrinfo ENOTFOUND db")
    (loop,) = replay(log(failure, lines(every(5, 12, 4.9), "INFO Reconnecting now"))).loops
    assert (loop.submissions, loop.message) == (12, "Sync failed")
    assert "ENOTFOUND db" in loop.cause
    assert loop.change.startswith("correct the host's name")
    assert "multiplier" in loop.change


def test_a_flood_of_other_errors_does_not_hide_a_slow_loop(log):
    flood = lines(every(0.5, 1000), "ERROR Widget is out of sorts")
    (loop,) = replay(log(flood, lines(every(30, 12), REFUSED))).loops
    assert loop.submissions == 12


def test_a_loop_in_another_file_is_no_echo_of_requests_that_fail_meanwhile(log):
    requests = log([(at, access_line(at, status=502)) for at in every(1, 12)], name="access.log")
    for text in (REFUSED, "ERROR The warehouse answered with status 502"):
        assert len(replay([requests, log(lines(every(1, 12), text))]).loops) == 2


def test_a_new_uuid_is_new_work_unless_it_is_the_requests_own(log):
    def loops(noun):
        text = f"WARNING Fetch failed for {noun} {{:08x}}-0000-4000-8000-000000000000, retrying"
        return len(replay(log(*(lines([n], text.format(n)) for n in range(25)))).loops)

    assert (loops("report"), loops("request")) == (0, 1)


def test_a_retry_after_in_the_message_is_held_against_the_gaps(log):
    text = "WARNING 429 Too Many Requests, retry-after=5"
    (loop,) = replay(log(lines(every(2, 20), text))).loops
    assert "Retry-After asked for 5 s" in loop.findings[0].evidence
    assert replay(log(lines(every(5, 20), text))).set_aside[0].code == "waited_as_told"


def test_two_handlers_and_two_files_do_not_double_the_count(log):
    twice = lines(every(5, 12), REFUSED, REFUSED)
    (loop,) = replay([log(twice), log(twice, name="error.log")]).loops
    assert (loop.submissions, loop.rhythm) == (12, "every 5 s")


def test_each_url_that_keeps_failing_is_a_loop_of_its_own(log):
    text = "ERROR PUT https://a.example/{}/sync failed with status 503"
    found = replay(log(*(lines(every(2, 10, n), text.format(x)) for n, x in enumerate("ab"))))
    assert [(loop.method, loop.url, loop.submissions) for loop in found.loops] == [
        ("PUT", f"https://a.example/{name}/sync", 10) for name in "ab"
    ]


def test_the_logged_waits_say_whether_there_is_a_backoff(log):
    slower = accumulate(5 + 2 * n for n in range(30))
    (loop,) = replay(log(lines(slower, "ERROR Request timed out; retrying in 5 seconds"))).loops
    assert "5 s at first, 5 s later" in loop.findings[0].evidence


def test_messages_about_failed_requests_lend_their_words_and_are_no_second_loop(log):
    requests = [(at, access_line(at, status=502)) for at in every(5, 12)]
    requests.append((5, access_line(5, "/other", 404)))
    (loop,) = replay(log(requests, lines(every(5, 12), REFUSED))).loops
    assert (loop.url, loop.message) == ("/jobs", None)
    assert "connection refused" in loop.cause


@pytest.mark.parametrize(
    ("text", "pattern", "change"),
    [
        ("ERROR Conflict: terminated by other getUpdates request", "competing_pollers", "second"),
        ("ERROR Heartbeat failed: connection refused", "failing_schedule", "start the service"),
        ("ERROR Could not connect to the player", "failing_schedule", "restore the service"),
        ("ERROR Scheduled task: HTTP 401 from the API", "bad_credentials", "credentials"),
        ("ERROR Health check got 404 Not Found", "missing_route", "add the route"),
    ],
)
def test_no_retry_setting_is_advised_where_nothing_retries(log, text, pattern, change):
    (loop,) = replay(log(lines(every(30, 40), text))).loops
    assert [(each.pattern, each.setting) for each in loop.findings] == [(pattern, None)]
    assert change in loop.change


def test_a_long_line_is_quoted_with_the_words_that_name_its_cause(log):
    text = f"ERROR Request failed: {'very long context ' * 25} because: Connection refused"
    (loop,) = replay(log(lines(every(3, 9), text))).loops
    assert loop.message.startswith("Request failed")
    assert loop.message.endswith("Connection refused")
    assert len(loop.message) <= 250


@pytest.mark.parametrize(
    ("text", "change"),
    [
        ("Fetch failed: read timed out", "find why no answer comes"),
        ("Fetch failed: connection reset by peer", "find what ends the connection"),
        ("Fetch failed: connection timed out", "restore the service"),
        ("Fetch failed: lookup stock.example: i/o timeout", "correct the host's name"),
        ("Request to the shop failed: 404", "add the route"),
        ("Request failed with status 500", "mend what makes the server fail"),
        ("Request failed with status 500: no such file", "create the missing file"),
        ("Fetch failed: 'list' object has no attribute 'json'", "mend the bug"),
        ("Socket closed, reconnecting: poll is not a function", "mend the bug"),
        ("Proxy failed: port 81 is already in use", "stop the other process"),
        ("Request failed: unable to resolve the template", "mend what makes each call fail"),
        ("Request failed, see https://web-rate-limit.example", "mend what makes each call fail"),
    ],
)
def test_the_change_begins_with_the_cause(log, text, change):
    (loop,) = replay(log(lines(every(2, 20), f"ERROR {text}"))).loops
    assert loop.change.startswith(change)


def test_a_client_that_backs_off_is_not_told_to_begin(log):
    times = accumulate(min(2**n, 20) for n in range(40))
    (loop,) = replay(log(lines(times, REFUSED), lines([9000], "INFO up"))).loops
    assert loop.change.endswith("let the wait go on growing (max_delay)")


@pytest.mark.parametrize(
    ("text", "quoted"),
    [
        ("{0}\nTraceback (most recent call last):\n  File x\nshop.LinkError: {0}", "{0}"),
        ('{0} {{"exception":"LinkError: {0} at line 3"}}', "{0}"),
        ("[stock:41] - {0}", "{0}"),
        ("{0}\nOSError: {0}: refused", "{0} | OSError: {0}: refused"),
    ],
)
def test_a_quotation_says_each_thing_once(log, text, quoted):
    said = "The request for the stock list failed"
    (loop,) = replay(log(lines(every(2, 20), f"ERROR {text.format(said)}"))).loops
    assert loop.message == quoted.format(said)


@pytest.mark.parametrize("root", ["could not connect: the cable is out", "the ledger is sealed"])
def test_a_long_chain_of_errors_keeps_its_root(log, root):
    first = "Could not connect" if "connect" in root else "Request failed"
    text = f"ERROR {first}: {'wrapped once more: ' * 20}{root}"
    (loop,) = replay(log(lines(every(3, 9), text))).loops
    start, end = loop.message.split(" … ")
    assert (start.startswith(first), end.endswith(root)) == (True, True)
    assert set(loop.message.split()) <= {"…", *text.split()}


def test_a_key_in_the_path_is_hidden_in_the_url_as_in_the_message(log):
    order = "0b7c1b1e-1111-4222-8333-444455556666"
    text = f"ERROR Could not connect to https://a.example/{'0a1b2c3d' * 4}/{order}"
    (loop,) = replay(log(lines(every(3, 9), text))).loops
    assert loop.url == f"https://a.example/***/{order}"


def test_one_cause_at_one_address_is_told_once(log):
    def told(second):
        text = "ERROR {} failed: dial {} gave a hard connection refused"
        orders = lines(every(7, 12), text.format("Orders", "db:5432"))
        mail = lines(every(11, 12, 900), text.format("Mail", second))
        return [len(it.loops) for it in incidents(replay(log(orders, mail)))]

    assert (told("db:5432"), told("smtp:25")) == ([2], [1, 1])


def test_a_message_is_printed_once_and_its_loops_by_their_times(quick_cli, log):
    said = f"Could not reach the warehouse {'of the northern region ' * 4}: connection refused"
    spells = (lines(every(3, 20, start), f"ERROR {said}") for start in (0, 200_000))
    text = quick_cli("replay", log(*spells)).stdout
    assert f"Loop 1: {said}\n" in text
    assert text.count("Could not reach") == 1
    assert f"1. {START:%Y-%m-%d %H:%M:%S} to " in text


def test_a_policy_is_recommended_after_the_loop_that_it_would_help(quick_cli, log):
    denied = [(at, access_line(at, "/login", 401)) for at in every(1, 90)]
    failing = [(at, access_line(at, "/orders/7", 500)) for at in every(2, 30)]
    assert "Recommended" not in quick_cli("replay", log(denied)).stdout
    text = quick_cli("replay", log(denied, failing)).stdout
    assert text.index("Loop 2: /orders/7") < text.index("Recommended")
    quick_cli("replay", log(denied, failing), "--html", report := quick_cli.folder / "report.html")
    page = words(report.read_text())
    assert page.index("/orders/7") < page.index("Recommended")


def test_a_task_that_fails_each_time_it_is_run_is_no_clean_verdict(quick_cli, log):
    text = "ERROR/MainProcess] Task shop.remind[{:08x}-0000-4000-8000-000000000000] raised "
    text += "unexpected: NameError(\"name 'shop' is not defined\")"
    runs = [lines([5 * n], text.format(n))[0] for n in range(30)]
    path = log([(at, f"[{line[:19]},000: {line[27:]}") for at, line in runs])
    output = quick_cli("replay", path).stdout
    assert output.startswith("No loops in 30 submissions, but 30 failed")
    assert "Cause: NameError" in output
    assert "Change: mend the bug" in output


def test_slow_gaps_that_grow_by_chance_are_no_backoff(log):
    times = accumulate([0, 70, 130, 110, 400, 380, 900, 2500, 2100, 7000])
    found = replay(log(lines(times, REFUSED)))
    assert found.loops == ()
    assert [entry.code for entry in found.set_aside] == ["no_rhythm"]


def test_quoted_text_is_masked_and_stays_text_everywhere(quick_cli, log):
    secrets = "Authorization: Bearer madeUpToken0123456789 https://a.example/x?token=hunter2"
    path = log(
        lines(every(3, 20), f"ERROR Request <i>failed</i>: {secrets}"),
        lines(ODD_TIMES, "ERROR Bad row <i>x</i> password=madeUpPassword"),
    )
    report = quick_cli.folder / "report.html"
    text = quick_cli("replay", path, "--html", report, "--db", quick_cli.db).stdout
    shown = [text, report.read_text(), json.dumps(quick_cli.json("replay", path))]
    for output in (*shown, quick_cli("export", "-").stdout):
        assert "Request" in output
        assert not [it for it in ("madeUpToken", "hunter2", "madeUpPassword") if it in output]
    assert all("Bad row" in output for output in shown)
    assert "<i>" not in report.read_text()


def test_a_stored_loop_of_messages_is_found_again_and_is_no_submission(quick_cli, log):
    quick_cli("replay", log(lines(every(3, 20), f"{REFUSED}, retrying")), "--db", quick_cli.db)
    audit = quick_cli.json("audit", "--loops")
    (loop,) = audit["loops"]
    assert (audit["submissions"], loop["submissions"], loop["pattern"]) == (0, 20, "no_backoff")
    assert "warehouse" in loop["message"]


def test_trouble_that_was_not_understood_is_never_a_bare_no_loops(quick_cli, log):
    served = [(at, access_line(at, status=200)) for at in (0, 1)]
    path = log(served, lines(every(2, 50), "ERROR Widget {n} is out of sorts"))
    report = quick_cli.folder / "report.html"
    for output in (quick_cli("replay", path, "--html", report).stdout, words(report.read_text())):
        assert output.startswith("No loop found in 2 submissions, but 50 lines that look like")
        assert "Widget 1 is out of sorts" in output
    found = quick_cli.json("replay", path)
    assert (found["unexplained_lines"], found["unexplained"][0]["lines"]) == (50, 50)


def test_lines_with_no_times_are_shown_but_not_judged(tmp_path):
    found = replay(write(tmp_path, "Connection refused, retrying\n" * 30))
    assert (found.loops, found.unexplained_lines) == ((), 30)


def test_a_period_narrows_the_messages_too(log):
    path = log(lines(every(3, 40), REFUSED))
    (loop,) = replay(path, until=START + timedelta(seconds=30)).loops
    assert (loop.submissions, loop.ending) == (10, "ongoing")
