"""Which callers are loops, which line is named, and what an operator can do about it."""

import asyncio
import inspect
import json
import re
import shutil
import subprocess
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from pathlib import Path

import aiohttp
import httpx
import pytest
import tenacity
import uvloop
from aiohttp import web
from guard_loops import mocked, refusal, settings, until_held
from processes import until
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from web_client import read

from retryledger import Ledger
from retryledger.metrics import collector

URL = "https://api.example/orders"
HOW_TO = Path(__file__).parents[2] / "docs/how-to/guard.md"


def next_line():
    return f"test_slowing.py:{inspect.currentframe().f_back.f_lineno + 1}"


def warnings(caplog):
    fields = (each.retryledger for each in caplog.records if each.name.startswith("retryledger"))
    return [each for each in fields if "site" in each]


def loop(client, tries=30):
    for number in range(tries):
        with suppress(Exception):
            client.post(f"{URL}/{number}")


def test_the_line_that_loops_is_named_everywhere(ledger, caplog):
    client, _ = mocked(ledger, 500)

    def charge():
        client.post(URL)

    for _ in range(30):
        site = next_line()
        charge()
    [warning] = warnings(caplog)
    assert (warning["site"].endswith(site), warning["decision"]) == (True, "slow")
    top = ledger.audit(by="site").top[0]
    assert (top.site, top.submissions >= 27) == (warning["site"], True)
    assert site in ledger.history(warning["job"]).explanation
    assert site in read(ledger, f"/jobs/{warning['job']}")
    assert ledger.audit().slowed == 30 - 18


@pytest.mark.parametrize(
    ("path", "status", "calls"),
    [
        pytest.param("orders/{}", 500, 30, id="a new id in each path"),
        pytest.param("orders?try={}", 400, 30, id="a new query"),
        pytest.param("{}", 302, 2, id="redirects to ever new pages"),
    ],
)
def test_the_audit_and_the_dashboard_name_a_slowed_loop(quick_cli, clock, path, status, calls):
    ids = count(1000)
    with Ledger(quick_cli.db, config=settings(), clock=clock) as ledger:
        client, sent = mocked(ledger, lambda _: (status, {"Location": f"/{next(ids)}"}))
        for _ in range(calls):
            with suppress(httpx.TooManyRedirects):
                site = next_line()
                client.get(f"https://api.example/{path.format(next(ids))}", follow_redirects=True)
        assert ledger.audit().slowed
        assert site in read(ledger, "/loops")
    [found] = quick_cli.json("audit", "--loops")["loops"]
    assert (found["site"].endswith(site), found["submissions"]) == (True, len(sent))


def test_a_slowed_route_reads_as_its_warning_does_and_can_be_lifted_by_that(ledger, caplog):
    client, _ = mocked(ledger, 500)
    for number in range(30):
        client.get(f"https://api.example/orders/{number}")
    [warning] = warnings(caplog)
    assert warning["url"] == "https://api.example/orders/{id}"
    assert ledger.history(warning["job"]).job.url == warning["url"]
    assert [each.job.id for each in ledger.retry(warning["url"])] == [warning["job"]]


def test_under_a_retry_library_the_line_is_the_one_that_is_retried(ledger, caplog):
    client, _ = mocked(ledger, 500)
    sites = []

    @tenacity.retry(stop=tenacity.stop_after_attempt(25))
    def charge():
        sites.append(next_line())
        client.post(URL).raise_for_status()

    with suppress(tenacity.RetryError):
        charge()
    assert warnings(caplog)[0]["site"].endswith(sites[0])


def test_a_pool_or_an_event_loop_that_runs_one_call_after_another_is_no_loop(ledger):
    client, _ = mocked(ledger, 500)
    with ThreadPoolExecutor(1) as pool:
        list(pool.map(lambda _: client.get(URL), range(40)))
        list(pool.map(client.get, [URL] * 40))
        list(pool.map(lambda _: [client.get(URL) for _ in range(5)], range(10)))

    async def main():
        transport = httpx.MockTransport(lambda _: httpx.Response(500))
        async with ledger.guard(httpx.AsyncClient(transport=transport)) as http:
            await asyncio.gather(*(http.get(URL) for _ in range(40)))

    asyncio.run(main())
    assert (ledger.audit().submissions, ledger.audit().slowed) == (170, 0)


