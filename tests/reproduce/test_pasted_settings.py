"""What `--for` prints, run with the real library against the stand-in."""

import time
import urllib.request
from datetime import UTC, datetime
from email.utils import formatdate
from itertools import pairwise

import aiohttp
import boto3
import botocore.config
import celery
import httpx
import openai
import pytest
import requests
import stripe
import urllib3
from requests.adapters import HTTPAdapter

from retryledger import Scenario
from retryledger.testing import reproduce

WAITS = [300, 600, 1200, 1800, 1800]
LONGER_OUTAGE = Scenario(phases=[{"status": 503}, {"at": 5000, "status": 200}])
AWS = boto3.Session("made-up", "made-up", region_name="eu-west-1")
ONE_TRY = botocore.config.Config(retries={"total_max_attempts": 1})


def tenacity_requests(policy):
    return policy(lambda url: requests.post(url).raise_for_status())


def tenacity_httpx(policy):
    return policy(lambda url: httpx.post(url, verify=False).raise_for_status())


def tenacity_urllib(policy):
    return policy(lambda url: urllib.request.urlopen(url).close())


def tenacity_aiohttp(policy):
    @policy
    async def send(url):
        async with aiohttp.ClientSession(raise_for_status=True) as session:
            await session.post(url)

    return send


def tenacity_openai(policy):
    def send(url):
        with openai.OpenAI(base_url=url, api_key="made-up", max_retries=0) as sdk:
            policy(sdk.models.list)()

    return send


def tenacity_boto3(policy):
    def send(url):
        policy(AWS.client("dynamodb", endpoint_url=url, config=ONE_TRY).list_tables)()

    return send


def tenacity_stripe(policy):
    def send(url):
        sdk = stripe.StripeClient("made-up", base_addresses={"api": url}, max_network_retries=0)
        policy(sdk.v1.balance.retrieve)()

    return send


def urllib3_requests(policy):
    def send(url):
        with requests.Session() as session:
            session.mount("http://", HTTPAdapter(max_retries=policy))
            session.post(url)

    return send


def urllib3_pool(policy):
    return lambda url: urllib3.PoolManager(retries=policy).request("POST", url)


