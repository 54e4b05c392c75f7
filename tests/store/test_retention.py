from pathlib import Path

import httpx
import pytest

from retryledger import InvalidInput, Kind, Ledger, Request

A = "https://api.example/a"


@pytest.fixture
def db(shared_db):
    return shared_db


def echo(request):
    return httpx.Response(200, content=b"re: " + request.content)


def with_versions(h, count):
    for version in range(count):
        h.ledger.enqueue(A, key="k", body=f"v{version}")
        h.run("1d")


def test_prune_goes_by_age_and_count_and_a_dry_run_removes_nothing(harness):
    h = harness([echo])
    with_versions(h, 5)
    audit = h.ledger.audit()
    planned = h.ledger.prune(keep=3, dry_run=True)
    assert (planned.payloads, planned.results, planned.jobs) == (2, 2, 1)
    assert h.ledger.prune(keep=3, older_than="4.5d", dry_run=True).results == 1
    assert h.ledger.prune(keep=3) == planned
    assert h.ledger.prune(older_than="2.5d").results == 1
    assert h.ledger.prune(keep=0).results == 1
    assert (h.ledger.result(A).text, h.ledger.audit()) == ("re: v4", audit)


def test_prune_never_removes_what_any_job_uses_however_many_there_are(harness):
    h = harness([echo])
    h.ledger.enqueue_many(Request(f"{A}/{n}", body="same") for n in range(600))
    h.run("30d")
    h.ledger.enqueue(A, body="not sent yet")
    assert h.ledger.prune(older_than=0, keep=0).bytes == 0
    h.ledger.hit(f"{A}/7")
    assert h.ledger.prune(older_than="7d", finished=True).jobs == 599
    assert (h.ledger.result(f"{A}/7").text, h.ledger.result(f"{A}/8")) == ("re: same", None)
    assert h.ledger.retry(f"{A}/8")[0].status == "skipped"
    h.run()
    assert h.requests[-1].request.content == b"not sent yet"


def test_prune_spares_what_a_pending_handler_will_read(harness):
    seen = []

    def flaky(completion):
        if completion.attempt == 1:
            raise OSError("later")
        seen.append(completion.result.text)

    h = harness([echo], kinds={"default": Kind(handlers=[flaky])})
    for body in ("first", "second"):
        h.ledger.enqueue(A, key="k", body=body, trigger="explicit")
        h.run(1)
    assert h.ledger.prune(older_than=0, finished=True).jobs == 0
    h.run("1m")
    assert seen == ["re: first", "re: second"]


def test_prune_must_be_told_what_is_old(harness):
    with pytest.raises(InvalidInput, match="say what is old"):
        harness().ledger.prune()


def test_forget_erases_one_job_and_keeps_its_counts(harness):
    h = harness([echo])
    with_versions(h, 2)
    h.ledger.enqueue(A, key="k", body="waiting")
    h.ledger.enqueue(f"{A}/other", body="kept")
    erased = h.ledger.forget(A)
    assert (erased.payloads, erased.results, h.ledger.result(A)) == (3, 2, None)
    h.run("1d")
    assert [request.content for _, request in h.requests] == [b"v0", b"v1", b"kept"]
    assert h.ledger.audit().top[0].submissions == 2
    h.ledger.enqueue(A, key="k", body="waiting")
    h.run()
    assert h.ledger.result(A).text == "re: waiting"


def test_a_reply_that_arrives_after_forget_is_not_kept(harness):
    def forgets(request):
        h.ledger.forget(A)
        return httpx.Response(200, text="personal")

    h = harness([forgets])
    h.ledger.enqueue(A)
    h.run()
    assert h.ledger.forget(A).bytes == 0


def test_forget_leaves_nothing_in_the_sqlite_files(tmp_path):
    def on_disk():
        return b"".join(path.read_bytes() for path in Path(tmp_path).iterdir())

    with Ledger(tmp_path / "ledger.db") as ledger:
        job = ledger.enqueue(f"{A}?token=hunter2", body="personal " * 2000).job
        assert b"hunter2" in on_disk()
        ledger.forget(job)
        assert b"hunter2" not in on_disk()
        assert b"personal" not in on_disk()
