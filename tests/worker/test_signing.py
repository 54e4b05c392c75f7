"""Signed webhooks, as the standardwebhooks package verifies them."""

import base64
from datetime import UTC, datetime, timedelta

import pytest
import time_machine
from sending import Live, answering, in_turn, redirecting
from standardwebhooks import Webhook, WebhookVerificationError

from retryledger import InvalidInput
from retryledger.testing import VirtualClock

OLD, NEW = ("whsec_" + base64.b64encode(bytes([n]) * 32).decode() for n in (1, 2))
EVENT = {"type": "order.paid", "data": {"name": "Zoë"}}


def accepted(seen, secret, at):
    with time_machine.travel(at):
        try:
            return Webhook(secret).verify(seen.body, dict(seen.headers))
        except WebhookVerificationError:
            return None


def test_each_attempt_is_signed_anew_under_one_id(server):
    server.routes["a"] = in_turn(*[answering(500)] * 3, answering())
    with Live(policy="webhook", sign=NEW, once=True) as live:
        job = live.send(server.url("/a"), json=EVENT)
        live.ledger.retry(job)
        live.run()
        times = [exchange.at for exchange in live.ledger.exchanges(job)]
        live.send(server.url("/a"), json=EVENT)
    *same, second = server.seen
    assert [accepted(seen, NEW, at) for seen, at in zip(same, times, strict=True)] == [EVENT] * 5
    assert accepted(same[0], NEW, times[-1]) is accepted(same[0], OLD, times[0]) is None
    (id,) = {seen.headers["webhook-id"] for seen in same}
    assert ("." in id, id == second.headers["webhook-id"]) == (False, False)


async def both(job):
    return [NEW, OLD, None]


@pytest.mark.parametrize("sign", [[NEW, OLD], "${SECRETS}", ["${NEW}", OLD.rstrip("=")], both])
def test_during_a_rotation_either_secret_verifies(server, monkeypatch, sign):
    monkeypatch.setenv("SECRETS", f"{NEW} {OLD}\n")
    monkeypatch.setenv("NEW", NEW)
    with Live(sign=sign, body={"wrapped": "{body}"}) as live:
        live.send(server.url(), body="text", headers={"Webhook-Id": "evt_7"})
        (seen,) = server.seen
        assert [accepted(seen, it, live.clock.now) for it in (OLD, NEW)] == [
            {"wrapped": "text"}
        ] * 2
    assert seen.headers["webhook-id"] == "evt_7"


def test_each_endpoint_has_its_own_secret_and_one_that_is_gone_costs_only_its_job(server):
    secrets = {"ann": OLD, "bob": NEW}
    clock = VirtualClock(datetime.now(UTC))
    with Live(sign=lambda job: secrets[job.tag], clock=clock) as live:
        gone = live.ledger.enqueue(server.url("/cy"), json=EVENT, tag="cy").job
        for name in secrets:
            live.send(server.url(f"/{name}"), hours=0, json=EVENT, tag=name)
        assert [accepted(seen, secrets[seen.path[1:]], clock.now) for seen in server.seen] == [
            EVENT
        ] * 2
        assert live.ledger.job(gone).failures == 0
        live.run(6)
        gone = live.ledger.job(gone)
    assert (gone.state, gone.last_reply.detail) == ("failed", "`sign` failed: KeyError: 'cy'")
    assert len(server.seen) == 2


@pytest.mark.parametrize("sign", ["whsec_not*base64", "whsec_", "whsk_AAAA", "", [], "${UNSET}"])
def test_a_bad_secret_is_refused_before_any_claim_and_is_not_quoted(server, sign):
    with pytest.raises(InvalidInput, match=r"secret|UNSET") as refusal, Live(sign=sign) as live:
        live.send(server.url())
    assert ("not*base64" in str(refusal.value), server.seen) == (False, [])


@pytest.mark.parametrize("status", [301, 303, 304, 400, 401, 404, 500])
def test_the_webhook_preset_retries_all_but_2xx_and_410_on_the_specifications_schedule(
    server, status
):
    server.routes["a"] = redirecting(status, "/b")
    with Live(policy={"preset": "webhook", "jitter": 0}) as live:
        job = live.send(server.url("/a"), hours=100, json=EVENT)
        first, *_, last = live.ledger.exchanges(job)
    assert (job.state, server.counts()) == ("failed", {"/a": 10})
    assert last.at - first.at == timedelta(hours=75, minutes=35, seconds=5)


def test_the_webhook_preset_stops_at_410(server):
    server.routes["a"] = 410
    with Live(policy="webhook") as live:
        assert (live.send(server.url("/a"), json=EVENT).state, len(server.seen)) == ("failed", 1)
