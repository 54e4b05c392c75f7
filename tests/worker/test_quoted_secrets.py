"""A credential that a server quotes back reaches no event, log or failed reply."""

import html
import json
import logging

import httpx
import pytest
from aiohttp import web
from sending import Live

SECRET = {"X-Api-Key": 'zebra/k+e"y'}


def echoing(status):
    async def reply(request):
        key = request.headers["x-api-key"]
        quoted = [key, json.dumps(key), json.dumps(key).replace("/", "\\/"), html.escape(key)]
        return web.Response(status=status, text="refused " + " ".join(quoted))

    return reply


def quote_the_reply(completion):
    raise ValueError(completion.result.text)


@pytest.mark.parametrize("source", ["job", "kind", "client", "auth"])
def test_it_is_blanked_in_a_failure_wherever_it_came_from(server, source):
    def auth(request):
        request.headers.update(SECRET)
        return request

    server.routes["a"] = echoing(401)
    client = httpx.AsyncClient(headers=SECRET, trust_env=False) if source == "client" else None
    settings = {"kind": {"headers": SECRET}, "auth": {"auth": auth}}.get(source, {})
    with Live(client, **settings) as live:
        job = live.send(server.url("/a"), headers=SECRET if source == "job" else None)
        assert live.ledger.result(job, last_reply=True).text == 'refused *** "***" "***" ***'


@pytest.mark.parametrize("source", ["job", "kind"])
def test_and_in_the_error_of_a_handler(server, source, caplog):
    caplog.set_level(logging.INFO)
    server.routes["a"] = echoing(200)
    with Live(handlers=[quote_the_reply], headers=SECRET if source == "kind" else {}) as live:
        live.send(server.url("/a"), hours=0, headers=SECRET if source == "job" else None)
        events = repr(list(live.ledger.events()))
    assert "ValueError: … ***" in events  # the reply's own words go too
    assert "zebra" not in events + caplog.text
