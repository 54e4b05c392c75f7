"""What a server says about coming back, and failures that are not the server's."""

from email.utils import format_datetime

import pytest
from driving import DAY, HOUR, START, STEADY, Driver

from retryledger import Policy
from retryledger.domain import Outcome, Reply, State, claim, create, outcome_of, record
from retryledger.domain.server_hints import signals
from retryledger.domain.time import after, iso

LATER = after(START, 900)
UNIX = str(int(LATER.timestamp()))
# Each says "in 15 minutes".
FORMS = {
    "GitHub, primary": (403, {"x-ratelimit-remaining": "0", "x-ratelimit-reset": UNIX}),
    "GitHub, secondary": (403, {"retry-after": "900", "x-ratelimit-remaining": "40"}),
    "X": (429, {"x-rate-limit-remaining": "0", "x-rate-limit-reset": UNIX}),
    "Unix milliseconds": (429, {"x-ratelimit-reset": f"{UNIX}000"}),
    "OpenAI": (
        429,
        {
            "x-ratelimit-remaining-requests": "0",
            "x-ratelimit-reset-requests": "15m0s",
            "x-ratelimit-remaining-tokens": "150",
            "x-ratelimit-reset-tokens": "12ms",
        },
    ),
    "OpenAI, too few tokens": (
        429,
        {
            "x-ratelimit-remaining-requests": "99",
            "x-ratelimit-reset-requests": "7h",
            "x-ratelimit-remaining-tokens": "150",
            "x-ratelimit-reset-tokens": "14m59.5s",
        },
    ),
    "milliseconds": (429, {"retry-after-ms": "900000"}),
    "Anthropic": (
        429,
        {
            "anthropic-ratelimit-requests-remaining": "0",
            "anthropic-ratelimit-requests-reset": iso(LATER),
        },
    ),
    "Anthropic, overloaded": (529, {"retry-after": "900"}),
    "Discord": (
        429,
        {
            "x-ratelimit-remaining": "0",
            "x-ratelimit-reset-after": "899.2",
            "x-ratelimit-reset": "1",
        },
    ),
    "IETF": (429, {"ratelimit": '"hour";r=0;t=900, "day";r=7;t=80000'}),
    "IETF, one header": (429, {"ratelimit": "limit=100, remaining=0, reset=900"}),
    "IETF, three headers": (503, {"ratelimit-remaining": "0", "ratelimit-reset": "900"}),
    "Retry-After wins": (429, {"retry-after": "900", "ratelimit": '"day";r=0;t=80000'}),
    "Retry-After, twice": (429, {"retry-after": "60, 900"}),
    "Retry-After, ISO": (429, {"retry-after": iso(LATER)}),
    "Retry-After, Unix": (429, {"retry-after": UNIX}),
    "a server whose clock is behind": (
        503,
        {
            "date": format_datetime(after(START, -HOUR), usegmt=True),
            "retry-after": format_datetime(after(LATER, -HOUR), usegmt=True),
        },
    ),
}
LOCAL = Reply(outcome=Outcome.CONNECTION, unsent="local")
STALE = Reply(outcome=Outcome.CONNECTION, unsent="stale")


def answer(status, headers):
    return Reply(
        outcome=outcome_of(status), status=status, **signals(status, headers, START)._asdict()
    )


@pytest.mark.parametrize(("status", "headers"), FORMS.values(), ids=FORMS)
def test_each_form_of_come_back_later_defers_until_then(status, headers):
    job = Driver()
    assert job.send(answer(status, headers)).status == "deferred"
    assert (job.waits, job.job.failures) == (900, 0)


@pytest.mark.parametrize(
    ("status", "headers", "decision"),
    [
        (403, {"x-ratelimit-remaining": "41", "x-ratelimit-reset": UNIX}, "failed"),
        (404, {"x-ratelimit-remaining": "0", "x-ratelimit-reset": UNIX}, "failed"),
        (200, {"x-ratelimit-remaining": "0", "x-ratelimit-reset": UNIX}, "succeeded"),
        (
            429,
            {"x-ratelimit-remaining-requests": "-1", "x-ratelimit-reset-requests": "0"},
            "retry_scheduled",
        ),
        (429, {"x-ratelimit-reset": "soon", "date": "today"}, "retry_scheduled"),
        (500, {"x-should-retry": "false"}, "failed"),
        (409, {"x-should-retry": "false"}, "failed"),
        (400, {"x-should-retry": "true"}, "retry_scheduled"),
    ],
)
def test_headers_that_ask_for_no_wait(status, headers, decision):
    assert Driver().send(answer(status, headers)).status == decision


