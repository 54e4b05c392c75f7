"""What `--for` prints, run with the real library against the stand-in."""

import time
from itertools import pairwise

import aiohttp
import celery
import pytest
import requests
from celery.contrib.testing.worker import start_worker
from requests.adapters import HTTPAdapter

from retryledger import Scenario
from retryledger.testing import reproduce

WAITS = [300, 600, 1200, 1800, 1800]
LONGER_OUTAGE = Scenario(phases=[{"status": 503}, {"at": 5000, "status": 200}])


def with_tenacity(policy):
    return policy(lambda url: requests.post(url).raise_for_status())


def with_async_tenacity(policy):
    @policy
    async def send(url):
        async with aiohttp.ClientSession(raise_for_status=True) as session:
            await session.post(url)

    return send


def with_urllib3(policy):
    def send(url):
        with requests.Session() as session:
            session.mount("http://", HTTPAdapter(max_retries=policy))
            session.post(url).raise_for_status()

    return send


def with_celery(policy):
    """A real worker, since an eager task ignores its countdown."""

    def send(url):
        app = celery.Celery(broker="memory://", backend="cache+memory://", set_as_current=False)
        app.conf.broker_transport_options = {"polling_interval": 10}
        app.conf.worker_hijack_root_logger = False

        @app.task(shared=False, **policy)
        def post(url):
            requests.post(url).raise_for_status()

        with start_worker(app, pool="solo", perform_ping_check=False):
            result = post.delay(url)
            while not result.ready():
                time.sleep(100)

    return send


CLIENTS = [
    ("tenacity", with_tenacity),
    ("tenacity", with_async_tenacity),
    ("urllib3", with_urllib3),
    ("celery", with_celery),
]


@pytest.fixture(scope="module")
def printed():
    """The code for each library, since the search need not run for every test."""
    return {}


@pytest.fixture
def pasted(outage_log, command, printed):
    def paste(library):
        if library not in printed:
            printed[library] = command("recommend", outage_log, "--for", library)
        names = {}
        exec(printed[library], names)
        return names["retry_policy"]

    return paste


@pytest.mark.parametrize(("library", "client"), CLIENTS)
def test_the_library_keeps_the_recommended_schedule(pasted, library, client):
    send = client(pasted(library))
    run = reproduce("down", send)
    assert (run.submissions, run.ended, run.patterns) == (6, "finished", ())
    for (earlier, later), wait in zip(pairwise(run.requests), WAITS, strict=True):
        assert wait <= later.at - earlier.at + 0.01 <= wait * 1.25 + 20
    assert reproduce(LONGER_OUTAGE, send).succeeded


@pytest.mark.parametrize(("library", "client"), CLIENTS[:3])
def test_it_obeys_retry_after_and_gives_up_on_a_404(pasted, library, client):
    turns = [{"status": 429, "retry_after": 4000}, {"outcome": "connection"}, {"status": 404}]
    run = reproduce(Scenario(turns=turns), client(pasted(library)))
    assert (run.submissions, run.ended) == (3, "finished")
    assert 4000 <= run.requests[1].at <= 4500


@pytest.mark.parametrize(("library", "client"), CLIENTS[:3])
def test_a_short_retry_after_does_not_use_up_the_attempts_early(pasted, library, client):
    limited = Scenario(phases=[{"status": 429, "retry_after": 5}, {"at": 1800, "status": 200}])
    run = reproduce(limited, client(pasted(library)))
    assert (run.submissions, run.succeeded) == (4, True)


def test_sidekiq_counts_retries_from_zero(outage_log, command):
    text = command("recommend", outage_log, "--for", "sidekiq")
    assert "sidekiq_options retry: 5\n" in text
    assert "[300 * 2**count, 1800].min" in text
    assert "# What sidekiq cannot express:\n# - Retry-After" in text
