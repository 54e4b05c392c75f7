"""Real retry libraries against the stand-in, on the skipping clock."""

import asyncio
import datetime
import os
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from time import sleep

import aiohttp
import backoff
import httpx
import openai
import pytest
import requests
import tenacity
import urllib3

from retryledger import InvalidInput, Ledger, NotDue, Scenario
from retryledger.testing import Inconclusive, NeverCalled, reproduce


def times(run):
    """To the nearest ten seconds, since real time passes too."""
    return [round(request.at, -1) for request in run.requests]


def every_ten_minutes(url):
    while requests.get(url).status_code >= 400:
        sleep(600)


@pytest.mark.parametrize(
    ("scenario", "waits_as_told"), [("down", None), ("drop", None), ("rate-limit", True)]
)
def test_tenacity_over_the_openai_sdk_is_five_tries_of_three(scenario, waits_as_told):
    def client(url):
        with openai.OpenAI(base_url=url, api_key="none") as sdk:
            retrying = tenacity.Retrying(stop=tenacity.stop_after_attempt(5))
            retrying(sdk.chat.completions.create, model="m", messages=[])

    run = reproduce(scenario, client)
    assert (run.submissions, run.estimate.nesting, run.ended) == (15, 3, "finished")
    assert run.summary.startswith("15 requests: 5 outer tries of 3")
    assert run.succeeded == bool(waits_as_told)
    assert isinstance(run.error, type(None) if waits_as_told else tenacity.RetryError)


def test_the_async_sdk_times_out_on_a_hang_without_waiting():
    async def client(url):
        async with openai.AsyncOpenAI(base_url=url, api_key="none", timeout=300) as sdk:
            await sdk.models.list()

    run = reproduce("hang", client, timeout=30)
    assert (times(run), type(run.error)) == ([0, 300, 600], openai.APITimeoutError)


def test_tenacity_over_urllib3_ignoring_retry_after():
    @tenacity.retry(stop=tenacity.stop_after_attempt(5), wait=tenacity.wait_fixed(20))
    def client(url):
        retry = urllib3.Retry(
            2, status_forcelist=[429], backoff_factor=1, respect_retry_after_header=False
        )
        urllib3.request("GET", url, retries=retry)

    run = reproduce("rate-limit", client)
    assert run.patterns == ("nested_retries", "ignored_rate_limit")
    assert run.summary.startswith("15 requests: 5 outer tries of 3, Retry-After ignored")


def test_urllib3_obeys_retry_after_until_the_server_recovers():
    run = reproduce("rate-limit", lambda url: urllib3.request("GET", url, retries=20).status)
    assert (times(run), run.result, run.patterns) == (list(range(0, 601, 60)), 200, ())


def test_backoff_reads_the_calendar_for_its_max_time():
    @backoff.on_exception(backoff.constant, OSError, interval=970, jitter=None, max_time=3500)
    def client(url):
        requests.get(url, timeout=30)

    run = reproduce("hang", client)
    assert (times(run), type(run.error)) == ([0, 1000, 2000, 3000, 3530], requests.ReadTimeout)


def test_a_client_that_never_gives_up_is_stopped_after_a_day():
    run = reproduce("down", every_ten_minutes)
    assert (run.submissions, run.ended, run.succeeded) == (144, "duration", False)
    assert run.patterns == ("no_backoff", "no_cap")
    assert (run.estimate.first_wait, run.estimate.gave_up) == (600, False)


def test_a_good_client_shows_no_pattern():
    @tenacity.retry(stop=tenacity.stop_after_attempt(9), wait=tenacity.wait_exponential(10))
    def client(url):
        requests.post(url, json={}).raise_for_status()

    run = reproduce("down", client)
    assert (run.submissions, run.patterns, run.estimate.gave_up) == (9, (), True)
    assert (run.estimate.growth, run.estimate.confidence) == (2, "high")


def bare_except(url):
    while True:
        with suppress(BaseException):
            urllib.request.urlopen(url)


@tenacity.retry
def bare_retry(url):
    requests.get(url).raise_for_status()


async def async_spin(url):
    async with httpx.AsyncClient(verify=False) as http:
        while True:
            await http.get(url)


def timers(url):
    requests.get(url)
    threading.Timer(0.01, timers, [url]).start()


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("client", [bare_except, bare_retry, async_spin, timers])
def test_a_runaway_is_stopped_just_above_max(client):
    run = reproduce("down", client, max=9)
    assert (run.submissions, run.ended) == (10, "max")
    assert "no_cap" in run.patterns


def cut_short(*args, **options):
    with pytest.raises(Inconclusive, match=r"^inconclusive: ") as raised:
        reproduce(*args, **options)
    return raised.value.run


def test_a_scenario_from_a_log_outlasts_the_log_but_a_written_one_ends_as_written():
    written = {"phases": [{"status": 500}], "duration": 1500}
    assert cut_short(Scenario(**written), every_ten_minutes).submissions == 3
    assert reproduce(Scenario(**written, observed=9), every_ten_minutes, max=20).submissions == 21
    assert cut_short("down", every_ten_minutes, duration="25m").submissions == 3


def test_a_slow_loop_does_not_pass_for_a_capped_client():
    def client(url):
        while requests.get(url).status_code >= 400:
            time.sleep(6 * 3600 + 1)

    assert cut_short("down", client, max=10).submissions == 4


def test_a_client_that_meets_no_failure_proves_nothing():
    later = Scenario(phases=[{"status": 200}, {"at": 600, "status": 500}])
    assert "before the server first failed" in cut_short(later, every_ten_minutes).summary
    assert not reproduce(Scenario(phases=[{"status": 200}]), every_ten_minutes).inconclusive


