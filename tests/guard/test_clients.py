"""Each client is guarded alike, and otherwise behaves as it did."""

import asyncio
import io
import pickle
from functools import partial

import aiohttp
import httpx
import httpx2
import pytest
import requests
from aiohttp import web
from guard_loops import hammer, refusal
from servers import free_port
from urllib3 import Retry

from retryledger import NotDue
from retryledger.guarding import challenges


class Caller:
    """One way to call, whichever client it is."""

    def __init__(self, name, ledger):
        self.name, self._runner = name, asyncio.Runner()
        self.client = ledger.guard(self._runner.run(self._make()))

    async def _make(self):
        if self.name in ("requests", "aiohttp"):
            return requests.Session() if self.name == "requests" else aiohttp.ClientSession()
        library = httpx2 if "httpx2" in self.name else httpx
        return (library.AsyncClient if "async" in self.name else library.Client)(verify=False)

    def post(self, url, body=b"x", **options):
        options["content" if "httpx" in self.name else "data"] = body
        if self.name == "aiohttp" and "timeout" in options:
            options["timeout"] = aiohttp.ClientTimeout(options["timeout"])
        if self.name == "aiohttp" or "async" in self.name:
            return self._runner.run(self._post(url, options))
        return self.client.post(url, **options).status_code

    async def _post(self, url, options):
        response = await self.client.post(url, **options)
        if self.name != "aiohttp":
            return response.status_code
        async with response:
            return response.status

    def close(self):
        closing = getattr(self.client, "aclose", None) or self.client.close
        if pending := closing():
            self._runner.run(pending)
        self._runner.close()


@pytest.fixture(params=["httpx", "httpx async", "httpx2", "httpx2 async", "requests", "aiohttp"])
def caller(request, ledger):
    made = Caller(request.param, ledger)
    yield made
    made.close()


def test_a_loop_is_stopped_and_each_request_is_counted_once(caller, ledger, server, clock):
    assert ledger.guard(caller.client) is caller.client  # a second guard replaces the first
    server.routes["a"] = 500
    refusals = hammer(lambda: caller.post(server.url("/a")), clock)
    assert not isinstance(refusals[0], OSError)
    assert caller.post(server.url("/a"), b"another body") == 500
    audit = ledger.audit()
    assert (len(server.seen), audit.submissions, audit.refused) == (7, 7, 26)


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
    server.routes["a"] = 400
    forms = ["bytes in a form", "a file in a form", "a file", "a BytesIO"]
    for form in forms[:2] if "async" in caller.name else forms:  # async httpx takes no bare file
        refused = [bool(refusal(partial(upload, form, b"one"))) for _ in range(5)]
        assert refused == [False] * 4 + [True], form
        assert upload(form, b"two") == 400
        assert b"two" in server.seen[-1].body
        clock.wait(10)  # or the host's share of retries would run out


@pytest.mark.parametrize(
    ("header", "is_held"),
    [
        ("PRIVATE-TOKEN", False),
        ("X-Shopify-Access-Token", False),
        ("Ocp-Apim-Subscription-Key", False),
        ("apikey", False),
        ("Content-Range", False),
        ("Idempotency-Key", True),
        ("X-CSRF-Token", True),
    ],
)
def test_a_credential_tells_requests_apart_and_a_nonce_does_not(ledger, server, header, is_held):
    server.routes["a"] = 401
    with ledger.guard(requests.Session()) as session:
        for _ in range(4):
            session.get(server.url("/a"), headers={header: "one"})
        held = refusal(lambda: session.get(server.url("/a"), headers={header: "two"}))
    assert bool(held) == is_held


async def ask_for_credentials(request):
    return web.Response(status=200 if request.headers.get("Authorization") == "Bearer a" else 401)


def test_a_challenge_fails_only_while_nobody_answers_it(caller, ledger, server, monkeypatch):
    monkeypatch.setattr(challenges, "EXCUSED", 6)
    server.routes["a"], url = ask_for_credentials, server.url("/a")
    for at_once in (1, 6):
        assert [caller.post(url) for _ in range(at_once)] == [401] * at_once
        assert caller.post(url, headers={"Authorization": "Bearer a"}) == 200
        ledger.audit()
        assert [(job.state, job.last_reply.status) for job in ledger.jobs()] == [("succeeded", 200)]
    assert [bool(refusal(lambda: caller.post(url))) for _ in range(11)] == [False] * 10 + [True]


