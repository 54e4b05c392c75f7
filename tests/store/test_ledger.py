"""The ledger's behaviour, the same in memory, on SQLite and on PostgreSQL."""

import hashlib
from datetime import timedelta
from functools import partial

import httpx
import pytest

from retryledger import InvalidInput, Kind, Ledger, NotFound, Request, Select
from retryledger.projections.read_models import KINDS
from retryledger.testing import Harness

A, B = "https://api.example/a", "https://other.example:8443/b"


def test_enqueue_says_what_happened_and_when_the_job_will_run(harness):
    h = harness()
    first = h.ledger.enqueue(A)
    assert (first.status, first.run_at) == ("queued", h.clock.now)
    assert h.ledger.enqueue("HTTPS://API.example:443/a#top").status == "merged"
    h.run()
    again = h.ledger.enqueue(A)
    assert (again.status, again.run_at) == ("throttled", h.clock.now + timedelta(hours=1))
    h.run("24h")
    assert [sent.at for sent in h.requests] == [first.run_at, again.run_at]


def test_two_bodies_for_one_url_are_both_delivered(harness):
    h = harness()
    h.ledger.enqueue(A, json={"n": 1})
    h.ledger.enqueue(A, body=b"\x00\xff")
    h.run()
    assert {(r.method, r.content) for _, r in h.requests} == {
        ("POST", b'{"n":1}'),
        ("POST", b"\x00\xff"),
    }
    with pytest.raises(InvalidInput, match="several jobs match"):
        h.ledger.job(A)
    assert len(h.ledger.history(A).others) == 1


@pytest.mark.parametrize("identity", [{"key": "order-7"}, {"kind": "state"}])
def test_with_a_key_or_coalesce_the_newer_payload_replaces_the_older(harness, identity):
    h = harness(kinds={"state": Kind(coalesce=True)})
    assert not h.ledger.enqueue(A, body="old", **identity).replaced
    assert h.ledger.enqueue(A, body="new", **identity).replaced
    h.run("24h")
    assert [request.content for _, request in h.requests] == [b"new"]


def test_a_keyed_job_that_moves_is_audited_under_each_url(harness):
    h = harness()
    for url in (A, B):
        h.ledger.enqueue(url, key="k")
        h.run("2h")
    assert [(top.url, top.submissions) for top in h.ledger.audit().top] == [(A, 1), (B, 1)]
    assert h.ledger.job(Select(key="k")).url == B


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("ftp://api.example/", "must begin with http"),
        ("api.example/a", "must begin with http"),
        ("https:///a", "no host"),
        ("https://a b.example/", "not a valid name"),
        ("https://api.example:99999/", "port"),
        ("https://me:hunter2/x@api.example/", "port"),
        ("https://api.example/a\r\nX: y", "non-printable"),
        ("https://api.example/\udcff", "cannot send"),
        ("https://api.example/?token=***0123456789ab", "masked"),
    ],
)
def test_a_bad_url_is_refused_with_its_cause_and_nothing_is_stored(harness, url, cause):
    h = harness()
    with pytest.raises(InvalidInput, match=cause) as refused:
        h.ledger.enqueue_many([A, url])
    assert "hunter2" not in str(refused.value)
    assert h.ledger.jobs() == []


def test_a_long_url_is_stored_and_found(harness):
    h = harness()
    noise = "".join(hashlib.sha256(b"%d" % n).hexdigest() for n in range(150))
    h.ledger.enqueue_many([f"{A}/{noise}/1", f"{A}/{noise}/2"])
    h.run()
    assert (h.ledger.audit().urls, h.ledger.job(f"{A}/{noise}/2").submissions) == (2, 1)


def test_results_and_failures_can_be_read_whatever_their_bytes(harness):
    body = bytes(range(256))
    h = harness([httpx.Response(500, content=body), httpx.Response(200, json={"css": "a{}"})])
    h.ledger.enqueue(A)
    h.run()
    assert (h.ledger.result(A), h.ledger.result(A, last_reply=True).body) == (None, body)
    h.run("1h")
    assert h.ledger.result(A).json() == {"css": "a{}"}
    assert h.ledger.hit(A).hits == 1
    with pytest.raises(NotFound, match="no job matches"):
        h.ledger.result(B)


def test_audit_filters_by_time_and_groups(harness):
    h = harness({A: [500], "*": [200]})
    start = h.clock.now
    h.ledger.enqueue_many([A, Request(B, kind="hook", body="1"), Request(B, kind="hook", body="2")])
    h.run("1h")
    audit = h.ledger.audit()
    assert (audit.submissions, audit.urls, audit.repeat_share) == (5, 2, 0.6)
    assert [(g.url, g.submissions, g.failures) for g in audit.top] == [(A, 3, 3), (B, 2, 0)]
    assert h.ledger.audit(since=start) == audit
    assert h.ledger.audit(since=start + timedelta(seconds=120)).submissions == 2
    assert h.ledger.audit(until=start + timedelta(seconds=120)).submissions == 3
    assert [g.host for g in h.ledger.audit(by="host").top] == ["api.example", "other.example:8443"]
    assert [(g.kind, g.submissions) for g in h.ledger.audit(by="kind").top] == [
        ("default", 3),
        ("hook", 2),
    ]
    assert [g.submissions for g in h.ledger.audit(by="job").top] == [3, 1, 1]


