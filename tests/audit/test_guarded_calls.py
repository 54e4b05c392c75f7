"""What a guard lets through and refuses shows wherever submissions do."""

from contextlib import suppress

import httpx
import pytest
from prometheus_client import CollectorRegistry
from web_client import read

from retryledger import Ledger, NotDue
from retryledger.metrics import collector
from retryledger.testing import VirtualClock

GOOD, BAD = "https://api.example/good", "https://down.example/bad"


def calls(ledger, bodies, mode="enforce"):
    """Five healthy calls, then a failing one for each body. Returns how many of those left."""
    failed = []

    def reply(request):
        failed.extend([request] * (request.url == BAD))
        return httpx.Response(503 if request.url == BAD else 200)

    with ledger.guard(httpx.Client(transport=httpx.MockTransport(reply)), mode=mode) as client:
        for _ in range(5):
            client.get(GOOD)
        for body in bodies:
            with suppress(NotDue):
                client.post(BAD, content=body)
    return len(failed)


def metric(ledger, name, **labels):
    registry = CollectorRegistry()
    registry.register(collector(ledger))
    return registry.get_sample_value(f"retryledger_{name}", labels)


def test_healthy_calls_are_submissions_and_refusals_are_counted_apart(db):
    with Ledger(db, clock=VirtualClock()) as ledger:
        sent = calls(ledger, ["same"] * 30)
        found = ledger.audit()
        assert 0 < sent < 30
        assert (found.submissions, found.imported, found.refused) == (5 + sent, 0, 30 - sent)
        assert {g.host: g.refused for g in ledger.audit(by="host").top} == {
            "api.example": 0,
            "down.example": 30 - sent,
        }
        assert ledger.audit(url=GOOD).refused == 0

        refusals = {"kind": "guard", "reason": "backoff", "mode": "enforce"}
        assert metric(ledger, "refusals_total", **refusals) == 30 - sent
        assert metric(ledger, "submissions_total", kind="guard", outcome="ok") == 5

        assert f"A guard refused {30 - sent} calls" in ledger.history(BAD).explanation
        assert "a guard let through (5 submissions)" in ledger.history(GOOD).explanation
        for path in ("/", f"/jobs/{ledger.job(BAD).id}"):
            assert f"its wait was not over now {30 - sent}" in read(ledger, path)
        healthy = ledger.audit(by="job", url=GOOD).top[0].job
        for text in (read(ledger, "/jobs", q="good"), read(ledger, f"/jobs/{healthy}")):
            assert "a guard" in text
            assert "imported" not in text


@pytest.mark.parametrize("mode", ["enforce", "observe"])
def test_an_endpoints_circuit_and_an_observing_guard_show(mode):
    with Ledger(":memory:", clock=VirtualClock()) as ledger:
        sent = calls(ledger, map(str, range(30)), mode)
        found = ledger.audit()
        if mode == "observe":
            assert (sent, found.refused, found.would_refuse > 0) == (30, 0, True)
            assert "observed only, so the calls went" in read(ledger)
        else:
            assert (found.refused, found.would_refuse) == (30 - sent, 0)
            assert metric(ledger, "open_circuits", scope="endpoint") == 1
            assert f"guarded calls to {BAD}" in read(ledger, "/circuits")
            assert "a guard's circuit is open for 1 URL" in read(ledger, "/hosts")