def test_a_wait_on_an_ordinary_failure_uses_an_attempt_but_is_not_cut_short():
    job = Driver()
    job.send(502, 900)
    assert (job.waits, job.job.failures) == (900, 1)


@pytest.mark.parametrize("preset", ["rapidload", "source-monitor"])
@pytest.mark.parametrize("form", ["GitHub, primary", "OpenAI", "Anthropic, overloaded"])
def test_the_published_presets_keep_their_own_rules(preset, form):
    status, headers = FORMS[form]
    told, untold = Driver(preset), Driver(preset)
    told.send(answer(status, headers))
    untold.send(status)
    assert (told.job.state, told.job.run_at) == (untold.job.state, untold.job.run_at)


def test_jobs_that_get_one_retry_after_are_spread_and_none_is_early():
    waits = []
    for number in range(40):
        job = claim(create(f"https://api.example/{number}", START).job, START, Policy()).job
        job = record(job, job.claim.token, answer(429, {"retry-after": "900"}), START, Policy()).job
        waits.append((job.run_at - START).total_seconds())
    assert 900 <= min(waits) < 920
    assert 970 < max(waits) <= 990
    assert len({round(wait) for wait in waits}) > 25


def test_polls_come_when_the_server_says():
    job = Driver()
    pending = Reply(outcome=Outcome.PENDING, status=202, retry_after=30)
    job.send(pending)
    assert job.waits == 30
    job.send(pending.model_copy(update={"retry_after": 2 * HOUR}))
    assert job.waits == 2 * HOUR
    assert job.send(200).status == "succeeded"


def test_a_410_ends_a_schedule_until_someone_asks_again():
    job = Driver(Policy.of(STEADY, every="2h"))
    job.send(404)
    assert job.waits == 2 * HOUR
    job.send(410)
    job.wait(DAY)
    job.advance()
    assert job.job.run_at is None
    job.ask("explicit")
    job.send(200)
    assert job.waits == 2 * HOUR


def test_a_304_leaves_the_earlier_body_as_the_result():
    job = Driver()
    job.send(Reply(outcome=Outcome.OK, status=200, result="full"))
    job.ask("explicit")
    job.send(Reply(outcome=Outcome.OK, status=304, result="empty"))
    assert job.job.result == "full"


def test_the_key_changes_after_remote_failure_and_after_no_other_failure():
    job = Driver()
    first = job.job.idempotency_key
    job.send(500)
    assert job.job.idempotency_key == first
    job.send("pending")
    job.send("remote_failed")
    assert job.job.idempotency_key != first


@pytest.mark.parametrize("policy", ["default", "rapidload", "source-monitor"])
def test_a_fault_of_our_own_machine_never_uses_an_attempt(policy):
    job = Driver(policy)
    for _ in range(30):
        job.send(LOCAL)
        assert job.waits >= 1
    assert (job.job.failures, job.job.lifetime, job.job.submissions) == (0, 0, 30)
    assert job.send(200).status == "succeeded"


def test_free_resends_stay_within_the_budget():
    job = Driver(Policy.of(STEADY, budget=5))
    for _ in range(6):
        job.send(LOCAL)
    assert (job.claims[5] - job.claims[0]).total_seconds() == DAY


def test_a_stale_connection_is_free_only_a_few_times_in_a_row():
    job = Driver()
    while job.job.state != State.FAILED:
        job.send(STALE)
    assert (job.job.submissions, job.job.failures) == (9, 3)
    assert job.claims[:3] == [START] * 3


def test_the_webhook_preset_retries_every_failure_but_410_for_days():
    job = Driver(Policy.of("webhook", jitter=0))
    for status in (404, 401, 403, 400, 500, 301, 422, 429, 502, 404):
        job.send(status)
    assert job.job.state == State.FAILED
    assert (job.claims[-1] - START).total_seconds() == 75 * HOUR + 35 * 60 + 5
    assert Driver("webhook").send(410).status == "failed"
    assert Policy.of("webhook", base_delay=7).backoff(1) == 7