@pytest.mark.parametrize(("body", "token"), [(b"x", "wrong"), (b"other work", "a")])
def test_only_a_successful_answer_excuses_a_challenge(ledger, server, body, token):
    server.routes["a"], url = ask_for_credentials, server.url("/a")
    with ledger.guard(requests.Session()) as session:
        for _ in range(4):
            session.post(url, b"x")
            session.post(url, body, headers={"Authorization": f"Bearer {token}"})
        assert refusal(lambda: session.post(url, b"x"))


def test_the_clients_own_errors_come_through_and_count(caller, ledger, server):
    server.hold("slow")
    with pytest.raises(Exception, match=r"(?i)connect") as refused:
        caller.post(f"http://127.0.0.1:{free_port()}/")
    with pytest.raises(Exception) as late:  # noqa: PT011
        caller.post(server.url("/slow"), timeout=0.05)
    assert refused.type.__module__.startswith(caller.name.split()[0])
    assert "Timeout" in late.typename
    assert sorted(job.last_reply.outcome for job in ledger.jobs()) == ["connection", "timeout"]


@pytest.mark.parametrize("name", ["httpx", "httpx2", "requests"])
def test_a_proxy_from_the_environment_is_still_used(name, ledger, server, clock, monkeypatch):
    for variable in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(variable, "")
    monkeypatch.setenv("http_proxy", server.url(""))
    server.routes["a"] = 500
    caller, url = Caller(name, ledger), f"http://127.0.0.1:{free_port()}/a"
    hammer(lambda: caller.post(url), clock)
    caller.close()
    assert len(server.seen) == 6


@pytest.mark.parametrize("library", [httpx, requests])
def test_a_digest_handshake_is_no_failure(library, ledger, server):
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
    class Retrying(httpx.BaseTransport):
        def __init__(self):
            self.inner = httpx.HTTPTransport(verify=False)

        def handle_request(self, request):
            while (response := self.inner.handle_request(request)).status_code == 500:
                response.close()
            return response

    server.routes["a"] = 500
    with ledger.guard(httpx.Client(transport=Retrying())) as client, pytest.raises(NotDue):
        client.get(server.url("/a"))
    assert len(server.seen) == 4


def test_urllib3s_own_retries_are_seen_and_stopped(ledger, server):
    adapter = requests.adapters.HTTPAdapter(max_retries=Retry(total=9, status_forcelist=[500]))
    guarded, plain = ledger.guard(requests.Session()), requests.Session()
    for session in (guarded, plain):
        session.mount("http://", adapter)
    server.routes["a"] = 500
    assert refusal(lambda: guarded.get(server.url("/a")))
    assert refusal(lambda: guarded.get(f"http://127.0.0.1:{free_port()}/"))
    assert (len(server.seen), ledger.audit().submissions) == (4, 8)

    for session in (plain, pickle.loads(pickle.dumps(guarded))):  # neither has a guard
        with pytest.raises(requests.exceptions.RetryError):
            session.get(server.url("/a"))
    assert (len(server.seen), ledger.audit().submissions) == (24, 8)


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


def test_a_cancelled_probe_is_no_failure_and_frees_its_claim(ledger, server, clock):
    async def main():
        async with ledger.guard(httpx.AsyncClient(verify=False)) as client:
            server.routes["a"] = 500
            for _ in range(4):
                await client.get(server.url("/a"))
            clock.wait(1)
            server.hold("a")
            probe = asyncio.create_task(client.get(server.url("/a")))
            while len(server.seen) < 5:  # noqa: ASYNC110
                await asyncio.sleep(0.005)
            probe.cancel()
            await asyncio.wait([probe])
            server.routes["a"] = 200
            clock.wait(1)
            return (await client.get(server.url("/a"))).status_code

    assert asyncio.run(main()) == 200
    audit = ledger.audit()
    assert (audit.submissions, audit.top[0].failures) == (6, 4)
