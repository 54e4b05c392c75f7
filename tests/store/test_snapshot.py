"""A snapshot reads back as the job that it was made from, in either of its forms."""

from datetime import UTC, datetime, timedelta

from hypothesis import given
from hypothesis import strategies as st

from retryledger import Ledger, Policy, Request, domain
from retryledger.domain.outcomes import Outcome, Reply
from retryledger.projections.snapshot import dump_job, load_job
from retryledger.testing import Harness

A = "https://api.example/a"
START = datetime(2030, 1, 1, tzinfo=UTC)

text = st.none() | st.text(min_size=1, max_size=3)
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
    seen = [domain.create(A, START, **fields).job]
    sent = START + waited
    seen.append(domain.claim(seen[0], sent, policy, method="PUT", endpoint=endpoint).job)
    if claim := seen[1].claim:
        seen.append(domain.record(seen[1], claim.token, reply, sent + took, policy).job)
    assert [load_job(job.id, dump_job(job)) for job in seen] == seen


def test_a_finished_job_takes_little_room(tmp_path):
    path = tmp_path / "ledger.db"
    Ledger(path).close()
    empty = path.stat().st_size
    with Harness(db=path) as h:
        h.ledger.enqueue_many(Request(f"{A}/{number}", json={}) for number in range(500))
        assert h.run().succeeded == 500
    assert (path.stat().st_size - empty) / 500 < 2200
