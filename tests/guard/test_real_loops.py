"""Real retry layers, with the guard's default settings, against a server that counts.

In one process every sleep moves the test's clock instead. Other processes use real time.
"""

import asyncio
import json
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import anthropic
import httpx
import httpx2
import openai
import pytest
import requests
import tenacity
from aiohttp import web
from processes import finish, until
from urllib3 import Retry

from retryledger import Ledger, NotDue

PROGRAMS = Path(__file__).parent / "programs"


@pytest.fixture
def ledger(tmp_path, clock, monkeypatch):
    sleep, own = time.sleep, threading.current_thread()

    def pass_time(seconds):
        (clock.wait if threading.current_thread() is own else sleep)(seconds)

    monkeypatch.setattr(time, "sleep", pass_time)
    with Ledger(tmp_path / "ledger.db", clock=clock) as opened:
        yield opened


def for_4_s(call, clock):
    """A bare `@retry`, which never waits. Returns how many calls it made."""
    start = clock.now
    retrying = tenacity.Retrying(
        stop=lambda _: clock.until(start) <= -4, after=lambda _: clock.wait(0.001)
    )
    with suppress(tenacity.RetryError):
        retrying(call)
    return retrying.statistics["attempt_number"]


def ask_openai(ledger, server, library=httpx2, **options):
    http = ledger.guard(library.Client(verify=False))
    sdk = openai.OpenAI(base_url=server.url("/v1"), api_key="sk-k3y", http_client=http, **options)
    return lambda text="hi", **more: sdk.chat.completions.create(
        model="m", messages=[{"role": "user", "content": text}], **more
    )


def ask_anthropic(ledger, server):
    http = ledger.guard(httpx2.Client(verify=False))
    sdk = anthropic.Anthropic(base_url=server.url(""), api_key="sk-k3y", http_client=http)
    return lambda text="hi": sdk.messages.create(
        model="m", max_tokens=1, messages=[{"role": "user", "content": text}]
    )


def ask_requests(ledger, server):
    session = ledger.guard(requests.Session())
    retry = Retry(total=3, status_forcelist=[500], allowed_methods=None)
    session.mount("http://", requests.adapters.HTTPAdapter(max_retries=retry))
    return lambda text="hi": session.post(server.url("/v1/x"), json=text).raise_for_status()


CALLERS = {
    "openai": ask_openai,
    "openai on httpx": lambda ledger, server: ask_openai(ledger, server, httpx),
    "openai with no retries": lambda ledger, server: ask_openai(ledger, server, max_retries=0),
    "anthropic": ask_anthropic,
    "requests with Retry": ask_requests,
}


async def healthy(request):
    return web.json_response({"id": "1"})


@pytest.mark.parametrize("caller", CALLERS)
def test_4_s_of_hammering_send_at_most_10_and_traffic_then_resumes(ledger, server, clock, caller):
    ask = CALLERS[caller](ledger, server)
    server.routes["v1"] = 500
    assert for_4_s(ask, clock) < 40  # refusals are paced, so the loop does not spin
    assert 4 < len(server.seen) <= 10

    server.routes["v1"], before = healthy, len(server.seen)
    clock.wait(5)
    for _ in range(10):
        ask()
    assert ledger.audit().submissions == len(server.seen) == before + 10


@pytest.mark.parametrize("caller", ["openai with no retries", "anthropic", "requests with Retry"])
def test_a_body_with_a_timestamp_sends_at_most_40(ledger, server, clock, caller):
    ask = CALLERS[caller](ledger, server)
    server.routes["v1"] = 500
    for_4_s(lambda: ask(f"it is {clock.now}"), clock)
    assert 4 < len(server.seen) <= 40
    assert ledger.audit().submissions == len(server.seen)


@pytest.mark.parametrize(
    ("caller", "error"),
    [
        ("openai", openai.RateLimitError),
        ("anthropic", anthropic.RateLimitError),
        ("requests with Retry", NotDue),
    ],
)
def test_a_refusal_stops_the_clients_own_retries(ledger, server, caller, error):
    async def stay_away(request):
        return web.Response(status=400, headers={"Retry-After": "600"})

    ask = CALLERS[caller](ledger, server)
    server.routes["v1"] = stay_away
    with pytest.raises(Exception, match="400"):
        ask()
    with pytest.raises(error, match=r"retryledger refused POST .* try again in 10 min"):
        ask()
    assert (len(server.seen), ledger.audit().refused) == (1, 1)


@pytest.mark.parametrize("headers", [{}, {"retry-after-ms": "200"}, {"retry-after": "2"}])
def test_an_sdks_own_retries_get_through(ledger, server, headers):
    async def busy_twice(request):
        return web.json_response({}, status=429 if len(server.seen) < 3 else 200, headers=headers)

    server.routes["v1"] = busy_twice
    ask_openai(ledger, server)()
    assert (len(server.seen), ledger.audit().refused) == (3, 0)


def test_a_streamed_reply_arrives_piece_by_piece(ledger, server):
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
    for chunk in ask_openai(ledger, server)(stream=True):
        words.append(chunk.choices[0].delta.content)
        heard.release()  # the server sends no more until this piece has arrived
    assert words == ["one", "two", "three"]


def test_no_body_or_credential_is_stored(ledger, server, clock, tmp_path):
    server.routes["v1"] = 500
    ask = ask_openai(ledger, server)
    for_4_s(lambda: ask("my-private-words"), clock)
    client = ledger.guard(httpx.Client(verify=False))
    for path in ("/v1", "/ok"):
        for _ in range(5):
            with suppress(NotDue):
                client.get(server.url(f"{path}?api_key=in-the-query", host="me:pa55word@127.0.0.1"))
    with suppress(ValueError), ledger.attempt("mail"):
        raise ValueError("no mailbox for someone@example.com")
    assert ledger.audit().submissions == len(server.seen) + 1
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("ledger.db*"))
    assert b"/v1/chat/completions" in stored
    for secret in (b"private-words", b"sk-k3y", b"in-the-query", b"pa55word", b"someone@"):
        assert secret not in stored


@pytest.mark.slow
def test_four_processes_send_at_most_14(any_cli, server):
    server.routes["v1"] = 500
    finish(any_cli.spawn([sys.executable, PROGRAMS / "four_processes.py", server.url("/v1")]))
    assert 4 < len(server.seen) <= 14
    with Ledger(any_cli.db) as ledger:
        audit = ledger.audit()
        assert (audit.submissions, ledger.verify()) == (len(server.seen), {})
        assert audit.refused > 4


@pytest.mark.slow
def test_a_celery_task_that_retries_at_once_is_held_and_then_finishes(cli, server):
    server.routes["v1"] = 500
    worker = cli.spawn([sys.executable, PROGRAMS / "celery_worker.py", server.url("/v1")])
    until(lambda: len(server.seen) >= 6 or worker.poll() is not None)
    until(lambda: time.monotonic() > server.seen[0].at + 4)
    server.routes["v1"] = 200
    times = [seen.at - server.seen[0].at for seen in server.seen]
    assert sum(at <= 4 for at in times) <= 10
    assert times[5] - times[4] >= 1.9  # the second wait after the four free tries
    finish(worker)
    with Ledger(cli.db) as ledger:
        assert ledger.audit().submissions == len(server.seen)
        assert [job.state for job in ledger.jobs()] == ["succeeded"]
