"""The three triggers, the budget, schedules, cancel and pause."""

import pytest
from driving import DAY, HOUR, STEADY, Driver

from retryledger.domain import Policy, cancel, hit, pause, resume
from retryledger.domain.commands.control import forget


def exhausted(policy=STEADY):
    job = Driver(policy)
    for _ in range(3):
        job.send(500)
    return job


def test_explicit_resets_and_is_due_now():
    job = exhausted()
    assert (job.ask("explicit").status, job.waits, job.job.lifetime) == ("queued", 0, 0)


def test_explicit_keeps_a_due_jobs_place_in_the_line():
    job = Driver()
    job.wait(50)
    job.ask("explicit")
    assert job.waits == -50


def test_explicit_skips_a_submitting_job_but_keeps_a_new_payload():
    job = Driver()
    job.claim()
    assert job.ask("explicit").status == "skipped"
    assert job.ask("explicit", payload="p2").status == "merged"
    job.answer(200)
    job.claim_when_due()
    assert job.job.claim.payload == "p2"


def test_a_change_waits_an_hour_from_the_latest_claim_and_only_then_resets():
    job = exhausted()
    job.wait(10)
    assert (job.ask().status, job.waits, job.job.lifetime) == ("throttled", HOUR - 10, 3)
    job.wait(HOUR - 10)
    assert (job.advance().status, job.job.lifetime) == ("queued", 0)


def test_versions_that_arrive_in_flight_merge_into_one_follow_up_with_the_newest():
    job = Driver()
    job.claim()
    job.ask(payload="p2")
    job.ask(payload="p3")
    job.answer(200)
    job.claim_when_due()
    assert job.job.claim.payload == "p3"
    job.answer(200)
    assert (len(job.claims), job.job.run_at) == (2, None)


def test_a_repeated_change_writes_no_more_events():
    job = Driver()
    job.send(200)
    job.ask()
    assert job.ask().events == ()


def test_a_retry_carries_the_change_and_settles_it_only_by_succeeding():
    for ending, still_pending in ((200, False), (404, True)):
        job = Driver()
        job.send(500)
        job.ask(payload="p2")
        job.claim_when_due()
        assert job.job.claim.payload == "p2"
        job.answer(ending)
        assert job.job.follow_up is still_pending


def test_a_change_during_the_carrying_claim_is_not_settled_by_it():
    job = Driver()
    job.send(500)
    job.ask()
    job.claim_when_due()
    job.ask()
    job.answer(200)
    assert job.waits == HOUR


def test_the_idempotency_key_lasts_through_retries_and_changes_with_requeues_and_payloads():
    job = Driver()
    first = job.job.idempotency_key
    job.send(500)
    job.send(429, 60)
    assert job.job.idempotency_key == first
    keys = {
        first,
        job.ask(payload="p2").job.idempotency_key,
        job.ask("explicit").job.idempotency_key,
    }
    assert len(keys) == 3


def test_auto_requeues_a_degraded_job_three_times_with_growing_waits():
    job, waits = Driver(), []
    job.send("degraded")
    while job.ask("auto").status == "queued":
        waits.append(job.waits)
        job.send("degraded")
        job.do(hit)
    assert waits == [120, 240, 480]
    job.wait(DAY)
    assert job.ask("auto").status == "refused"
    job.wait(1)
    assert job.ask("auto").status == "queued"


def test_auto_requeues_a_failed_job_only_while_its_lifetime_count_is_low():
    assert exhausted().ask("auto").status == "refused"
    job = Driver()
    job.send(404)
    while job.ask("auto").status == "queued":
        job.send(404)
    assert len(job.claims) == 3


def test_the_budget_holds_against_explicit_requests_unless_forced():
    job = Driver()
    for _ in range(24):
        job.send(200)
        job.wait(1)
        job.ask("explicit")
    assert (job.job.state, job.job.hold, job.waits) == ("deferred", "budget", DAY - 24)
    job.ask("explicit", force=True)
    assert job.claim().events[-1].forced
    job.answer(500)
    job.wait(120)
    assert job.claim().status == "deferred"


def test_a_retry_after_outlives_requests_cancel_and_pause_unless_forced():
    job = Driver()
    job.send(429, 5000)
    job.do(pause)
    job.do(cancel)
    job.ask("explicit")
    assert job.waits == 5000
    job.ask("explicit", force=True)
    assert job.claim().status == "claimed"


def test_only_an_explicit_request_can_be_forced():
    with pytest.raises(ValueError, match="only an explicit"):
        Driver().ask("change", force=True)


@pytest.mark.parametrize("policy", ["default", "rapidload-legacy", "source-monitor"])
def test_cancel_fails_the_job_drops_the_follow_up_and_refuses_auto(policy):
    job = Driver(policy)
    token = job.claim_when_due()
    job.ask(payload="p2")
    job.do(cancel)
    assert job.answer(200, token=token).status == "ignored"
    assert (job.job.state, job.job.run_at, job.ask("auto").status) == ("failed", None, "refused")


def test_pause_has_no_end_and_resume_restores_the_wait():
    job = Driver()
    job.send(500)
    job.do(pause)
    job.ask()
    assert (job.job.state, job.job.run_at) == ("deferred", None)
    job.do(resume)
    assert (job.job.state, job.waits, job.job.follow_up) == ("queued", 120, True)


def test_a_pause_in_flight_keeps_the_result_and_resuming_does_not_resend():
    job = Driver()
    job.claim()
    job.do(pause)
    assert job.answer(200).job.paused
    job.do(resume)
    assert (job.job.state, job.job.run_at) == ("succeeded", None)


def test_a_schedule_makes_no_burst_after_downtime():
    job = Driver(Policy.of(every="2h"))
    job.send(200)
    assert job.waits == 2 * HOUR
    job.wait(5 * DAY)
    job.send(404)
    assert (len(job.claims), job.waits) == (2, 2 * HOUR)


def test_a_schedule_that_the_budget_cannot_allow_is_refused():
    with pytest.raises(ValueError, match="48 submissions in 24 h, but the budget is 24"):
        Policy.of(every="30m")


def test_a_new_policy_does_not_rewrite_a_due_time():
    job = Driver()
    job.send(500)
    job.policy = Policy.of(base_delay=1)
    job.wait(60)
    assert job.claim().events == ()


def test_forgetting_a_paused_job_keeps_its_success():
    job = Driver()
    job.send(200)
    job.do(pause)
    job.do(forget)
    assert (job.job.state, job.job.cancelled, job.job.payload) == ("succeeded", False, None)
