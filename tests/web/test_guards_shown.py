"""What a guard lets through and holds shows in the audit, the views, the metrics and the pages."""

import httpx
import web_stores
from audit_command import audit
from prometheus_client import CollectorRegistry
from web_client import read

from retryledger import Ledger
from retryledger.metrics import collector
from retryledger.testing import VirtualClock

GOOD, BAD = "https://api.example/good", "https://down.example/bad"


def calls(ledger, clock, mode="enforce"):
    """Five healthy calls, and then one whose server asks for a wait. Returns how many left."""
    sent = []

    def reply(request):
        sent.append(request)
        is_down = request.url == BAD and len(sent) < 30
        return (
            httpx.Response(503, headers={"Retry-After": "600"}) if is_down else httpx.Response(200)
        )

    with ledger.guard(httpx.Client(transport=httpx.MockTransport(reply)), mode=mode) as client:
        for _ in range(5):
            client.get(GOOD)
        for _ in range(30):
            clock.advance("5s")
            if client.post(BAD, content="same").is_success:
                break
    return len(sent)


def metric(ledger, name, **labels):
    registry = CollectorRegistry()
    registry.register(collector(ledger))
    samples = (sample for family in registry.collect() for sample in family.samples)
    return sum(
        sample.value
        for sample in samples
        if sample.name == f"retryledger_{name}" and labels.items() <= sample.labels.items()
    )


def test_healthy_calls_are_submissions_and_refusals_are_counted_apart(shared_db):
    with Ledger(shared_db, clock=(clock := VirtualClock())) as ledger:
        sent = calls(ledger, clock)
        found, held = ledger.audit(), 35 - sent
        assert (found.submissions, found.imported, found.refused) == (sent, 0, held)
        assert held > 10
        refused = {group.host: group.refused for group in ledger.audit(by="host").top}
        assert refused == {"api.example": 0, "down.example": held}
        assert ledger.audit(url=GOOD).refused == 0
        assert metric(ledger, "refusals_total", kind="guard", mode="enforce") == held
        assert metric(ledger, "submissions_total", kind="guard", outcome="ok") == 5

        site = ledger.job(BAD).site
        assert ledger.audit(site=site).refused == held
        for path in ("/", f"/jobs/{ledger.job(BAD).id}"):
            text = read(ledger, path)
            assert f"{site} calling {BAD} The server had asked it to wait" in text
        assert "Guard mode enforce" in read(ledger)
        assert f"guarded at {site}" in read(ledger, "/jobs")
        healthy = ledger.audit(by="job", url=GOOD).top[0].job
        for text in (read(ledger, "/jobs", q="good"), read(ledger, f"/jobs/{healthy}")):
            assert "a guard" in text
            assert "imported" not in text

        with web_stores.connected(shared_db) as sql:
            for query in (
                "count(*) FROM rl_view_submissions",
                "sum(submissions) FROM rl_view_daily",
            ):
                assert sql.execute(f"SELECT {query}").fetchone() == (sent,)


def test_an_observing_guard_tells_how_many_held_calls_then_succeeded(tmp_path):
    with Ledger(tmp_path / "l.db", clock=(clock := VirtualClock())) as ledger:
        assert calls(ledger, clock, "observe") == 30
        found = ledger.audit()
        assert (found.refused, found.would_refuse_succeeded) == (0, 1)
        assert metric(ledger, "refusals_total", mode="observe") == found.would_refuse > 10
        assert metric(ledger, "observed_successes_total") == 1
        assert "observed only, so the calls went, and 1 succeeded" in read(ledger)
    printed = audit(tmp_path / "l.db").stdout
    assert f"would have held {found.would_refuse} of them, of which 1 then succeeded" in printed
