"""Each client is guarded alike, and otherwise behaves as it did."""

import asyncio
import io
import json
import pickle
import threading
from contextlib import closing
from functools import partial

import aiohttp
import httpx
import pytest
import requests
from aiohttp import web
from guard_loops import CLIENTS, Caller, until_held
from urllib3 import Retry

from retryledger import NotDue

HELD = "X-Retryledger-Refused"


@pytest.fixture(params=CLIENTS)
def caller(request, ledger):
    made = Caller(request.param, ledger)
    yield made
    made.close()


async def overloaded(request):
    response = web.json_response({"error": {"code": "overloaded"}}, status=503)
    response.enable_compression(web.ContentCoding.gzip)
    return response


def test_a_held_call_gets_the_servers_last_reply(caller, ledger, server, clock):
    assert ledger.guard(caller.client) is caller.client  # a second guard replaces the first
    server.routes["a"], url = overloaded, server.url("/a")
    until_held(lambda: caller.post(url), clock)
    real = caller.body
    assert (json.loads(real), HELD in caller.headers) == ({"error": {"code": "overloaded"}}, False)
    for _ in range(12):  # more than a pool has connections
        assert (caller.post(url), caller.body) == (503, real)
    assert (caller.headers[HELD], caller.headers["Retry-After"]) == ("backoff", "7")
    assert caller.post(url, b"another body") == 503
    audit = ledger.audit()
    assert (len(server.seen), audit.submissions, audit.refused) == (9, 9, 12)


@pytest.mark.parametrize("trouble", ["refused", "dropped", "late"])
def test_a_held_call_raises_the_clients_own_error(
    caller, ledger, server, clock, shut_port, trouble
):
    async def drop(request):
        request.transport.close()
        return web.Response()

    server.hold("late")
    server.routes["dropped"] = drop
    url = f"http://127.0.0.1:{shut_port}/" if trouble == "refused" else server.url(f"/{trouble}")
    call = partial(caller.post, url, **({"timeout": 0.02} if trouble == "late" else {}))
    with pytest.raises(Exception) as real:  # noqa: PT011
        call()
    assert real.type.__module__.startswith(caller.name.split()[0])
    until_held(call, clock)
    with pytest.raises(real.type) as held:
        call()
    assert isinstance(held.value, NotDue)
    assert (held.typename, held.value.reason) == (real.typename, "backoff")
    assert "retryledger refused POST" in str(held.value)
    audit = ledger.audit()
    assert ledger.job(held.value.job_id).failures == audit.submissions
    assert audit.requests == (0 if trouble == "refused" else audit.submissions)
    if "httpx" in caller.name:  # the others' own errors cannot be pickled either
        copied = pickle.loads(pickle.dumps(held.value))
        assert (type(copied), copied.run_at) == (held.type, held.value.run_at)


def test_headers_and_uploads_arrive_untouched(caller, server):
    async def pieces():
        yield b"up"
        yield b"load"

    is_async = caller.name == "aiohttp" or "async" in caller.name
    caller.post(
        server.url("/a"), pieces() if is_async else io.BytesIO(b"upload"), headers={"X": "1"}
    )
    [seen] = server.seen
    assert (seen.body, seen.headers["X"]) == (b"upload", "1")
    assert "retryledger" not in str(seen.headers).lower()


def test_an_upload_that_fails_holds_no_other_of_its_length(caller, server, clock, tmp_path):
    def upload(form, content):
        url = server.url(f"/a?form={forms.index(form)}")
        with (tmp_path / content.decode()).open("rb") as file:
            body = {"bytes in a form": content, "a BytesIO": io.BytesIO(content)}.get(form, file)
            if "form" not in form:
                return caller.post(url, body)
            if caller.name != "aiohttp":
                return caller.post(url, None, files={"f": ("name", body)})
            fields = aiohttp.FormData()
            fields.add_field("f", body, filename="name")
            return caller.post(url, fields)

    for name in ("one", "two"):
        (tmp_path / name).write_text(name)
    server.routes["a"] = 500
    forms = ["bytes in a form", "a file in a form", "a file", "a BytesIO"]
    for form in forms[:2] if "async" in caller.name else forms:  # async httpx takes no bare file
        until_held(partial(upload, form, b"one"), clock)
        upload(form, b"one")
        assert HELD in caller.headers, form
        upload(form, b"two")
        assert b"two" in server.seen[-1].body