def test_history_now_and_as_of_a_time(harness):
    h = harness([500, 500, 500, 200])
    start = h.clock.now
    h.ledger.enqueue(A)
    h.run("1h")
    h.ledger.retry(A)
    h.run()
    now = h.ledger.history(A)
    assert [(e.submissions, e.failures, e.ending) for e in now.episodes] == [
        (3, 3, "exhausted"),
        (1, 0, "succeeded"),
    ]
    assert h.ledger.history(A, as_of=h.clock.now) == now
    assert h.ledger.history(A, limit=2).events == now.events[-2:]
    then = h.ledger.history(A, as_of=start + timedelta(seconds=130))
    assert (then.state, len(then.events)) == ("queued", 5)
    assert "(in 3 min 50 s): http_5xx was failure 2 of 3" in then.explanation
    assert h.ledger.history(A, as_of=start - timedelta(seconds=1)).state is None


def test_operators_select_by_state_host_or_kind(harness):
    h = harness([404])
    h.ledger.enqueue_many([A, Request(B, kind="hook")])
    h.run()
    assert [r.job.url for r in h.ledger.retry(Select(state="failed", host="other.example"))] == [B]
    assert h.ledger.retry(Select(host="other.example:443")) == h.ledger.retry([]) == []
    h.ledger.pause(Select(kind="hook"))
    h.run("24h")
    assert h.ledger.counts() == {
        "queued": 0,
        "submitting": 0,
        "deferred": 1,
        "succeeded": 0,
        "failed": 1,
    }
    h.ledger.resume(Select())
    h.ledger.cancel(B)
    h.run("24h")
    assert len(h.requests) == 2


def test_a_forced_request_passes_the_budget_and_the_audit_shows_it(harness):
    h = harness(policy={"budget": 1})
    h.ledger.enqueue(A)
    h.run()
    assert h.ledger.retry(A)[0].job.hold == "budget"
    h.ledger.retry(A, force=True)
    h.run()
    assert (h.ledger.audit().submissions, h.ledger.audit().forced) == (2, 1)


def test_submit_claims_from_any_state_but_stays_within_the_budget(harness):
    h = harness([500, httpx.Response(200, text="done")], policy={"budget": 3})
    h.ledger.enqueue(B)
    assert h.ledger.submit(A).status == "retry_scheduled"
    h.ledger.pause(A)
    assert h.ledger.submit(A).result.text == "done"
    assert h.ledger.submit(A).status == "succeeded"
    held = h.ledger.submit(A)
    assert (held.status, held.reply, "budget" in held.reason) == ("deferred", None, True)
    assert [str(request.url) for _, request in h.requests] == [A] * 3


def test_a_schedule_starts_and_stops_with_the_configuration(harness):
    h = harness(kinds={"feed": Kind()})
    plain = h.ledger.config
    h.ledger.enqueue(A, kind="feed")
    h.run("5h")
    h.ledger.config = type(plain)(kinds={"feed": Kind(every="2h")})
    h.run("5h")
    assert len(h.requests) == 1 + 3
    h.ledger.config = plain
    h.run("24h")
    assert (len(h.requests), h.ledger.job(A).run_at) == (4, None)


def test_a_worker_leaves_alone_a_kind_whose_settings_it_lacks(harness):
    h = harness(kinds={"css": Kind(endpoint="https://css.example/")})
    h.ledger.enqueue(A, kind="css")
    with pytest.raises(InvalidInput, match="no kind is called 'cs'"):
        h.ledger.enqueue(A, kind="cs")
    h.ledger.config = type(h.ledger.config)()
    assert h.ledger.work(drain=True).left == {"unknown_kind": 1}
    with pytest.raises(InvalidInput, match="without the settings of the kind css"):
        h.ledger.submit(Request(A, kind="css"))
    assert h.requests == []


def test_names_that_look_like_sql_or_array_syntax_stay_text(db):
    names = ['a"b', "a\\b", "a\\", "{a,b}", "NULL", "", " a ", "it's", "%s ?", "é\n"]
    with Ledger(db) as ledger:

        def found(transaction, wanted):
            sql = "SELECT name FROM rl_kinds WHERE name = ANY(?)"
            return sorted(name for (name,) in transaction.session.execute(sql, wanted))

        ledger._store.write(lambda t: t.session.upsert(KINDS, [(name, 1, 0) for name in names]))
        for wanted in ([], names, *([name] for name in names)):
            assert ledger._store.read(partial(found, wanted=wanted)) == sorted(wanted)


def test_a_write_too_large_for_one_statement_is_stored_whole(postgres_db, monkeypatch):
    monkeypatch.setattr("retryledger.adapters.store.backends.postgres._MOST_BYTES", 1000)
    bodies = {f"{A}/{n}": b"%d" % n * (1 + 50 * n) for n in range(30)}
    with Harness(db=postgres_db) as h:
        h.ledger.enqueue_many(Request(url, body=body) for url, body in bodies.items())
        h.run("1m")
        assert {str(sent.request.url): sent.request.content for sent in h.requests} == bodies
        assert (h.ledger.counts()["succeeded"], h.ledger.audit().submissions) == (30, 30)
        assert h.ledger.verify() == {}
