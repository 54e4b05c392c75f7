import json
import signal
import socket
import sys

import httpx
import pytest
from processes import until
from web_client import fetch

from retryledger import InvalidInput, Ledger, RetryLedgerError
from retryledger.cli.serve import allowed_hosts
from retryledger.web import dashboard

TOKEN = "a-long-enough-token"
BEARER = {"Authorization": f"Bearer {TOKEN}"}
STRANGER = "192.0.2.7"  # only ever written into a request's scope


@pytest.fixture
def ledger():
    with Ledger(":memory:") as opened:
        yield opened


def status(app, host="localhost", **options):
    return fetch(
        app, "/jobs", headers={"Host": host} | options.pop("headers", {}), **options
    ).status_code


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:8400", "127.0.0.1:1", "[::1]:8400"])
def test_loopback_names_are_allowed(ledger, host):
    assert status(dashboard(ledger), host) == 200


@pytest.mark.parametrize(
    "host", ["", "evil.example", "localhost.evil.example", "localhost:80@evil.example", "[::1"]
)
def test_any_other_host_is_refused_even_with_the_token(ledger, host):
    assert status(dashboard(ledger), host) == 400
    assert status(dashboard(ledger, token=TOKEN), host, headers=BEARER) == 400


def test_named_hosts_replace_the_default(ledger):
    app = dashboard(ledger, allowed_hosts=["Ops.example:443", "*.corp.example", "2001:db8::1"])
    for host in ("ops.example", "a.corp.example:8443", "[2001:db8::1]"):
        assert status(app, host, peer=STRANGER) == 200
    for host in ("localhost", "evilcorp.example", "a.ops.example"):
        assert status(app, host) == 400
    assert status(dashboard(ledger, allowed_hosts="ops.example"), "o") == 400
    assert status(dashboard(ledger, allowed_hosts=["*"]), "any.example") == 200


def test_by_default_another_machine_is_refused_whatever_host_it_claims(ledger):
    assert status(dashboard(ledger), peer=STRANGER) == 403
    assert status(dashboard(ledger), peer="::ffff:127.0.0.1") == 200
    assert status(dashboard(ledger, token=TOKEN), peer=STRANGER, headers=BEARER) == 200


@pytest.mark.parametrize("path", ["/", "/metrics", "/elsewhere"])
@pytest.mark.parametrize(
    "offered", [b"", b"Bearer", b"Bearer a-long", b"Bearer \xff", b"Basic !a", b"Basic \xff", TOKEN]
)
def test_a_missing_or_wrong_token_is_challenged(ledger, path, offered):
    reply = fetch(dashboard(ledger, token=TOKEN), path, headers={"Authorization": offered})
    assert reply.status_code == 401
    assert reply.headers["www-authenticate"].startswith("Basic")


@pytest.mark.parametrize(
    "settings", [{"token": ""}, {"token": "abc\n"}, {"allowed_hosts": ["https://ops.example"]}]
)
def test_a_setting_that_could_never_work_is_refused(ledger, settings):
    with pytest.raises(InvalidInput):
        dashboard(ledger, **settings)


@pytest.mark.parametrize("method", ["POST", "PUT", "PATCH", "DELETE", "OPTIONS"])
def test_only_get_and_head_are_answered(ledger, method):
    assert status(dashboard(ledger), method=method) == 405
    assert status(dashboard(ledger), method="HEAD") == 200


@pytest.mark.parametrize("path", ["/", "/metrics", "/jobs?page=x", "/elsewhere"])
def test_every_reply_forbids_scripts_framing_and_caching(ledger, path):
    headers = fetch(dashboard(ledger), path).headers
    assert headers["content-security-policy"].startswith("default-src 'none'")
    assert "frame-ancestors 'none'" in headers["content-security-policy"]
    assert "unsafe" not in headers["content-security-policy"]
    assert (headers["cache-control"], headers["x-content-type-options"]) == ("no-store", "nosniff")


def test_a_missing_extra_is_named(ledger, monkeypatch):
    monkeypatch.setitem(sys.modules, "starlette", None)
    with pytest.raises(RetryLedgerError, match="`dashboard` extra"):
        dashboard(ledger)


@pytest.mark.parametrize("address", ["0.0.0.0", "::", "", "0", STRANGER, "localhost.example"])
def test_an_address_beyond_loopback_needs_a_token(address):
    with pytest.raises(InvalidInput, match="needs a token"):
        allowed_hosts(address, None, ["ops.example"])
    assert allowed_hosts(address, TOKEN, []) == ["*"]
    assert "*" not in allowed_hosts(address, TOKEN, ["ops.example"])


def test_serve_refuses_before_it_opens_or_binds_anything(quick_cli):
    # There is no ledger, so even without the refusal nothing would be bound.
    assert "needs a token" in quick_cli("serve", "--host", "0.0.0.0", expect=2).stderr
    assert "no ledger" in quick_cli("serve", expect=2).stderr


def test_a_port_in_use_is_one_message(quick_cli):
    Ledger(quick_cli.db).close()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert "cannot listen" in quick_cli("serve", "--port", port, expect=2).stderr
        assert (
            "cannot serve" in quick_cli("work", "--once", "--metrics-port", port, expect=2).stderr
        )


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_serve_shows_a_live_store_on_loopback_and_stops_cleanly(cli, stop):
    Ledger(cli.db).close()
    cli.env["RETRYLEDGER_TOKEN"] = TOKEN
    process = cli.start("serve", "--port", 0, "--json")
    until(lambda: process.log.read_text().endswith("\n"))
    url = json.loads(process.log.read_text())["url"]
    assert url.startswith("http://127.0.0.1:")
    cli("enqueue", "https://a.example/late")
    with httpx.Client(base_url=url, trust_env=False) as client:
        assert client.get("jobs").status_code == 401
        assert client.get("jobs", headers=BEARER | {"Host": "evil.example"}).status_code == 400
        assert "https://a.example/late" in client.get("jobs?q=late", headers=BEARER).text
    process.send_signal(stop)
    assert process.wait(60) == 0
    assert json.loads(process.log.read_text()) == {"url": url}