def test_an_upload_that_cannot_be_compared_is_never_held(ledger, server, clock):
    server.routes["a"] = 500
    with ledger.guard(requests.Session()) as session:
        until_held(lambda: session.post(server.url("/a"), data=iter([b"one"])), clock)
        session.post(server.url("/a"), data=iter([b"two"]))
    assert (server.seen[-1].body, ledger.audit().submissions) == (b"two", 9)


@pytest.mark.parametrize("name", ["httpx", "httpx2", "requests"])
def test_a_proxy_from_the_environment_is_still_used(
    name, ledger, server, clock, shut_port, monkeypatch
):
    for variable in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(variable, "")
    monkeypatch.setenv("http_proxy", server.url(""))
    server.routes["a"] = 500
    caller, url = Caller(name, ledger), f"http://127.0.0.1:{shut_port}/a"
    until_held(lambda: caller.post(url), clock)
    caller.post(url)
    caller.close()
    assert len(server.seen) == 8


@pytest.mark.parametrize("name", ["httpx", "httpx2 async", "requests", "aiohttp"])
def test_a_request_through_another_proxy_is_another_request(
    name, ledger, server, shut_port, monkeypatch
):
    async def too_many(_):
        return web.Response(status=429, headers={"Retry-After": "600"})

    def is_held(proxy):
        monkeypatch.setenv("http_proxy", proxy)
        with closing(Caller(name, ledger)) as caller:
            options = {"proxy": proxy} if name == "aiohttp" else {}
            caller.post(f"http://127.0.0.1:{shut_port}/a", **options)
            return HELD in caller.headers

    for variable in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(variable, "")
    server.routes["a"] = too_many
    one, other = (server.url("").replace("//", f"//{user}:word@") for user in ("one", "other"))
    assert [is_held(proxy) for proxy in (one, other, one)] == [False, False, True]


@pytest.mark.parametrize("library", [httpx, requests])
def test_a_digest_handshake_is_counted_as_two_requests(library, ledger, server):
    async def challenge(request):
        if "Authorization" in request.headers:
            return web.Response()
        return web.Response(status=401, headers={"WWW-Authenticate": 'Digest realm="r", nonce="n"'})

    server.routes["a"] = challenge
    auth = httpx.DigestAuth if library is httpx else requests.auth.HTTPDigestAuth
    with ledger.guard(httpx.Client() if library is httpx else requests.Session()) as client:
        for _ in range(6):
            assert client.get(server.url("/a"), auth=auth("me", "word")).status_code == 200
    assert (ledger.audit().submissions, ledger.jobs()) == (12, [])


def test_the_guard_goes_beneath_a_transport_that_retries(ledger, server):
    class Twice(httpx.BaseTransport):
        def __init__(self):
            self.inner = httpx.HTTPTransport(verify=False)

        def handle_request(self, request):
            self.inner.handle_request(request).close()
            return self.inner.handle_request(request)

    with ledger.guard(httpx.Client(transport=Twice())) as client:
        client.get(server.url("/a"))
    assert ledger.audit().submissions == len(server.seen) == 2


def test_urllib3s_own_retries_are_held_and_end_as_they_would_have(ledger, server, clock):
    adapter = requests.adapters.HTTPAdapter(max_retries=Retry(total=3, status_forcelist=[503]))
    guarded, plain = ledger.guard(requests.Session()), requests.Session()
    for session in (guarded, plain):
        session.mount("http://", adapter)
    server.routes["a"] = 503
    for pause in (0, 290):  # the hold is then 29 s long, which urllib3 must not sleep for
        clock.wait(pause)
        with pytest.raises(requests.exceptions.RetryError):
            guarded.get(server.url("/a"))
    with pytest.raises(requests.exceptions.RetryError):
        guarded.get(server.url("/a"))
    assert (len(server.seen), ledger.audit().submissions, ledger.audit().refused) == (8, 8, 4)

    for session in (plain, pickle.loads(pickle.dumps(guarded))):  # neither has a guard
        with pytest.raises(requests.exceptions.RetryError):
            session.get(server.url("/a"))
    assert (len(server.seen), ledger.audit().submissions) == (16, 8)


def test_an_adapter_that_does_not_use_urllib3_is_guarded_too(ledger, clock):
    class Down(requests.adapters.BaseAdapter):
        def send(self, request, **_):
            response = requests.Response()
            response.status_code, response.raw = 502, io.BytesIO()
            return response

    session = ledger.guard(requests.Session())
    session.mount("http://", Down())
    until_held(lambda: session.get("http://api.example/"), clock)
    held = session.get("http://api.example/")
    assert (held.status_code, held.headers[HELD]) == (502, "backoff")


