import asyncio
import json
import sys

import httpx
import pytest

from retryledger import Kind, Request
from retryledger.handlers import Fatal, Skip, follow_up, publish, retention

A = "https://api.example/a"


@pytest.fixture
def db(shared_db):
    return shared_db


def with_handlers(harness, *handlers, replies=(200,), **policy):
    h = harness(replies, kinds={"default": Kind(handlers=handlers)}, policy=policy)
    h.ledger.enqueue(A)
    return h


def finishes(h, url=A):
    events = h.ledger.history(url).events
    return [entry.data for entry in events if entry.type == "handler_finished"]


def test_each_handler_is_recorded_and_none_stops_another_or_resubmits_the_job(harness):
    async def applies(completion):
        assert (completion.succeeded, completion.url, completion.result.status) == (True, A, 200)

    def skips(completion):
        raise Skip("nothing new")

    def says_skipped(completion):
        return "skipped"

    def hopeless(completion):
        raise Fatal("bad data")

    def broken(completion):
        sys.exit("down")

    h = with_handlers(harness, broken, hopeless, applies, skips, says_skipped)
    h.run("24h")
    assert sorted((f["handler"], f["status"], f["reason"]) for f in finishes(h)) == [
        ("applies", "applied", ""),
        *[("broken", "failed", "RuntimeError: SystemExit: down")] * 5,
        ("hopeless", "failed", "bad data"),
        ("says_skipped", "skipped", ""),
        ("skips", "skipped", "nothing new"),
    ]
    assert (len(h.requests), h.ledger.job(A).state) == (1, "succeeded")


def test_handlers_run_when_a_job_is_given_up_but_not_for_each_retry(harness):
    seen = []
    h = with_handlers(harness, lambda c: seen.append((c.succeeded, c.reply.status)), replies=[500])
    h.run("24h")
    assert seen == [(False, 500)]


@pytest.mark.parametrize(("crashes", "last"), [(1, "applied"), (2, "failed")])
def test_a_handler_runs_again_after_a_crash_up_to_its_cap(harness, crashes, last):
    attempts = []

    async def crash():
        worker = asyncio.create_task(h.run_async("1h"))
        running.append(worker)
        await asyncio.gather(worker, return_exceptions=True)

    async def handler(completion):
        attempts.append(completion.attempt)
        if completion.attempt <= crashes:
            running[-1].cancel()
            await asyncio.Event().wait()

    running, h = [], with_handlers(harness, handler, handler_attempts=2)
    for _ in range(crashes):
        asyncio.run(crash())
    h.run("24h")
    assert (attempts, finishes(h)[-1]["status"], len(h.requests)) == ([1, 2], last, 1)


def test_a_handler_that_hangs_is_ended(harness):
    async def hangs(completion):
        await asyncio.Event().wait()

    h = with_handlers(harness, hangs, handler_timeout=0.05, handler_attempts=1)
    h.run()
    assert [f["reason"] for f in finishes(h)] == ["no end within 0.05 s"]


def test_a_fatal_item_is_skipped_and_recorded_and_only_a_transient_one_is_tried_again(harness):
    tried = []

    def each(completion):
        for item in completion.items(["good", "bad", "flaky", "also good"]):
            with item as name:
                tried.append(name)
                if name == "bad":
                    raise Fatal("no title")
                if name == "flaky" and completion.attempt == 1:
                    raise OSError("busy")

    h = with_handlers(harness, each)
    h.run("1h")
    first, second = finishes(h)
    assert tried == ["good", "bad", "flaky", "also good", "flaky"]
    assert (first["status"], first["skipped"]) == (
        "failed",
        [{"item": "bad", "reason": "no title"}],
    )
    assert second["status"] == "applied"


def test_follow_up_enqueues_only_new_jobs_and_skips_bad_urls(harness):
    def links(completion):
        return [f"{A}/item", "javascript:void(0)"] if completion.url == A else []

    h = with_handlers(harness, follow_up(links))
    h.run("2h")
    h.ledger.enqueue(A)
    h.run("2h")
    assert [request.url.path for _, request in h.requests] == ["/a", "/a/item", "/a"]
    assert finishes(h)[0]["skipped"][0]["item"] == "javascript:void(0)"


@pytest.mark.parametrize(
    "following", [lambda c: f"{c.url}/next", lambda c: Request(A, trigger="explicit")]
)
def test_a_chain_of_follow_ups_cannot_become_the_next_loop(harness, caplog, following):
    h = with_handlers(
        harness, lambda completion: completion.enqueue(following(completion)), max_chain=3
    )
    h.run("30d")
    assert len(h.requests) == 1 + 3
    assert "has reached max_chain (3)" in caplog.text


def test_publish_delivers_the_completion_as_a_job_with_retries_of_its_own(harness):
    hook = "https://hooks.example/done"
    h = with_handlers(harness, publish(hook), replies={A: [404], hook: [500, 200]})
    h.run("24h")
    _, first, second = (request for _, request in h.requests)
    event = json.loads(second.content)
    assert (event["event"], event["url"], event["status"], first.content) == (
        "failed",
        A,
        404,
        second.content,
    )


def test_retention_prunes_the_jobs_older_results(harness):
    h = with_handlers(
        harness, retention(keep=2), replies=[httpx.Response(200, text="feed")], every="2h"
    )
    h.run("24h")
    assert (len(h.requests), h.ledger.forget(A).results) == (13, 2)
