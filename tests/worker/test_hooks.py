"""A user's code costs only its own job or run, and cannot multiply jobs."""

import asyncio
import sys
from itertools import count
from pathlib import Path

import httpx
import pytest
from sending import Live, answering

from retryledger import Config, InvalidInput, Kind, Ledger, Request, Select
from retryledger.handlers import follow_up, publish
from retryledger.testing import Harness


async def exits(argument):
    sys.exit(3)


async def raises_cancelled(argument):
    raise asyncio.CancelledError


async def cancels_itself(argument):
    asyncio.current_task().cancel()
    await asyncio.Event().wait()


async def interrupts(argument):
    raise KeyboardInterrupt


async def cannot_be_described(argument):
    raise type("Odd", (Exception,), {"__str__": lambda self: 1 / 0})


def returns_a_coroutine(argument):
    return exits(argument)


async def exits_in_a_task(argument):
    await asyncio.gather(exits(argument))


async def exits_in_a_nested_group(argument):
    async with asyncio.TaskGroup() as group:
        group.create_task(asyncio.Event().wait()).cancel()
        group.create_task(exits_in_a_task(argument))


def test_the_applications_task_factory_is_used_and_put_back():
    made = []

    def factory(loop, work, **options):
        made.append(work.__name__)
        return asyncio.Task(work, loop=loop, **options)

    async def main():
        asyncio.get_running_loop().set_task_factory(factory)
        with Harness(config=Config(kinds={"default": Kind(classify=exits_in_a_task)})) as h:
            job = h.ledger.enqueue("https://api.example/").job
            await h.run_async()
            assert "SystemExit" in h.ledger.job(job).last_reply.detail
        assert asyncio.get_running_loop().get_task_factory() is factory

    asyncio.run(main())
    assert "_without_exit" in made


@pytest.mark.parametrize(
    "hook",
    [
        *(exits, raises_cancelled, cancels_itself, interrupts, cannot_be_described),
        *(returns_a_coroutine, exits_in_a_task, exits_in_a_nested_group),
    ],
)
def test_an_async_hook_cannot_end_the_worker_or_drop_a_reply(server, hook):
    kinds = {name: Kind(**{name: hook}) for name in ("classify", "parse", "sign")}
    with Live(kinds=kinds | {"handled": Kind(handlers=[hook])}) as live:
        jobs = {name: live.send(server.url(), 0, kind=name) for name in [*kinds, "handled"]}
        events = live.ledger.history(jobs["handled"]).events
    replies = [(job.last_reply.outcome, job.last_reply.status) for job in jobs.values()]
    assert replies == [("unexpected", 200), ("parsing", 200), ("unexpected", None), ("ok", 200)]
    assert [it.data["status"] for it in events if it.type == "handler_finished"] == ["failed"]


@pytest.mark.parametrize("error", [SystemExit, asyncio.CancelledError])
def test_nor_can_auth_or_a_clients_event_hook(server, error):
    def auth(request):
        raise error

    async def on_response(response):
        raise error

    with Live(auth=auth) as live:
        assert live.send(server.url(), 0).last_reply.outcome == "unexpected"
    with Live(httpx.AsyncClient(event_hooks={"response": [on_response]}, trust_env=False)) as live:
        assert live.send(server.url(), json={}).state == "succeeded"


def test_a_hook_that_ignores_its_deadline_is_left_behind(server):
    async def stubborn(response):
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            await asyncio.Event().wait()

    server.routes["a"] = answering(429, headers={"retry-after": "600"})
    with Live(classify=stubborn, policy={"request_timeout": 1}) as live:
        assert live.send(server.url("/a"), 0).state == "deferred"


@pytest.mark.parametrize("own_client", [False, True])
def test_auth_can_read_the_body(server, own_client):
    def auth(request):
        request.headers["x-signed"] = request.content.decode()
        return request

    with Live(httpx.AsyncClient(trust_env=False) if own_client else None, auth=auth) as live:
        live.send(server.url(), body="text")
    assert (server.seen[0].headers["x-signed"], server.seen[0].body) == ("text", b"text")


def test_auth_cannot_put_a_line_break_into_a_request(server):
    def auth(request):
        request.headers["x-token"] = "a\r\nx-other: b"
        return request

    with Live(auth=auth) as live:
        assert "HTTP forbids" in live.send(server.url(), 0).last_reply.detail
    assert server.seen == []