def test_a_retry_that_is_left_to_a_timer_or_a_thread_is_not_missed():
    def timer(url):
        requests.get(url)
        threading.Timer(100, timer, [url]).start()

    def thread(url):
        threading.Thread(target=every_ten_minutes, args=[url]).start()

    assert cut_short("down", timer, timeout=0.5).ended == "timeout"
    assert times(reproduce("outage", thread)) == [0, 600, 1200, 1800]


def test_a_client_with_no_timeout_is_left_hanging():
    async def waits(url):
        async with httpx.AsyncClient(timeout=None, verify=False) as http:
            await http.get(url)

    for client in (requests.get, waits):
        run = cut_short("hang", client)
        assert (run.submissions, run.ended) == (1, "duration")
        assert "waiting for a reply" in run.summary


def test_the_threads_of_a_pool_share_one_clock():
    def job(url, wait):
        while requests.get(f"{url}{wait}").status_code >= 400:
            time.sleep(wait)

    def client(url):
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(job, [url] * 2, [700, 1000]))

    assert times(reproduce("outage", client)) == [0, 0, 700, 1000, 1400, 2000, 2100]


@pytest.mark.parametrize("with_sleep", [True, False])
def test_a_library_s_background_thread_neither_stops_the_run_nor_dies_with_it(with_sleep):
    closing, closed = threading.Event(), threading.Event()

    def flush():
        while not closing.is_set():
            time.sleep(0.05) if with_sleep else closing.wait(0.05)
        closed.set()

    def client(url):
        threading.Thread(target=flush).start()
        every_ten_minutes(url)

    try:
        run = reproduce("outage", client, timeout=30)
    finally:
        closing.set()
    assert (times(run), run.ended) == ([0, 600, 1200, 1800], "finished")
    assert round(run.seconds, -1) == 1800
    assert closed.wait(30)


def test_it_can_be_called_from_a_running_event_loop():
    async def client(url):
        async with aiohttp.ClientSession() as session:
            while (await session.post(url)).status >= 400:  # noqa: ASYNC110
                await asyncio.sleep(1000)

    async def test():
        return reproduce("outage", client)

    assert times(asyncio.run(test())) == [0, 1000, 2000]


def test_each_job_of_a_storm_is_called_at_its_time():
    async def waits(url):
        async with aiohttp.ClientSession() as session:
            while (await session.get(url)).status >= 400:  # noqa: ASYNC110
                await asyncio.sleep(600)

    storm = Scenario(
        phases=[{"status": 503}, {"at": 1000, "status": 200}], jobs=[{"at": 0}, {"at": 500}]
    )
    for client in (every_ten_minutes, waits):
        run = reproduce(storm, client)
        assert (times(run), run.succeeded) == ([0, 500, 600, 1100, 1200], True)
        assert run.summary.startswith("5 requests for 2 jobs; 2 of the jobs had succeeded")


def test_the_clocks_and_the_environment_are_put_back():
    before = (time.sleep, sleep, time.monotonic, dict(os.environ), threading.Thread.start)
    start = datetime.datetime.now(datetime.UTC)
    reproduce("down", every_ten_minutes, max=9)
    assert before == (time.sleep, sleep, time.monotonic, dict(os.environ), threading.Thread.start)
    assert datetime.datetime.now(datetime.UTC) - start < datetime.timedelta(minutes=10)


def test_a_proxy_in_the_environment_is_passed_by(monkeypatch, server):
    monkeypatch.setenv("http_proxy", server.url(""))
    monkeypatch.delenv("no_proxy", raising=False)
    monkeypatch.delenv("NO_PROXY", raising=False)
    assert reproduce("down", requests.get).result.status_code == 500


@pytest.mark.parametrize(
    ("client", "cause"),
    [
        (lambda url: None, "it returned"),
        (lambda: None, "raised TypeError"),
        (lambda url: sleep(10**6), "still running"),
        (lambda url: requests.get(url.replace("http", "https")), "no TLS"),
    ],
)
def test_a_client_that_never_calls_is_a_failure(client, cause):
    with pytest.raises(NeverCalled, match=cause):
        reproduce("down", client)


def test_a_broken_or_stuck_client_is_not_taken_to_have_given_up():
    with pytest.raises(NameError):
        reproduce("down", lambda url: (requests.get(url), misspelt))  # noqa: F821
    lock = threading.Lock()
    with lock, pytest.raises(TimeoutError, match="inconclusive: 1 request; it was still running"):
        reproduce("down", lambda url: (requests.get(url), lock.acquire()), timeout=1)
    with pytest.raises(InvalidInput, match="without calling it"):
        reproduce("down", None)
    with pytest.raises(InvalidInput, match="or a Scenario, not dict"):
        reproduce({"phases": [{"status": 500}]}, requests.get)


def test_one_job_s_success_is_not_told_as_that_of_all():
    def client(url):
        requests.get(f"{url}given-up")
        every_ten_minutes(url)

    assert "for 2 jobs; its last request succeeded, after" in reproduce("outage", client).summary


def test_a_guard_holds_a_looping_client_back_until_the_server_recovers():
    with Ledger(":memory:") as ledger, ledger.guard(httpx.Client(verify=False)) as http:

        def client(url):
            while True:
                with suppress(NotDue, httpx.HTTPError):
                    return http.get(url).raise_for_status()
                sleep(10)

        run = reproduce("outage", client)
    assert (run.succeeded, run.submissions < 60) == (True, True)  # 181 with no guard
