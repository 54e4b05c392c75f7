"""What a request carries for its job: its tenant's login, and the trace that enqueued it."""

from itertools import count

import httpx
import pytest
from aiohttp import web
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from sending import Live, answering, in_turn, redirecting


def logins(server):
    return [seen.headers.get("authorization") for seen in server.seen]


def test_each_request_asks_for_its_tenants_token_and_no_token_is_stored(server):
    async def quote_it(request):
        return web.Response(status=500, text=request.headers["authorization"].split()[1])

    numbers = count(1)
    server.routes["a"] = in_turn(quote_it, redirecting(202, "/status"))
    with Live(auth=lambda job: f"{job.tag}-token-{next(numbers)}", poll="location") as live:
        job = live.send(server.url("/a"), tag="ann", json={})
        live.send(server.url("/b"), tag="bob")
        assert live.ledger.exchanges(job)[0].result.text == "***"
    assert logins(server) == [*(f"Bearer ann-token-{n}" for n in (1, 2, 3)), "Bearer bob-token-4"]


async def by_pair(job):
    return (job.tag, "pw")


@pytest.mark.parametrize(
    "auth", [by_pair, lambda job: httpx.BasicAuth(job.tag, "pw"), lambda job: "Basic YW5uOnB3"]
)
def test_the_function_may_give_any_sort_of_login(server, auth):
    with Live(auth=auth) as live:
        live.send(server.url(), tag="ann")
    assert logins(server) == ["Basic YW5uOnB3"]


@pytest.mark.parametrize("auth", [lambda job: None, lambda job: {}[job.tag], lambda job: "a\nb"])
def test_a_tenant_with_no_login_sends_nothing_and_comes_to_an_end(server, auth):
    with Live(auth=auth) as live:
        job = live.send(server.url(), tag="gone")
    assert (job.state, job.last_reply.left, server.seen) == ("failed", False, [])
    assert "`auth` failed" in job.reason


@pytest.mark.parametrize("own_client", [False, True])
def test_an_auth_flows_resend_is_counted(server, own_client):
    challenge = answering(401, headers={"www-authenticate": 'Digest realm="r", nonce="n"'})
    server.routes["a"] = in_turn(challenge, answering())
    client = httpx.AsyncClient(trust_env=False) if own_client else None
    with Live(client, auth=httpx.DigestAuth("ann", "pw")) as live:
        job = live.send(server.url("/a"))
    assert (job.submissions, job.last_reply.resends, len(server.seen)) == (1, 1, 2)


def test_a_poll_that_was_turned_away_goes_on_at_a_retry(server):
    server.routes["a"] = redirecting(202, "/status")
    server.routes["status"] = in_turn(answering(401), answering(202), answering(text="done"))
    with Live(poll="location") as live:
        job = live.send(server.url("/a"), json={})
        assert job.state == "failed"
        live.ledger.retry(job)
        live.run(1)
        assert (live.ledger.result(job).text, live.ledger.audit().submissions) == ("done", 1)
    assert server.counts() == {"/a": 1, "/status": 3}


def test_trace_headers_are_sent_and_make_no_second_job(server):
    parents = [f"00-{n:032x}-{n:016x}-01" for n in (1, 2)]
    with Live() as live:
        first, second = (
            live.ledger.enqueue(server.url(), headers={"Traceparent": parent, "Baggage": parent})
            for parent in parents
        )
        live.run()
    assert (second.job.id, second.status, second.replaced) == (first.job.id, "merged", False)
    (seen,) = server.seen
    assert seen.headers["traceparent"][:35] in [parent[:35] for parent in parents]
    assert seen.headers["baggage"] in parents


def test_every_attempt_is_a_span_of_the_trace_that_enqueued_it(server, monkeypatch):
    provider, exported = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exported))
    monkeypatch.setattr(trace, "get_tracer", provider.get_tracer)
    server.routes["a"] = in_turn(answering(500), answering())
    with Live() as live:
        with provider.get_tracer("shop").start_as_current_span("checkout") as checkout:
            live.ledger.enqueue(server.url("/a?token=hunter2"), json={})
        live.run(1)
    _, *attempts = exported.get_finished_spans()
    assert [(it.name, it.parent.span_id, it.status.is_ok) for it in attempts] == [
        ("POST", checkout.context.span_id, ok) for ok in (False, True)
    ]
    assert [seen.headers["traceparent"][3:52] for seen in server.seen] == [
        f"{checkout.context.trace_id:032x}-{it.context.span_id:016x}" for it in attempts
    ]
    assert "hunter2" not in attempts[0].attributes["url.full"]
