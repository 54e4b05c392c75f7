"""Selecting jobs, and what an operator's command does to a selection."""

from datetime import timedelta

import httpx
import pytest

from retryledger import InvalidInput, Kind, Select

URL, OTHER = "https://api.example/hook", "https://other.example/hook"


def bodies(h):
    return sorted(r.request.content.decode() for r in h.requests)


def test_every_field_of_a_selection_narrows(harness):
    h = harness()
    job = h.ledger.enqueue(URL, key="order-7", tag="ann").job
    now, moment = h.clock.now, timedelta(seconds=1)
    right = {"key": "order-7", "kind": "default", "state": "queued", "host": "api.example"}
    right |= {"url": URL, "tag": "ann", "since": now, "until": now + moment}
    wrong = {"key": "order-8", "kind": "feed", "state": "failed", "host": "other.example"}
    wrong |= {"url": OTHER, "tag": "bob", "since": now + moment, "until": now}
    assert h.ledger.jobs(Select(**right)) == h.ledger.jobs(Select(url=job.id, tag="ann")) == [job]
    assert h.ledger.jobs(Select(url=job.id, key="order-8")) == []
    for name, value in wrong.items():
        assert h.ledger.cancel(Select(**right | {name: value})) == [], name
    with pytest.raises(InvalidInput, match="must be datetimes"):
        Select(since="yesterday")


@pytest.mark.parametrize("paused_by_name", [False, True])
def test_bulk_commands_leave_finished_work_finished(harness, paused_by_name):
    h = harness([lambda request: httpx.Response(404 if request.content == b"bad" else 200)])
    done = [h.ledger.enqueue(URL, body=body).job for body in ("ok", "bad")]
    h.run()
    h.ledger.enqueue(URL, body="waiting")
    h.requests.clear()
    if paused_by_name:
        h.ledger.pause(done[0])
    h.ledger.pause(Select(url=URL))
    h.ledger.cancel(Select(url=URL))
    assert h.ledger.job(done[0]).state == "succeeded"
    h.ledger.retry(Select(state="failed"))
    h.run()
    h.ledger.retry(Select())
    h.run()
    assert bodies(h) == ["bad", "bad"]
    h.requests.clear()
    h.ledger.retry(Select(state="succeeded"))
    h.ledger.retry(Select(state="failed"), cancelled=True)
    h.run()
    assert bodies(h) == ["bad", "ok", "waiting"]


def test_a_bulk_pause_or_cancel_still_stops_a_schedule(harness):
    h = harness(kinds={"feed": Kind(every="2h")})
    for url in (URL, OTHER):
        h.ledger.enqueue(url, kind="feed")
    h.run()
    h.ledger.pause(Select(host="api.example"))
    h.ledger.cancel(Select(host="other.example"))
    h.run("1d")
    assert len(h.requests) == 2


def test_a_tags_failures_can_be_retried_since_a_time(harness):
    h = harness([404])
    h.ledger.enqueue(URL, body="old", tag="ann")
    h.run("2h")
    outage = h.clock.now
    h.ledger.enqueue(URL, body="new", tag="ann")
    h.ledger.enqueue(URL, body="new", tag="bob")
    h.run("1h")
    (receipt,) = h.ledger.retry(Select(tag="ann", state="failed", since=outage))
    assert h.ledger.exchanges(receipt.job)[0].body == b"new"


def test_a_paused_tag_holds_later_jobs_until_it_is_resumed(harness):
    h = harness()
    h.ledger.enqueue(URL, body="done", tag="ann")
    h.run("2h")
    h.ledger.enqueue(URL, body="before", tag="ann")
    h.ledger.pause(Select(tag="ann"))
    later = h.ledger.enqueue(URL, body="after", tag="ann")
    assert (later.job.paused, later.run_at) == (True, None)
    h.ledger.enqueue(URL, body="done", tag="ann")
    h.ledger.enqueue(URL, body="before", tag="ann", trigger="explicit")
    h.ledger.enqueue(URL, body="other", tag="bob")
    h.ledger.rebuild()
    h.ledger.enqueue(URL, body="rebuilt", tag="ann")
    h.run("1d")
    assert bodies(h) == ["done", "other"]
    h.ledger.resume(Select(tag="ann"))
    h.ledger.enqueue(URL, body="free", tag="ann")
    h.run()
    assert bodies(h) == ["after", "before", "done", "done", "free", "other", "rebuilt"]
