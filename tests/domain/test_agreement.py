"""The simulator, the worker and the guard make the same of every status, method and preset."""

import random
from collections import defaultdict
from datetime import timedelta
from http import HTTPStatus

import httpx
import pytest

from retryledger import Config, Ledger, Policy, Request, Scenario, simulate
from retryledger.domain.presets import PRESETS
from retryledger.testing import Harness, VirtualClock

METHODS = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE"]
HINTS = [
    *[{}] * 4,
    *({"Retry-After": wait} for wait in ("0", "90", "4000")),
    *({"X-Should-Retry": word} for word in ("true", "false")),
    {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": "700"},
]
FOR_WORKERS = [name for name in PRESETS if name not in ("guard", "rapidload-legacy")]


def cases(seed):
    """Every status has a turn. Only a redirect depends on the method, so each has all of them."""
    chance = random.Random(seed)
    statuses = {*(int(it) for it in HTTPStatus if it >= 200), *chance.sample(range(200, 600), 8)}
    for status in sorted(statuses):
        redirect = 300 <= status < 400
        for method in METHODS if redirect else [chance.choice(METHODS)]:
            yield status, method, chance.choice(HINTS) | ({"Location": "/new"} if redirect else {})


def simulated(policy, status, method, headers, duration):
    phases = [{"status": status, "headers": headers}]
    return simulate(Scenario(method=method, phases=phases, duration=duration), policy)


@pytest.mark.parametrize("preset", FOR_WORKERS)
def test_a_worker_sends_when_the_simulator_says_and_ends_as_it_says(preset):
    policy, duration = Policy.of(preset, jitter=0), 7000
    by_url = {f"https://h{n}.example/": case for n, case in enumerate(cases(preset))}
    replies = {url: [httpx.Response(case[0], headers=case[2])] for url, case in by_url.items()}
    with Harness(replies, config=Config(policy=policy)) as harness:
        start = harness.clock.now
        harness.ledger.enqueue_many(Request(url, method=case[1]) for url, case in by_url.items())
        harness.run(duration)
        states = {job.url: job.state for job in harness.ledger.jobs(limit=1000)}
    times = defaultdict(list)
    for at, request in harness.requests:
        times[str(request.url)].append((at - start).total_seconds())
    for url, case in by_url.items():
        run = simulated(policy, *case, duration)
        assert ([send.at for send in run.sends], run.state) == (times[url], states[url]), case


@pytest.mark.parametrize("settings", [{}, {"healthy_statuses": [404, 503], "server_hints": False}])
def test_a_guard_lets_a_try_go_when_the_simulator_says_and_not_before(settings):
    policy = Policy.of("guard", free_tries=2, hold_after=0, slow_gap=0, **settings)
    clock, sent = VirtualClock(), []

    def answer(request):
        sent.append((clock.now - start).total_seconds())
        return httpx.Response(status, headers=headers)

    with Ledger(":memory:", config=Config(policy=policy), clock=clock) as ledger:
        client = ledger.guard(httpx.Client(transport=httpx.MockTransport(answer)))
        for n, (status, method, headers) in enumerate(cases(str(settings))):
            turns = [{"status": status, "headers": headers, "times": 5}]
            run = simulate(Scenario(method=method, turns=turns, jitter=False), policy)
            times = [send.at for send in run.sends]
            if run.state == "succeeded":  # a healthy call goes however often it is made
                times *= 5
            start, sent[:] = clock.now, []
            for before, at in zip([0, *times], times, strict=False):
                for second in (at - 0.01, at) if at > before else (at,):
                    clock.now = start + timedelta(seconds=second)
                    client.request(method, f"https://h{n}.example/")
            assert (sent, len(sent)) == (times, 5), (status, method, headers)


@pytest.mark.parametrize(
    ("preset", "status", "submissions", "state"),
    [
        ("webhook", 304, 7, "queued"),
        ("default", 304, 1, "succeeded"),
        ("default", 303, 1, "succeeded"),
    ],
)
def test_what_they_agree_on(preset, status, submissions, state):
    run = simulate(Scenario(phases=[{"status": status}]), preset)
    assert (run.submissions, run.state) == (submissions, state)