CLIENTS = [
    *(tenacity_requests, tenacity_httpx, tenacity_urllib, tenacity_aiohttp),
    *(tenacity_openai, tenacity_boto3, tenacity_stripe, urllib3_requests, urllib3_pool),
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
        return defined_in(printed[library])

    return paste


@pytest.fixture
def send(pasted, client):
    return client(pasted(client.__name__.partition("_")[0]))


def defined_in(code):
    names = {}
    exec(code, names)
    return names["retry_policy"]


def gaps(run):
    return [later.at - earlier.at + 0.01 for earlier, later in pairwise(run.requests)]


@pytest.mark.parametrize("client", CLIENTS)
def test_the_library_keeps_the_recommended_schedule(send):
    run = reproduce("down", send)
    assert (run.submissions, run.ended, run.patterns) == (6, "finished", ())
    for gap, wait in zip(gaps(run), WAITS, strict=True):
        assert wait <= gap <= wait * 1.25 + 20
    assert reproduce(LONGER_OUTAGE, send).succeeded


@pytest.mark.parametrize("client", CLIENTS)
def test_it_obeys_retry_after_and_gives_up_on_a_404(send):
    turns = [{"status": 429, "retry_after": 4000}, {"outcome": "connection"}, {"status": 404}]
    run = reproduce(Scenario(turns=turns), send)
    assert (run.submissions, run.ended) == (3, "finished")
    assert 4000 <= run.requests[1].at <= 4500


@pytest.mark.parametrize("client", CLIENTS)
def test_healthy_replies_and_redirects_cost_no_wait(send):
    turns = [{"status": 302, "headers": {"Location": "/moved"}}, {"status": 200}]
    for scenario in (Scenario(turns=turns), Scenario(turns=turns[1:])):
        run = reproduce(scenario, send, max=2)
        assert (run.ended, run.seconds < 100) == ("finished", True)


@pytest.mark.parametrize("client", [tenacity_requests, tenacity_boto3, urllib3_pool])
@pytest.mark.parametrize(
    ("spelling", "wait"),
    [
        (lambda now: "43200", 43_200),
        (lambda now: "4000.5", 4000),
        (lambda now: formatdate(now + 43_200, usegmt=True), 43_200),
        (lambda now: time.asctime(time.gmtime(now + 43_200)), 43_200),
        (lambda now: datetime.fromtimestamp(now + 43_200, UTC).isoformat(), 43_200),
        (lambda now: str(round(now + 43_200)), 43_200),
        (lambda now: formatdate(now - 60, usegmt=True), 300),
        *((lambda now, text=text: text, 300) for text in ("1.5", "0", "-1", "soon", "nan", "")),
        (lambda now: "9" * 400, 86_400),
    ],
)
def test_each_spelling_of_retry_after(send, spelling, wait):
    limited = {"status": 429, "headers": {"Retry-After": spelling(time.time())}}
    run = reproduce(Scenario(turns=[limited, {"status": 200}], duration="2d"), send)
    assert (run.submissions, run.succeeded) == (2, True)
    assert wait - 60 <= run.requests[1].at <= wait * 1.1 + 60


@pytest.mark.parametrize("client", [tenacity_boto3])
@pytest.mark.parametrize(
    ("code", "tries"), [("ThrottlingException", 6), ("ValidationException", 1)]
)
def test_an_aws_400_is_retried_only_if_it_throttles(send, code, tries):
    refused = Scenario(phases=[{"status": 400, "body": {"__type": code}}])
    assert reproduce(refused, send).submissions == tries


def test_tenacity_does_not_retry_a_bug(pasted):
    run = reproduce("down", pasted("tenacity")(lambda url: requests.get(url).json()["missing"]))
    assert (run.submissions, type(run.error)) == (1, KeyError)


def test_urllib3_with_few_retries_follows_as_many_redirects_as_by_default(log, command):
    path = log((60 * n, "/orders/1", 500) for n in range(100))
    send = urllib3_pool(defined_in(command("recommend", path, "--for", "urllib3")))
    hops = [{"status": 307, "headers": {"Location": "/moved"}, "times": 3}, {"status": 200}]
    assert reproduce(Scenario(turns=hops), send).succeeded
    assert reproduce("down", send).submissions == 3


def test_celery_outlasts_the_outage_with_waits_that_its_brokers_can_keep(pasted):
    app = celery.Celery(set_as_current=False)

    class Waiting(app.Task):
        def on_retry(self, error, task_id, args, kwargs, info):
            time.sleep(info.exception.exc.when)

    @app.task(shared=False, base=Waiting, **pasted("celery"))
    def post(url):
        requests.post(url).raise_for_status()

    run = reproduce("down", lambda url: post.apply([url]))
    assert [round(gap, -2) for gap in gaps(run)] == [300, 600, 1200, 1200, 1200, 1200]
    assert reproduce(LONGER_OUTAGE, lambda url: post.apply([url])).succeeded


def test_celery_names_the_broker_s_settings_when_a_quota_needs_longer_waits(outage_log, command):
    code = command("recommend", outage_log, "--for", "celery", "--quota", "3/24h")
    assert defined_in(code)["retry_backoff_max"] > 1800
    assert "visibility_timeout" in code
    assert "consumer_timeout" in code


def test_sidekiq_counts_retries_from_zero(outage_log, command):
    text = command("recommend", outage_log, "--for", "sidekiq")
    assert "sidekiq_options retry: 5\n" in text
    assert "[300 * 2**count, 1800].min" in text
    assert "# What sidekiq cannot express:\n# - Retry-After" in text