async def in_a_thread(call):
    """It starts only once this task waits for it."""
    waited_for = threading.Event()
    asyncio.get_running_loop().call_soon(waited_for.set)
    return await asyncio.to_thread(lambda: waited_for.wait() and call())


def test_a_task_that_hands_each_try_to_a_thread_is_a_loop(ledger, caplog):
    client, _ = mocked(ledger, 500)

    async def main():
        await asyncio.gather(*(in_a_thread(lambda: client.get(f"{URL}/1")) for _ in range(30)))
        for _ in range(30):
            site = next_line()
            await in_a_thread(lambda: client.post(URL))
        return site

    site = asyncio.run(main())
    assert (warnings(caplog)[0]["site"].endswith(site), ledger.audit().slowed) == (True, 30 - 18)


def test_its_pause_ends_once_other_work_needs_the_thread(open_ledger):
    ledger = open_ledger(slow_gap=3600)
    client, _ = mocked(ledger, 400)

    async def main():
        running = asyncio.get_running_loop()
        running.set_default_executor(ThreadPoolExecutor(1))
        for _ in range(20):
            running.call_soon(running.run_in_executor, None, int)
            await in_a_thread(lambda: client.post(URL))

    asyncio.run(main())
    assert ledger.audit().slowed == 2


def test_a_loop_that_leaves_time_between_its_tries_is_not_slowed(open_ledger, clock):
    ledger = open_ledger(slow_gap=0.25)
    client, _ = mocked(ledger, 404)
    for _ in range(200):
        client.get(URL)
        clock.wait(0.35)
    assert ledger.audit().slowed == 0


def test_a_slow_first_try_earns_a_loop_no_more_tries(ledger, clock):
    def answer(_):
        clock.wait(0.9 if len(sent) == 1 else 0)
        return 400

    client, sent = mocked(ledger, answer)
    loop(client, 20)
    assert ledger.audit().slowed == 2


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
@pytest.mark.parametrize("limit", ["its own", "wait_for", "timeout"])
def test_a_pause_leaves_a_try_three_times_what_the_last_one_took(
    open_ledger, server, clock, run, limit
):
    ledger, seconds = open_ledger(slow_gap=60), 2.75

    async def answer(_):
        clock.wait(0.9)
        return web.Response(status=400)

    async def post(session):
        timeout = aiohttp.ClientTimeout(seconds if limit == "its own" else None)
        async with asyncio.timeout(seconds if limit == "timeout" else None):
            sending = session.post(server.url("/a"), timeout=timeout)
            return await asyncio.wait_for(sending, seconds if limit == "wait_for" else None)

    async def main():
        async with ledger.guard(aiohttp.ClientSession()) as session:
            return [(await post(session)).status for _ in range(20)]

    server.routes["a"] = answer
    assert (run(main()), ledger.audit().slowed) == ([400] * 20, 2)


def test_the_variables_of_a_loop_that_has_ended_are_let_go(ledger, clock):
    class Kept:
        pass

    def run():
        kept = Kept()
        loop(mocked(ledger, 500)[0], 5)
        return weakref.ref(kept)

    variable = run()
    clock.wait(2)
    until(lambda: variable() is None)


@pytest.mark.parametrize("named", ["job", "url", "site"])
def test_whatever_a_warning_names_lifts_the_slowing(ledger, caplog, named):
    client, _ = mocked(ledger, 400)
    loop(client)
    slowed = ledger.audit().slowed
    assert [each.status for each in ledger.retry(warnings(caplog)[0][named])] == ["queued"]
    ledger.audit()
    loop(client)
    assert ledger.audit().slowed == slowed > 0


