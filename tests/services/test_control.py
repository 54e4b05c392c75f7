"""Selecting jobs, and what an operator's command does to a selection."""

from datetime import timedelta
from itertools import count

import httpx
import pytest

from retryledger import InvalidInput, Kind, Ledger, NotFound, Request, Select
from retryledger.domain import job_id
from retryledger.services.jobs import control

URL, OTHER = "https://api.example/hook", "https://other.example/hook"


@pytest.fixture
def db(shared_db):
    return shared_db


def bodies(h):
    return sorted(r.request.content.decode() for r in h.requests)


def test_one_kinds_folding_of_urls_selects_no_job_of_another_kind(harness):
    ledger = harness(kinds={"page": Kind(drop_query=True)}).ledger
    plain, page = ledger.enqueue(URL).job, ledger.enqueue(f"{URL}?id=1", kind="page").job
    assert [receipt.job.id for receipt in ledger.cancel(f"{URL}?id=2")] == [page.id]
    assert ledger.purge(Select(url=f"{URL}?id=2")).jobs == 1
    assert ledger.jobs() == [plain]


@pytest.mark.parametrize(
    "host", ["*", "*.example", "api.example/hook", "https://", "a.test,b.test"]
)
def test_a_pause_that_would_hold_no_host_is_refused(host):
    with Ledger(":memory:") as ledger, pytest.raises(InvalidInput, match="takes whole names"):
        ledger.pause(Select(host=host))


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


@pytest.mark.parametrize("name", ["url", "key", "kind", "state", "host", "tag", "since", "until"])
def test_a_filter_given_as_none_is_refused_by_every_call_that_changes_jobs(name):
    with Ledger(":memory:") as ledger:
        job = ledger.enqueue(URL, tag="ann").job
        select = Select(**{"url": URL, name: None})
        for call in ("retry", "cancel", "pause", "resume", "purge", "forget", "hit"):
            with pytest.raises(InvalidInput, match=f"`{name}` is None"):
                getattr(ledger, call)(select)
        assert ledger.jobs(select) == [job]


def test_so_are_a_blank_filter_and_a_limit_given_as_none():
    with Ledger(":memory:") as ledger:
        job = ledger.enqueue(URL, tag="ann").job
        for call, cause in [
            (lambda: ledger.purge(Select(tag="ann"), older_than=None), "`older_than` is None"),
            (lambda: ledger.prune(older_than=None, keep=0), "`older_than` is None"),
            (lambda: ledger.cancel([job, None]), "name a job"),
            (lambda: ledger.cancel(Select(tag=["ann", None])), "must be text"),
            (lambda: ledger.cancel(Select(host=" ")), "cannot be empty"),
        ]:
            with pytest.raises(InvalidInput, match=cause):
                call()
        for name in ("url", "key", "kind", "state", "host", "tag"):
            assert ledger.cancel(Select(**{name: []})) == []
            assert ledger.purge(Select(**{name: []})).jobs == 0
        assert ledger.jobs() == [job]


def test_a_list_means_any_of_its_values(harness):
    ledger = harness().ledger
    jobs = [
        ledger.enqueue(f"https://{name}.example/", key=name, kind=name, tag=name).job
        for name in "abc"
    ]
    for filters in (
        {"url": [jobs[0].id, jobs[1].url]},
        {"host": ["A.example", "https://b.example/x"]},
        *({name: iter("ab")} for name in ("key", "kind", "tag")),
        {"tag": {"a", "b"}, "state": ["queued", "failed"]},
    ):
        assert sorted(job.key for job in ledger.jobs(Select(**filters))) == ["a", "b"]


def test_a_short_id_finds_its_job(harness):
    ledger = harness().ledger
    job = ledger.enqueue(URL).job
    assert ledger.job(job.id[:8]) == ledger.history(job.id[:12]).job == job
    with pytest.raises(NotFound):
        ledger.job("0" * 8)
    assert ledger.cancel(job.id[:8])[0].status == "applied"
    assert ledger.purge(job.id[:8]).jobs == 1


def test_a_short_id_that_two_jobs_share_is_refused():
    ids = {}
    for number in count():
        id = job_id("", key=str(number))
        if (earlier := ids.setdefault(id[:8], number)) != number:
            break
    with Ledger(":memory:") as ledger:
        ledger.enqueue_many(Request(URL, key=str(each)) for each in (earlier, number))
        with pytest.raises(InvalidInput, match="several ids begin with"):
            ledger.cancel(Select(url=id[:8]))


@pytest.mark.parametrize("action", ["pause", "cancel"])
def test_a_job_is_stopped_whichever_live_state_it_was_seen_in(harness, action):
    h = harness({OTHER: [200], URL: [500]})
    live, done = (h.ledger.enqueue(url).job for url in (URL, OTHER))
    h.run()
    seen = {live.id: "submitting", done.id: "submitting"}
    receipts = control.operate_on(h.ledger._context(), action, seen)
    assert [receipt.status for receipt in receipts] == ["applied", "skipped"]
    h.run("1d")
    assert len(h.requests) == 2


def test_a_paused_host_holds_later_jobs_until_it_is_resumed(harness):
    h = harness(kinds={"relayed": Kind(endpoint="https://api.example/relay")})
    h.ledger.enqueue(URL, body="before")
    h.ledger.enqueue(OTHER, kind="relayed", body="relayed before")
    assert len(h.ledger.pause(Select(host="api.example"))) == 2
    assert "its host is paused" in h.ledger.enqueue(URL, body="after", tag="ann").reason
    h.ledger.enqueue(OTHER, kind="relayed", body="relayed after")
    h.ledger.enqueue(OTHER, body="elsewhere")
    h.ledger.pause(Select(tag="ann"))
    (retried,) = h.ledger.retry(Select(tag="ann"))
    (resumed,) = h.ledger.resume(Select(tag="ann"))
    assert (resumed.status, retried.held) == ("skipped", True)
    h.run("1h")
    assert bodies(h) == ["elsewhere"]
    h.ledger.resume(Select(host="api.example"))
    h.ledger.enqueue(URL, body="free")
    h.run()
    assert len(h.requests) == 6


def test_a_bulk_retry_sends_no_job_before_its_time_and_says_what_stays_held(harness):
    h = harness([404], policy={"budget": 1})
    spent = h.ledger.enqueue(URL, body="spent").job
    h.run()
    delayed = h.ledger.enqueue(URL, body="delayed", delay="3d")
    receipts = {receipt.job.id: receipt for receipt in h.ledger.retry(Select(url=URL))}
    assert receipts[spent.id].held
    assert "budget" in receipts[spent.id].reason
    kept = receipts[delayed.job.id]
    assert (kept.status, kept.run_at) == ("skipped", delayed.run_at)
    assert not any(receipt.held for receipt in h.ledger.retry(Select(url=URL), force=True))
    h.run()
    assert bodies(h) == ["delayed", "spent", "spent"]


def test_a_retry_says_that_a_host_or_an_earlier_job_still_holds_it(harness):
    h = harness([404], hosts={"other.example": {"rate": "1/1d"}})
    first, second = (h.ledger.enqueue(URL, body=body, ordering_key="k").job for body in "ab")
    limited = h.ledger.enqueue(OTHER).job
    h.run("1h")
    receipts = h.ledger.retry([first, second, limited])
    assert [receipt.held for receipt in receipts] == [False, True, True]
    assert f"waits for job {first.id}" in receipts[1].reason
    assert "its host takes no request until" in receipts[2].reason
