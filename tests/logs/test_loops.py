from itertools import accumulate, groupby, pairwise
from statistics import median

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from logs_samples import analysis, every, sent

from retryledger.domain.errors import InvalidInput
from retryledger.domain.policy import Policy
from retryledger.projections.loops.analysis import analyse
from retryledger.projections.loops.frames import frame_of, rows_by_job, rows_of
from retryledger.projections.loops.scenarios import scenario_of
from retryledger.projections.loops.stretches import find_stretches
from retryledger.projections.loops.thresholds import Thresholds

HOUR = 3600


@pytest.mark.parametrize(
    ("rows", "loops"),
    [
        pytest.param(sent(every(599, 8)), 1, id="eight quick failures"),
        pytest.param(sent(every(1, 7)), 0, id="seven quick failures"),
        pytest.param(sent(every(600, 8)), 0, id="a gap of exactly ten minutes"),
        pytest.param(sent(every(1, 8) + every(7200, 20, 7200)), 1, id="a burst with a slow tail"),
        pytest.param(sent(every(HOUR - 1, 25)), 1, id="25 slow failures within a day"),
        pytest.param(sent(every(HOUR, 100)), 0, id="24 failures in each day"),
        pytest.param(sent(every(1, 7)) + sent([7], 200) + sent(every(1, 7, 8)), 0, id="a success"),
        pytest.param(sent(every(1, 4)) + sent([4], None) + sent(every(1, 4, 5)), 1, id="a blank"),
        pytest.param(sent(every(1, 50), None), 0, id="unknown outcomes"),
        pytest.param(sent(every(60, 25), 200, payload="p"), 1, id="25 successful writes"),
        pytest.param(sent(every(60, 24), 200, payload="p"), 0, id="24 successful writes"),
        pytest.param(sent(every(61, 500), 200, method="GET"), 0, id="healthy polling"),
        pytest.param(sent(every(61, 500), 304, method="HEAD"), 0, id="a health check"),
        pytest.param([sent([n], client=f"c{n}")[0] for n in range(99)], 0, id="many clients"),
        pytest.param([sent([n], 200, payload=f"p{n}")[0] for n in range(99)], 0, id="new payloads"),
        pytest.param([sent([n], job=f"j{n}")[0] for n in range(99)], 0, id="jobs sharing a URL"),
        pytest.param(sent(every(1, 5)) + sent(every(1, 5), kind="b"), 0, id="two kinds"),
        pytest.param([], 0, id="nothing"),
    ],
)
def test_a_loop_is_what_the_definition_says(rows, loops):
    assert len(analysis(rows).loops) == loops


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.lists(
        st.tuples(
            st.sampled_from([0, 5, 599, 600, 20_000]), st.sampled_from([500, 500, 500, 500, 200])
        ),
        max_size=30,
    )
)
def test_every_run_that_passes_the_thresholds_is_in_a_stretch(steps):
    times = list(accumulate(gap for gap, _ in steps))
    rows = [
        sent([at], status, method="GET")[0] for at, (_, status) in zip(times, steps, strict=True)
    ]

    def quick(run):
        return len(run) >= 4 and median(b - a for a, b in pairwise(run)) < 600

    def loops(run):
        stretches = [run, *(run[i : i + 4] for i in range(len(run)))]
        crowded = any(b - a < 86_400 for a, b in zip(run, run[6:], strict=False))
        return crowded or any(map(quick, stretches))

    runs = [
        [row.at // 10**6 for row in run]
        for status, run in groupby(rows, lambda row: row.status)
        if status == 500
    ]
    found = find_stretches(frame_of(rows), Thresholds(failures=4, daily_failures=6))
    spans = [(each.rows.start // 10**6, each.rows.end // 10**6) for each in found]
    for run in filter(loops, runs):
        assert any(start <= run[0] and run[-1] <= end for start, end in spans)
    if not loops([at for run in runs for at in run]):
        assert spans == []


def test_clients_can_be_taken_as_one_fleet():
    rows = [sent([n], client=f"worker-{n % 4}")[0] for n in range(12)]
    assert analysis(rows).loops == ()
    (loop,) = analysis(rows, per_client=False).loops
    assert (loop.client, loop.submissions) == (None, 12)


def test_repeated_successes_are_a_loop_only_if_something_shows_the_same_work():
    assert analysis(sent(every(60, 30), 200)).set_aside[0].code == "unknown_work"
    assert analysis(sent(every(60, 30), 200, work="order 7")).loops[0].suspected
    assert not analysis(sent(every(60, 30), 200, payload="same")).loops[0].suspected


def test_repeated_successes_by_an_unnamed_method_are_set_aside():
    found = analysis(sent(every(60, 30), 200, method=None))
    assert found.loops == ()
    assert "--method" in found.set_aside[0].reason


def test_a_threshold_that_makes_no_sense_is_refused():
    with pytest.raises(InvalidInput, match="failures"):
        Thresholds(failures=1)


def test_a_failure_is_a_retry_and_a_success_is_followed_by_a_new_demand():
    rows = sent(every(10, 8)) + sent([80, 5000], 200)
    scenario = scenario_of(frame_of(rows), rows[-1].at)
    assert [(phase.at, phase.status) for phase in scenario.phases] == [(0, 500), (80, 200)]
    assert [demand.at for demand in scenario.demands] == [5000]
    assert (scenario.successes, scenario.observed, scenario.duration) == ((80, 5000), 10, 5000)


def test_work_that_the_policy_gives_up_on_is_counted_as_its_cost():
    what_if = analysis(sent(every(60, 60)) + sent([HOUR], 200)).what_if
    assert (what_if.observed, what_if.simulated, what_if.given_up) == (61, 3, 1)


def test_work_that_the_policy_finishes_later_is_counted_as_delayed():
    rows = sent(every(1, 9)) + sent([9], 200) + sent([HOUR], 200, job="other")
    what_if = analysis(rows, "rapidload").what_if
    assert (what_if.simulated, what_if.delayed, what_if.delay) == (2, 1, 111)


def test_work_still_waiting_when_the_log_ends_is_pending():
    what_if = analysis(sent(every(1, 9))).what_if
    assert (what_if.simulated, what_if.pending) == (1, 1)


def test_the_what_if_can_cover_healthy_jobs_too():
    rows = sent(every(600, 30)) + sent([0], 200, job="a") + sent([5], 200, job="b")
    rows += sent([0, 9000], 200, job="c")
    what_if = analyse(frame_of(rows), Policy.of("default"), every_job=True).what_if
    assert (what_if.jobs, what_if.observed, what_if.simulated) == (4, 34, 7)


def test_rows_survive_the_trip_through_a_frame():
    rows = sent([0, 1], 429, client="c", duration=0.1, retry_after=5.0, source="s", line=3)
    assert list(rows_of(frame_of(rows))) == rows


def test_rows_are_handed_to_the_store_by_job_and_in_time_order():
    rows = [sent([-n], job=f"j{n % 3}")[0] for n in range(30)]
    runs = [list(run) for _, run in groupby(rows_by_job(frame_of(rows)), lambda row: row.job)]
    assert [len(run) for run in runs] == [10, 10, 10]
    assert all(run == sorted(run) for run in runs)