@pytest.mark.parametrize("named", ["job", "url", "site"])
def test_whatever_a_warning_names_lifts_a_hold(ledger, caplog, named):
    client, sent = mocked(ledger, (429, {"Retry-After": "600"}))
    for body in (1, 2, 1):
        client.post(f"{URL}?token=s3cret", json=body)
    [warning] = warnings(caplog)
    assert (warning["decision"], "s3cret" in caplog.text) == ("hold", False)
    ledger.retry(warning[named])
    client.post(f"{URL}?token=s3cret", json=1)
    assert len(sent) == 3


def test_a_slowed_loop_can_be_paused(ledger, caplog):
    client, _ = mocked(ledger, 400)

    def post(number):
        client.post(f"{URL}/{number}")

    refusals = []
    for number in range(30):
        refusals.append(refusal(lambda number=number: post(number)))
        if number == 24:
            ledger.audit()
            ledger.pause(warnings(caplog)[0]["job"])
            ledger.audit()
    assert [each and each.reason for each in refusals] == [None] * 25 + ["paused"] * 5


def test_observing_stops_nothing_and_says_how_many_held_calls_would_have_succeeded(ledger, clock):
    statuses = [500] * 10 + [200] * 3
    client, sent = mocked(ledger, lambda _: statuses[len(sent) - 1], mode="observe")
    until_held(lambda: client.get(URL), clock)
    assert [client.get(URL).status_code for _ in range(5)] == statuses[8:]
    loop(mocked(ledger, 400, mode="observe")[0])
    audit = ledger.audit()
    assert (audit.submissions, audit.refused, audit.slowed) == (43, 0, 0)
    assert (audit.would_refuse, audit.would_refuse_succeeded, audit.would_slow) == (5, 3, 12)


def test_the_mode_reaches_a_running_guard_unless_its_process_overrides_it(
    open_ledger, quick_cli, monkeypatch
):
    ledger = open_ledger()
    client, _ = mocked(ledger, (429, {"Retry-After": "600"}))
    monkeypatch.setenv("RETRYLEDGER_GUARD", "enforce")
    stubborn, _ = mocked(open_ledger(), 200)

    def is_held(http):
        return "X-Retryledger-Refused" in http.get(URL).headers

    assert [is_held(client), is_held(client)] == [False, True]
    assert quick_cli.json("guard", "off") == {"mode": "off"}
    until(lambda: not is_held(client))
    counted = ledger.audit().submissions
    assert (is_held(client), is_held(stubborn)) == (False, True)
    assert ledger.audit().submissions == counted
    quick_cli("guard", "enforce")
    until(lambda: is_held(client))


def test_the_documented_alert_fires_on_a_loop_amid_healthy_traffic(ledger, tmp_path, needs):
    promtool = needs(shutil.which("promtool"), "promtool")
    (tmp_path / "rules.yml").write_text(
        re.search(r"```yaml\n(.*?)```", HOW_TO.read_text(), re.S)[1]
    )
    registry, series = CollectorRegistry(), {}
    registry.register(collector(ledger))
    healthy, failing = mocked(ledger, 200)[0], mocked(ledger, 400)[0]
    for minute in range(10):
        for number in range(100):
            healthy.get(f"https://api.example/items/{number}")
        loop(failing, 30 * (minute >= 5))
        ledger.audit()
        for family in text_string_to_metric_families(generate_latest(registry).decode()):
            for sample in family.samples:
                labels = ",".join(f'{name}="{value}"' for name, value in sample.labels.items())
                values = series.setdefault(f"{sample.name}{{{labels}}}", ["_"] * minute)
                values.append(f"{sample.value:g}")

    def firing(at, count):
        samples = [{"labels": "{}", "value": count}] * count
        return {
            "expr": 'count(ALERTS{alertstate="firing"})',
            "eval_time": at,
            "exp_samples": samples,
        }

    test = {
        "interval": "1m",
        "input_series": [{"series": name, "values": " ".join(v)} for name, v in series.items()],
        "promql_expr_test": [firing("4m", 0), firing("9m", 1)],
    }
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": ["rules.yml"], "tests": [test]}))
    done = subprocess.run(
        [promtool, "test", "rules", "test.yml"], cwd=tmp_path, capture_output=True
    )
    assert done.returncode == 0, done
