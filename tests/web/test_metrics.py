import re
from pathlib import Path

import httpx
import web_stores
from processes import finish, until
from prometheus_client import CollectorRegistry, Counter, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from web_client import fetch

from retryledger import AsyncLedger, Ledger, Policy
from retryledger.domain.commands.send import claim
from retryledger.metrics import collector
from retryledger.testing import Harness
from retryledger.web import dashboard

MANUAL = Path(__file__).parents[2] / "docs/reference/dashboard.md"


def parsed(text):
    """Each sample by its name and its labels' values, which come in the labels' order."""
    return {
        (s.name.removeprefix("retryledger_"), *(s.labels[k] for k in sorted(s.labels))): s.value
        for family in text_string_to_metric_families(text)
        for s in family.samples
    }


def scrape(ledger):
    registry = CollectorRegistry()
    registry.register(collector(ledger))
    return parsed(generate_latest(registry).decode())


def test_the_metrics_tell_what_happened(shared_db):
    with web_stores.busy(shared_db) as harness:
        found = scrape(harness.ledger)
        lag = (harness.clock.now - harness.ledger.job(web_stores.DOWN).due_at).total_seconds()
        assert parsed(fetch(dashboard(harness.ledger), "/metrics").text) == found
    assert {key: value for key, value in found.items() if value} == {
        ("submissions_total", "eager", "http_5xx"): 24,
        ("submissions_total", "feed", "timeout"): 3,
        ("submissions_total", "default", "http_5xx"): 2,
        ("submissions_total", "default", "http_4xx"): 1,
        ("submissions_total", "default", "http_429"): 1,
        ("submissions_total", "default", "ok"): 1,
        ("claims_total", "eager"): 24,
        ("claims_total", "feed"): 3,
        ("claims_total", "default"): 5,
        ("deferrals_total", "eager", "budget"): 1,
        ("deferrals_total", "feed", "circuit"): 1,
        ("deferrals_total", "default", "retry_after"): 1,
        ("jobs", "eager", "deferred"): 1,
        ("jobs", "feed", "deferred"): 1,
        **{("jobs", "default", s): 1 for s in ("queued", "deferred", "succeeded", "failed")},
        ("queue_lag_seconds", "default"): lag,
        ("open_circuits", "job"): 1,
        ("open_circuits", "host"): 1,
        ("guard_mode", "enforce"): 1,
        ("store_up",): 1,
    }


def test_a_circuit_whose_time_is_up_is_not_open(busy):
    busy.clock.advance("1d")
    found = scrape(busy.ledger)
    assert found["open_circuits", "job"] == found["open_circuits", "host"] == 0


def test_a_dead_workers_claim_is_counted_as_expired():
    with Harness() as harness:
        job = harness.ledger.enqueue("https://a.example/").job
        harness.ledger._store.write(lambda t: t.append(claim(job, t.now, Policy())))
        harness.run("11m")
        assert scrape(harness.ledger)["expired_claims_total", "default"] == 1


def test_series_start_at_zero_and_neither_urls_nor_logs_add_any(tmp_path):
    with Harness([500, 200], db=tmp_path / "l.db") as harness:
        empty = scrape(harness.ledger)
        web_stores.import_log(web_stores.INCIDENT, tmp_path / "l.db")
        assert scrape(harness.ledger) == empty
        harness.ledger.enqueue_many(f"https://h{n}.example/{n}" for n in range(30))
        harness.run("1h")
        assert scrape(harness.ledger).keys() == empty.keys()


def test_an_unavailable_store_leaves_the_applications_metrics_alone(tmp_path):
    registry = CollectorRegistry(auto_describe=True)
    Counter("orders", "Orders taken.", registry=registry).inc()
    registry.register(collector(AsyncLedger(tmp_path / "missing.db", create=False)))
    found = parsed(generate_latest(registry).decode())
    assert found["orders_total",] == 1
    assert {key: value for key, value in found.items() if "orders" not in key[0]} == {
        ("store_up",): 0
    }


def test_a_worker_serves_them_on_loopback(cli, server):
    cli("enqueue", server.url("/a"))
    worker = cli.start("work", "--metrics-port", 0)
    url = until(lambda: re.search(r"http://127\.0\.0\.1:\d+/metrics", worker.log.read_text()))[0]
    with httpx.Client(trust_env=False) as client:
        until(lambda: parsed(client.get(url).text)["submissions_total", "default", "ok"] == 1)
    worker.terminate()
    finish(worker)


def test_an_address_without_a_port_is_refused(quick_cli):
    assert "--metrics-port" in quick_cli("work", "--metrics-host", "127.0.0.1", expect=2).stderr


def test_the_manual_names_exactly_the_metrics_there_are():
    with Ledger(":memory:") as ledger:
        names = {key[0] for key in scrape(ledger)}
    assert set(re.findall(r"\bretryledger_([a-z_]+)", MANUAL.read_text())) == names
