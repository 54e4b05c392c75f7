import httpx
import pytest
from driving import pauses
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from retryledger import Config, Kind, Ledger, Select, domain
from retryledger.adapters.store import event_store, rebuild
from retryledger.domain.time import from_micros
from retryledger.projections import read_models
from retryledger.projections.projector import Changes
from retryledger.projections.submission import Submission
from retryledger.services.logs.log_import import import_submissions
from retryledger.testing import Harness

A = "https://api.example/a"
URLS = [A, "https://api.example/b", "https://other.example/"]
REPLIES = [
    *(200, 404, 500, httpx.ConnectError("refused")),
    httpx.Response(429, headers={"retry-after": "7200"}),
    httpx.Response(202, headers={"location": "/ticket"}),
]


class AnyUse(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        kind = Kind(poll="location", handlers=[{"use": "retention", "keep": 1}])
        config = Config(policy={"poll_deadline": 20, "budget": 5}, kinds={"default": kind})
        self.harness = Harness(config=config)
        self.ledger = self.harness.ledger

    @rule(
        url=st.sampled_from(URLS),
        key=st.sampled_from([None, "k"]),
        trigger=st.sampled_from(["change", "auto", "explicit"]),
    )
    def enqueue(self, url, key, trigger):
        self.ledger.enqueue(url, key=key, trigger=trigger)

    @rule(reply=st.sampled_from(REPLIES), seconds=pauses)
    def work(self, reply, seconds):
        self.harness.replies = [reply]
        self.harness.run(seconds)

    @rule(command=st.sampled_from(["retry", "cancel", "pause", "resume", "hit", "forget"]))
    def operate(self, command):
        for job in self.ledger.jobs(limit=1):
            getattr(self.ledger, command)(job)

    @invariant()
    def snapshots_equal_the_fold(self):
        for job in self.ledger.jobs():
            assert self.ledger._store.read(lambda t, id=job.id: domain.fold(t.events(id))) == job

    @invariant()
    def the_audit_equals_what_was_received(self):
        audit = self.ledger.audit()
        polls = sum(request.url.path == "/ticket" for _, request in self.harness.requests)
        assert (audit.submissions, audit.polls) == (len(self.harness.requests) - polls, polls)
        assert self.ledger.audit(until=self.harness.clock.now.replace(year=2100)) == audit
        assert sum(self.ledger.counts().values()) == len(self.ledger.jobs())

    def teardown(self):
        with self.ledger:
            assert self.ledger.verify() == {}


def test_projections_equal_a_rebuild_after_any_use(monkeypatch):
    monkeypatch.setattr(rebuild, "_BATCH_BYTES", 700)  # so that rebuilds span batches
    run_state_machine_as_test(AnyUse, settings=settings(max_examples=15, stateful_step_count=20))


@pytest.mark.parametrize(
    "table",
    [
        table.name
        for table in read_models.ALL
        if table.name not in ("observed", "daily", "refusals")
    ],
)
@pytest.mark.parametrize("db", ["sqlite", "postgres"], indirect=True)
def test_verify_finds_damage_to_any_projection_and_rebuild_mends_it(harness, table):
    h = harness(kinds={"default": Kind(handlers=[print])})
    h.ledger.enqueue(A)
    h.run()
    h.ledger.retry(A)
    h.run()
    h.ledger.enqueue(URLS[1], ordering_key="7")
    h.ledger._store.write(lambda t: t.session.execute(f"DELETE FROM rl_{table}"))
    assert list(h.ledger.verify()) == [table]
    assert h.ledger.rebuild() == 13
    assert h.ledger.audit().submissions == 2


def test_a_crash_between_events_and_projections_stores_neither(harness, monkeypatch):
    h = harness()
    with monkeypatch.context() as patch:
        patch.setattr(Changes, "statements", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            h.ledger.enqueue(A)
    assert h.ledger.rebuild() == 0


def test_loading_a_job_reads_its_snapshot_and_none_of_its_events(harness, monkeypatch):
    h = harness()
    h.ledger.enqueue(A)
    for _ in range(30):
        h.ledger.hit(A)
    with monkeypatch.context() as patch:
        patch.setattr(event_store, "load_event", lambda *_: pytest.fail("an event was read"))
        assert h.ledger.hit(A).version == 32
        assert h.run().succeeded == 1


def seen(second, outcome="http_5xx"):
    return Submission(second * 10**6, A, A, "default", "POST", outcome, source="a.log", line=second)


def test_a_request_whose_outcome_was_logged_after_an_import_is_not_counted_twice(shared_db):
    import_submissions(shared_db, [seen(1, "unknown")])
    assert import_submissions(shared_db, [seen(1), seen(1)]).added == 1


def test_imports_add_only_what_is_new_and_are_never_jobs(shared_db, monkeypatch):
    monkeypatch.setattr("retryledger.services.logs.log_import._ROWS_PER_COMMIT", 2)
    log = [seen(1), seen(2), seen(2), seen(2), seen(3, "ok")]
    assert import_submissions(shared_db, log).added == 5
    assert import_submissions(shared_db, log).added == 0
    assert import_submissions(shared_db, [*log, seen(3, "ok"), seen(4)]).added == 2
    assert import_submissions(shared_db, log, label="second server").added == 5
    with Ledger(shared_db) as ledger:
        assert (ledger.audit().imported, ledger.audit().top[0].failures) == (12, 9)
        assert (ledger.jobs(Select()), ledger.verify()) == ([], {})
        history = ledger.history(A)
        assert (history.state, len(history.events)) == (None, 12)
        assert [(e.failures, e.ending) for e in history.episodes] == [(8, "succeeded"), (1, None)]
        assert ledger.enqueue(A).status == "queued"  # no throttle or budget has noticed them


def test_an_imported_history_can_be_cut_by_count_and_by_time(shared_db):
    outcomes = ["ok", "http_5xx", "unknown", "ok", "timeout", "timeout", "ok", "http_429"]
    import_submissions(shared_db, [seen(n, outcome) for n, outcome in enumerate(outcomes, 1)])

    def told(target=A, second=None, **options):
        as_of = None if second is None else from_micros(second * 10**6)
        history = ledger.history(target, as_of=as_of, **options)
        assert history.url == A
        return (
            history.explanation.partition(";")[0],
            [event.data["line"] for event in history.events],
            [(e.number, e.submissions, e.failures, e.ending) for e in history.episodes],
        )

    with Ledger(shared_db) as ledger:
        latest = (
            "Known only from imported logs (8 submissions)",
            [7, 8],
            [(2, 3, 2, "succeeded"), (3, 1, 1, None)],
        )
        assert told(limit=2) == latest
        assert told(ledger.audit(by="job").top[0].job, limit=2) == latest
        assert told(second=5, limit=3) == (
            "Known only from imported logs (5 submissions)",
            [3, 4, 5],
            [(1, 3, 1, "succeeded"), (2, 1, 1, None)],
        )
        assert told(second=0) == ("Nothing had happened yet.", [], [])


def test_an_imported_job_with_several_urls_is_counted_under_each(shared_db):
    other = URLS[1]
    import_submissions(shared_db, [seen(1), seen(2, "ok")._replace(url=other), seen(3)])
    with Ledger(shared_db) as ledger:
        counts = [(row.url, row.submissions, row.failures) for row in ledger.audit().top]
        assert counts == [(A, 2, 2), (other, 1, 0)]
        assert [event.data["line"] for event in ledger.history(A).events] == [1, 3]
        whole = ledger.history(ledger.audit(by="job").top[0].job)
        assert (whole.url, [event.data["line"] for event in whole.events]) == (A, [1, 2, 3])


def test_a_limit_too_large_for_the_database_means_everything(shared_db):
    huge, other = 10**20, URLS[1]
    import_submissions(shared_db, [seen(1), seen(2)])
    with Ledger(shared_db) as ledger:
        job = ledger.enqueue(other).job
        assert [len(ledger.history(url, limit=huge).events) for url in (A, other)] == [2, 1]
        assert (ledger.jobs(limit=huge), ledger.jobs(limit=huge, offset=huge)) == ([job], [])
        assert [row.submissions for row in ledger.audit(top=huge).top] == [2]
