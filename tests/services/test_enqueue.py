"""What a caller can say about each job, and reading it back."""

import asyncio
import inspect
import json
from datetime import UTC, datetime, timedelta

import httpx
import pytest

from retryledger import AsyncLedger, InvalidInput, Kind, Ledger, Select

URL = "https://api.example/hook"


@pytest.fixture
def db(shared_db):
    return shared_db


@pytest.fixture
def cli(quick_cli):
    return quick_cli


def test_headers_and_method_are_sent_read_back_and_kept_out_of_events(harness):
    h = harness([httpx.Response(503, text="busy"), httpx.Response(201, text="made")])
    headers = {"Authorization": "Bearer hunter2", "Content-Type": "text/csv"}
    job = h.ledger.enqueue(URL, body="a,b", method="put", headers=headers).job
    h.run("1h")
    sent = h.requests[-1].request
    assert (sent.method, sent.headers["authorization"]) == ("PUT", "Bearer hunter2")
    assert sent.headers["content-type"] == "text/csv"
    first, second = h.ledger.exchanges(job)
    assert [(each.number, each.result.text) for each in (first, second)] == [
        (1, "busy"),
        (2, "made"),
    ]
    assert (second.method, second.body, second.reply.status) == ("PUT", b"a,b", 201)
    assert second.headers["authorization"] == "Bearer hunter2"
    assert second.idempotency_key == sent.headers["idempotency-key"]
    assert h.ledger.exchanges(job, limit=1) == [second]
    assert "hunter2" not in repr(h.ledger.history(job).events) + repr(second)
    h.ledger.forget(job)
    assert [(each.headers, each.result) for each in h.ledger.exchanges(job)] == [(None, None)] * 2


def test_requests_that_differ_are_never_merged_into_one_job():
    with Ledger(":memory:") as ledger:

        def id_of(**more):
            return ledger.enqueue(URL, json={"a": 1}, **more).job.id

        plain = id_of()
        assert id_of(method="POST") == id_of(headers={}) == plain
        assert id_of(headers={"A": "1", "B": "2"}) == id_of(headers={"b": "2", "a": "1"})
        differing = [{"method": "PUT"}, {"tag": "a"}, {"tag": "b"}, {"headers": {"X-Shop": "1"}}]
        assert len({plain, *(id_of(**more) for more in differing)}) == 5


def test_a_delay_or_a_time_holds_the_job_and_the_newest_request_decides(harness):
    h = harness()
    start = h.clock.now
    assert h.ledger.enqueue(f"{URL}/1", delay="10m").run_at == start + timedelta(minutes=10)
    h.ledger.enqueue(f"{URL}/2", at=start + timedelta(hours=2))
    h.ledger.enqueue(f"{URL}/3", at=start - timedelta(days=1))
    h.ledger.enqueue(f"{URL}/4", delay="1h")
    h.ledger.enqueue(f"{URL}/4", delay="20m")
    h.ledger.enqueue(f"{URL}/5", delay="5h")
    assert "Scheduled for" in h.ledger.history(f"{URL}/5").explanation
    h.run("3h")
    h.ledger.retry(f"{URL}/5")
    h.ledger.enqueue(f"{URL}/1", delay="30m")  # it has succeeded, so this is a change
    h.run("1d")
    minutes = [(r.request.url.path[-1], (r.at - start).total_seconds() / 60) for r in h.requests]
    assert minutes == [("3", 0), ("1", 10), ("4", 20), ("2", 120), ("5", 180), ("1", 210)]


def test_once_makes_each_call_a_delivery_and_a_repeated_key_harmless(harness):
    h = harness(kinds={"hook": Kind(once=True)})
    for key in (None, None, "order-7", "order-7"):
        h.ledger.enqueue(URL, kind="hook", key=key, json={"paid": True})
    h.run("2h")
    assert h.ledger.enqueue(URL, kind="hook", key="order-7", json={"new": 1}).status == "skipped"
    h.run("2h")
    assert len({r.request.headers["idempotency-key"] for r in h.requests}) == len(h.requests) == 3


def test_two_ledgers_never_share_an_idempotency_key():
    with Ledger(":memory:") as one, Ledger(":memory:") as other:
        jobs = [it.enqueue(URL, key="k", body=body).job for it, body in ((one, "a"), (other, "b"))]
    assert jobs[0].id == jobs[1].id
    assert jobs[0].idempotency_key != jobs[1].idempotency_key