def test_the_headers_that_aiohttp_adds_while_sending_make_no_other_request(ledger, server):
    async def main():
        connector = aiohttp.TCPConnector(force_close=True)
        async with ledger.guard(aiohttp.ClientSession(connector=connector)) as session:
            for _ in range(3):
                (await session.post(server.url("/a"))).release()

    server.routes["a"] = 500
    asyncio.run(main())
    ledger.audit()
    assert [job.failures for job in ledger.jobs()] == [3]


def test_aiohttps_middlewares_stay_above_the_guard(ledger, server):
    async def twice(request, send):
        (await send(request)).release()
        return await send(request)

    async def main():
        async with ledger.guard(aiohttp.ClientSession(middlewares=[twice])) as session:
            for middlewares in (None, [], [twice]):
                (await session.get(server.url("/a"), middlewares=middlewares)).release()

    asyncio.run(main())
    assert ledger.audit().submissions == len(server.seen) == 5


@pytest.mark.parametrize("name", ["aiohttp", "httpx"])
def test_a_call_that_never_left_the_pool_is_not_counted(name, ledger, server):
    release = server.hold("slow")

    async def main():
        if name == "aiohttp":
            client = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=1))
            briefly = aiohttp.ClientTimeout(connect=0.01)
        else:
            client = httpx.AsyncClient(verify=False, limits=httpx.Limits(max_connections=1))
            briefly = httpx.Timeout(None, pool=0.01)
        async with ledger.guard(client):
            slow = asyncio.create_task(client.get(server.url("/slow")))
            while not server.seen:  # noqa: ASYNC110
                await asyncio.sleep(0.005)
            with pytest.raises((TimeoutError, httpx.PoolTimeout)):
                await client.get(server.url("/a"), timeout=briefly)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(client.get(server.url("/a")), 0.01)
            release()
            await slow

    asyncio.run(main())
    assert (ledger.audit().submissions, ledger.jobs()) == (1, [])


def test_a_held_call_that_was_last_cancelled_waits_to_be_cancelled_again(ledger, clock):
    sent = []

    async def hang(request):
        sent.append(request)
        asyncio.current_task().cancel()
        await asyncio.sleep(60)

    client = ledger.guard(httpx.AsyncClient(transport=httpx.MockTransport(hang)))

    async def call(limit=None):
        async with asyncio.timeout(limit):
            await client.get("http://api.example/")

    for _ in range(8):
        clock.wait(10)
        with pytest.raises(asyncio.CancelledError):
            asyncio.run(call())
    ledger.audit()
    with pytest.raises(TimeoutError):
        asyncio.run(call(0.1))
    assert len(sent) == 8


@pytest.fixture
def ask(ledger, server):
    import httpx2
    import openai

    http = ledger.guard(httpx2.Client(verify=False))
    sdk = openai.OpenAI(api_key="my-private-key", base_url=server.url("/v1"), http_client=http)
    messages = [{"role": "user", "content": "my-private-words"}]
    return partial(
        sdk.with_options(max_retries=0).chat.completions.create, model="m", messages=messages
    )


def test_an_sdk_raises_what_it_did_and_nothing_private_is_stored(
    ask, ledger, server, clock, tmp_path
):
    import openai

    server.routes["v1"] = overloaded
    until_held(ask, clock)
    with pytest.raises(openai.InternalServerError) as held:
        ask()
    assert (held.value.code, held.value.response.headers[HELD]) == ("overloaded", "backoff")
    assert "Retry-After" not in held.value.response.headers  # the SDK would sleep for it
    ledger.export(tmp_path / "export.jsonl")
    stored = (tmp_path / "export.jsonl").read_text()
    assert ("private" in stored, "overloaded" in stored, len(server.seen)) == (False, False, 8)

    ledger.pause(ledger.jobs())
    with pytest.raises(openai.RateLimitError, match="an operator has paused it") as refused:
        ask()
    assert refused.value.response.headers["X-Should-Retry"] == "false"


def test_a_streamed_reply_arrives_piece_by_piece(ask, server):
    heard = threading.Semaphore(0)

    async def stream(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for word in ("one", "two", "three"):
            chunk = {"choices": [{"delta": {"content": word}}]}
            await response.write(f"data: {json.dumps(chunk)}\n\n".encode())
            assert await asyncio.to_thread(heard.acquire, timeout=20)
        return response

    server.routes["v1"], words = stream, []
    for chunk in ask(stream=True):
        words.append(chunk.choices[0].delta.content)
        heard.release()  # the server sends no more until this piece has arrived
    assert words == ["one", "two", "three"]
