"""The examples run, and say what their pages claim."""

import ast
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from fastapi.testclient import TestClient
from processes import until

EXAMPLES = Path(__file__).parents[2] / "examples"


def output_of(script, folder):
    done = subprocess.run(
        [sys.executable, EXAMPLES / script], cwd=folder, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_rapidload_loops_in_simulation_and_is_capped_live(tmp_path):
    output = output_of("rapidload/run.py", tmp_path)
    assert "rapidload-legacy: 1,440 submissions" in output
    assert "default: 3 submissions" in output
    assert [line.split() for line in output.splitlines() if "shop.example" in line] == [
        ["https://shop.example/ready", "succeeded", "ok", "1"],
        ["https://shop.example/slow", "succeeded", "ok", "1"],
        ["https://shop.example/warned", "succeeded", "degraded", "1"],
        ["https://shop.example/broken", "failed", "remote_failed", "3"],
        ["https://shop.example/invalid", "failed", "http_4xx", "1"],
        ["https://shop.example/limited", "failed", "unexpected", "3"],
    ]
    assert "The server counted 10 submissions; the audit has 10" in output


def test_the_feed_monitor_fetches_repeatedly_and_follows_each_new_item_once(tmp_path):
    rows = {
        words[0]: words[1:]
        for words in map(str.split, output_of("feeds/run.py", tmp_path).splitlines())
        if words and words[0].startswith("/")
    }
    assert int(rows["/healthy.xml"][0]) >= 3
    assert int(rows["/flaky.xml"][0]) >= 3
    assert rows["/blocked.xml"] == ["2", "deferred", "blocked"]
    assert rows["/malformed.xml"] == ["2", "deferred", "parsing"]
    items = [row for path, row in rows.items() if path.startswith("/items/")]
    assert len(items) >= 5
    assert all(row == ["1", "succeeded", "ok"] for row in items)


def test_the_fastapi_service_delivers_a_webhook(tmp_path, server, monkeypatch):
    monkeypatch.setenv("RETRYLEDGER_DB", str(tmp_path / "ledger.db"))
    example = runpy.run_path(str(EXAMPLES / "fastapi_service.py"))
    hook = {"url": server.url("/hook"), "event": {"order": 7}}
    with TestClient(example["app"]) as client:
        assert "not a public address" in client.post("/webhooks", json=hook).json()["detail"]
    with TestClient(example["create_app"](public_only=False)) as client:
        id = client.post("/webhooks", json=hook).json()["id"]
        until(lambda: client.get(f"/webhooks/{id}").json()["state"] == "succeeded")
        assert client.get(f"/webhooks/{'0' * 32}").status_code == 404
    assert [seen.body for seen in server.seen] == [b'{"order":7}']


def test_the_bare_domain_runs_a_job_to_its_end(tmp_path):
    last = output_of("bare_domain.py", tmp_path).splitlines()[-2:]
    assert last == ["  00:04 succeeded", "Succeeded."]


@pytest.mark.parametrize("path", sorted(EXAMPLES.rglob("*.py")), ids=lambda path: path.name)
def test_examples_use_only_the_public_api(path):
    modules = {
        n.module for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.ImportFrom)
    }
    public = {"retryledger", *(f"retryledger.{name}" for name in ("domain", "handlers", "testing"))}
    assert {name for name in modules if name.startswith("retryledger")} <= public