def test_a_key_cannot_pass_from_one_tag_to_another(harness):
    ledger = harness().ledger
    ledger.enqueue(URL, key="k", body="a")
    assert ledger.enqueue(URL, key="k", body="a", tag="ann").job.tag == "ann"
    refused = ledger.enqueue(URL, key="k", body="b", tag="bob")
    assert (refused.status, refused.replaced, refused.job.tag) == ("refused", False, "ann")
    assert [job.key for job in ledger.jobs(Select(tag="ann"))] == ["k"]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"headers": {"X": "hunter2\r\nHost: b"}}, "header X must be printable"),
        ({"headers": {"X hunter2": "a"}}, "header's name"),
        ({"headers": {"X": 5}}, "header X must be printable"),
        ({"headers": ["X: hunter2"]}, "must map"),
        ({"headers": {"Content-Length": "1"}}, "leave it out"),
        ({"headers": {"a": "1", "A": "2"}}, "given twice"),
        ({"method": "GET / HTTP/1.1"}, "not an HTTP method"),
        ({"delay": "soon"}, "not a duration"),
        ({"delay": 1, "at": datetime.now(UTC)}, "not both"),
        ({"at": datetime.fromisoformat("2030-01-01")}, "no zone"),
        ({"at": "tomorrow"}, "must be a datetime"),
        ({"at": datetime.max.replace(tzinfo=UTC)}, "years"),
        *(({"tag": tag}, "a tag must be") for tag in ("", " ", "a\0", "x" * 201, 7)),
    ],
)
def test_a_bad_argument_is_refused_with_its_cause(given, cause):
    with Ledger(":memory:") as ledger:
        with pytest.raises(InvalidInput, match=cause) as caught:
            ledger.enqueue(URL, **given)
        assert "hunter2" not in str(caught.value)
        assert ledger.jobs() == []


def test_the_command_takes_them_too_and_shows_what_was_sent(cli, server):
    url = server.url("/a")
    flags = ["--method", "PATCH", "--header", "X-Api-Key: hunter2", "--header", "X-Shop: 7"]
    cli("enqueue", url, "--data", "hello", "--tag", "ann", *flags)
    cli("enqueue", server.url("/b"), "--at", "2100-01-01T00:00:00Z")
    cli("work", "--once")
    listed = json.loads(cli("jobs", "--tag", "ann", "--since", "1h", "--json").stdout)
    assert [(job["url"], job["state"]) for job in listed["jobs"]] == [(url, "succeeded")]
    shown = cli("result", url, "--sent").stdout.splitlines()
    assert [shown[0], *shown[2:]] == [f"PATCH {url}", "x-api-key: ***", "x-shop: 7", "", "hello"]
    reply = cli.json("result", url)
    assert (reply["url"], reply["complete"], reply["text"]) == (url, True, "status 200")


def test_a_long_file_is_reported_whole_and_a_broken_body_is_not_sent(cli):
    rows = [f"{URL}/{number % 1200}," for number in range(2500)]
    (cli.folder / "jobs.csv").write_text("\n".join(["url,body", *rows, f"{URL},{{'a': 1}}"]))
    found = json.loads(cli("enqueue", "--from", "jobs.csv", "--json").stdout)
    assert (found["queued"], found["merged"], found["rejected"]) == (1200, 1300, 1)
    assert len({job["id"] for job in found["jobs"]}) == 1200
    assert found["duplicates"][-1] == {"line": 2501, "reason": "the same job as line 101"}
    assert "not valid JSON" in found["rejections"][0]["reason"]


def test_the_async_ledger_takes_the_same_arguments_and_streams_rows(server):
    async def main():
        async with AsyncLedger(":memory:") as ledger:
            job = (await ledger.enqueue(server.url("/a"), priority=2, ordering_key="k")).job
            await ledger.work(once=True)
            return job, [row["url"] async for row in ledger.audit_rows(status="2xx")]

    job, urls = asyncio.run(main())
    assert (job.priority, job.ordering_key, urls) == (2, "k", [server.url("/a")])
    for name, method in inspect.getmembers(Ledger, inspect.isfunction):
        if not name.startswith("_"):
            mirrored = inspect.signature(getattr(AsyncLedger, name))
            assert mirrored.parameters == inspect.signature(method).parameters
