"""A job reads back as it was stored, from its snapshot or from the events of its first try."""

from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from retryledger import Ledger, Policy, Request, domain
from retryledger.domain.outcomes import Outcome, Reply
from retryledger.testing import Harness

A = "https://api.example/a"
START = datetime(2030, 1, 1, tzinfo=UTC)

text = st.none() | st.text('aé"\\\n', min_size=1, max_size=3)
steps = st.sampled_from([0, 1, 1_234_567, -5]).map(lambda micros: timedelta(microseconds=micros))
jobs = st.fixed_dictionaries(
    {"payload": text, "salt": text},
    optional={
        **dict.fromkeys(("key", "tag", "ordering_key", "trace", "site"), text),
        **dict.fromkeys(("once", "from_schedule"), st.booleans()),
        **dict.fromkeys(("priority", "depth"), st.integers(0, 2)),
        "start_at": st.just(START + timedelta(microseconds=1)),
    },
)
replies = st.builds(
    lambda given: Reply(**given),
    st.fixed_dictionaries(
        {"outcome": st.sampled_from([Outcome.OK, Outcome.OK, Outcome.DEGRADED, Outcome.TIMEOUT])},
        optional={
            "status": st.sampled_from([200, 304]),
            "duration": st.floats(0, 100),
            "result": text,
            "redirects": st.integers(0, 1),
        },
    ),
)


@given(jobs, replies, steps, steps, text, st.sampled_from([Policy(), Policy(every="1h")]))
def test_a_job_reads_back_equal_at_each_step(fields, reply, waited, took, endpoint, policy):
    def stored(step):
        ledger._store.write(lambda transaction: transaction.append(step))
        assert ledger.jobs() == [step.job]
        return step.job

    with Ledger(":memory:") as ledger:
        job, sent = stored(domain.create(A, START, **fields)), START + waited
        job = stored(domain.claim(job, sent, policy, method="PUT", endpoint=endpoint))
        if job.claim:
            stored(domain.record(job, job.claim.token, reply, sent + took, policy))


@pytest.mark.parametrize("change", ["none", "hit", "cancel", "made again"])
def test_a_job_that_the_writer_knows_is_read_again_only_if_it_has_changed(db, change, caplog):
    with Harness(db=db) as h:
        known = h.ledger.enqueue(A).job
        if change == "made again":
            h.ledger.purge(known)
            h.clock.advance(1)
            h.ledger.enqueue(A)
        elif change != "none":
            getattr(h.ledger, change)(known)
        found = h.ledger._store.write(lambda t: t.jobs([known.id], wait=False, known=[known]))
        assert (found[known.id], found[known.id] is known) == (h.ledger.job(A), change == "none")
        assert "damaged" not in caplog.text


def test_a_finished_job_takes_little_room(tmp_path):
    path = tmp_path / "ledger.db"
    Ledger(path).close()
    empty = path.stat().st_size
    with Harness(db=path) as h:
        h.ledger.enqueue_many(Request(f"{A}/{number}", json={}) for number in range(500))
        assert h.run().succeeded == 500
    assert (path.stat().st_size - empty) / 500 < 1900