def growing_kinds(shape, url):
    numbers = count()

    def new(kind):
        return [follow_up(lambda done: [url(f"/{next(numbers)}")], kind=kind)]

    def again(done):
        done.enqueue(Request(url("/index"), kind="other", trigger="explicit"))

    return {
        "its own kind": {"feed": Kind(every="2h", handlers=new("feed"))},
        "another recurring kind": {
            "feed": Kind(every="2h", handlers=new("other")),
            "other": Kind(every="2h"),
        },
        "a cycle": {
            "feed": Kind(every="2h", handlers=new("other")),
            "other": Kind(handlers=new("feed")),
        },
        "a cycle through a caller's job": {
            "feed": Kind(every="2h", handlers=[again]),
            "other": Kind(handlers=new("feed")),
        },
        "publish": {"feed": Kind(every="2h", handlers=[publish(url("/events"), kind="feed")])},
    }[shape]


@pytest.mark.parametrize(
    "shape",
    [
        *("its own kind", "another recurring kind", "a cycle"),
        *("a cycle through a caller's job", "publish"),
    ],
)
def test_a_schedules_follow_ups_do_not_add_to_later_periods(server, shape):
    kinds = growing_kinds(shape, server.url)
    with Live(kinds=kinds) as live:
        if "caller" in shape:
            live.send(server.url("/index"), 0, kind="other")
            # That starts a second schedule. If both fell due at once, timing would decide
            # whether their requests for the index are merged.
            live.clock.advance("1h")
        live.ledger.enqueue(server.url("/feed"), kind="feed")
        periods = []
        for _ in range(4):
            before = len(server.seen)
            for _ in range(2):
                live.run()
                live.clock.advance("1h")
            periods.append(len(server.seen) - before)
    assert 1 < periods[3] <= periods[1]


def test_a_job_that_runs_once_may_start_schedules_and_so_may_a_caller(server):
    kinds = {
        "list": Kind(handlers=[follow_up(lambda done: [server.url("/feed")], kind="feed")]),
        "feed": Kind(every="2h", handlers=[follow_up(lambda _: [server.url("/2")], kind="feed")]),
    }
    with Live(kinds=kinds) as live:
        live.send(server.url("/list"), 5, kind="list")
        assert server.counts() == {"/list": 1, "/feed": 3, "/2": 1}
        assert live.send(server.url("/2"), 0, kind="feed").recur_at


def test_follow_ups_inherit_the_tag_and_a_handlers_second_try_repeats_none(server):
    def notify(done):
        for tag in (None, None, "own"):
            done.enqueue(Request(server.url("/hook"), kind="hook", json={}, tag=tag))
        if done.attempt == 1:
            raise OSError("busy")

    with Live(handlers=[notify], kinds={"hook": Kind(once=True)}) as live:
        job = live.send(server.url(), tag="ann")
        live.clock.advance("1m")
        live.run()
        assert live.ledger.history(job).events[-1].data["status"] == "applied"
        assert sorted(it.tag for it in live.ledger.jobs(Select(kind="hook"))) == [
            "ann",
            "ann",
            "own",
        ]


@pytest.mark.parametrize(
    "make",
    [
        lambda: Kind(max_reply_bytes=-1),
        lambda: Kind(conditional=True, method="POST"),
        lambda: Kind(headers={"Content-Length": "5"}),
        lambda: Config(kinds={"a": {"folow_redirects": True}}),
        lambda: Config(policy={"max_attempts": 0}),
    ],
)
def test_bad_settings_raise_invalid_input(make):
    with pytest.raises(InvalidInput):
        make()


@pytest.mark.parametrize(("status", "sent"), [(401, 1), (200, 3)])
def test_the_rapidload_example_sends_a_4xx_once_and_quotes_no_reply(
    server, monkeypatch, status, sent
):
    monkeypatch.setenv("RAPIDLOAD_ENDPOINT", server.url("/a"))
    monkeypatch.setenv("RAPIDLOAD_KEY", "made-up-key")
    server.routes["a"] = answering(status, text='{"errors": [{"detail": "ann@shop.example"}]}')
    config = Path(__file__).parents[2] / "examples/rapidload/retryledger.toml"
    with Ledger(":memory:", config=config) as ledger:
        job = ledger.enqueue("https://shop.example/", kind="cpcss").job
        ledger.work(drain=True)
        assert (ledger.job(job).state, len(server.seen)) == ("failed", sent)
        assert "ann@" in ledger.result(job, last_reply=True).text
        assert "ann@" not in repr(ledger.history(job))
