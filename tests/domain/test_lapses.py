"""Work is not done twice, or left waiting, because a report was late or a clock was wrong."""

import pytest
from driving import DAY, HOUR, STEADY, Driver

from retryledger import Policy, domain


def expired(policy=STEADY):
    job = Driver(policy)
    token = job.claim_when_due()
    job.wait(601)
    job.advance()
    return job, token


@pytest.mark.parametrize("max_attempts", [1, 3])
def test_a_late_success_ends_a_job_that_has_not_been_sent_again(max_attempts):
    job, token = expired(Policy.of(max_attempts=max_attempts))
    assert job.answer(200, token=token).status == "succeeded"
    assert (job.job.submissions, job.job.lifetime, job.job.run_at) == (1, 0, None)
    assert (job.job.episode.ending, job.job.episode.failures) == ("succeeded", 0)
    assert domain.fold(job.events) == job.job


def test_a_late_acceptance_is_polled():
    job, token = expired()
    assert job.answer("pending", token=token).status == "accepted"
    assert (job.send(200).status, len(job.claims)) == ("succeeded", 1)


def test_a_pause_outlasts_it():
    job, token = expired()
    job.do(domain.pause)
    job.answer(200, token=token)
    assert job.job.paused
    assert job.do(domain.resume).job.state == "succeeded"


@pytest.mark.parametrize(
    "since",
    [
        lambda job: job.claim_when_due(),
        lambda job: job.do(domain.cancel),
        lambda job: job.ask("explicit", payload="p2"),
    ],
)
def test_it_changes_nothing_once_something_else_has_been_decided(since):
    job, token = expired()
    since(job)
    state = job.job.state
    assert (job.answer(200, token=token).status, job.job.state) == ("ignored", state)


def test_a_change_that_came_meanwhile_is_still_sent():
    job, token = expired()
    job.ask(payload="p2")
    job.answer(200, token=token)
    job.claim_when_due()
    assert job.job.claim.payload == "p2"


def test_a_late_failure_is_not_counted_twice():
    job, token = expired()
    assert (job.answer(500, token=token).status, job.job.failures) == ("ignored", 1)


@pytest.mark.parametrize(
    ("poll", "ask", "submissions"),
    [
        (401, {}, 1),
        (403, {}, 1),
        (400, {}, 1),
        (404, {}, 2),  # the server has lost the work
        (401, {"force": True}, 2),
        (401, {"payload": "p2"}, 2),
    ],
)
def test_a_retry_after_a_refused_poll_goes_on_polling(poll, ask, submissions):
    job = Driver()
    job.send("pending")
    assert job.send(poll).status == "failed"
    job.wait(2 * DAY)
    job.ask("explicit", **ask)
    job.send("pending")
    assert (job.send(200).status, len(job.claims)) == ("succeeded", submissions)


def test_a_job_that_asked_for_no_delay_goes_whatever_the_clock_said():
    for back in (5, 365 * DAY):
        job = Driver()
        job.wait(-back)
        assert job.claim().status == "claimed"
        job.answer(500)
        assert (job.waits, job.claim().status) == (120, "skipped")


def test_a_wait_keeps_its_length_when_the_clock_is_put_right():
    job = Driver()
    job.send(429, HOUR)
    job.wait(-365 * DAY)
    job.do(domain.hit)
    job.advance()
    assert job.waits == HOUR
    job.send(200)
    job.wait(HOUR)
    assert job.ask().status == "queued"


def test_a_time_that_the_caller_named_stays():
    job = Driver()
    job.ask(start_at=(named := job.now.replace(year=2031)))
    job.wait(-DAY)
    assert (job.claim().status, job.job.run_at) == ("skipped", named)


def test_a_job_made_once_keeps_its_idempotency_key_and_shares_it_with_no_other_ledger():
    def made(secret):
        now = Driver().now
        return domain.create("https://api.example/", now, key="paid-7", once=True, secret=secret)

    job = Driver()
    job.take(made(b"ours"))
    job.send(200)
    job.ask("explicit")
    assert job.job.idempotency_key == made(b"ours").job.idempotency_key
    assert job.job.idempotency_key != made(b"theirs").job.idempotency_key


def test_asking_again_changes_the_place_in_line_only_where_it_says_so():
    job = Driver()
    job.ask(priority=3, ordering_key="order-7")
    job.ask()
    assert (job.job.priority, job.job.ordering_key) == (3, "order-7")
    assert [event.type for event in job.ask(ordering_key="order-7").events] == ["placed"]
    job.ask(priority=0)
    assert (job.job.priority, job.job.ordering_key) == (0, "order-7")


def test_a_refusal_is_noted_once_a_day():
    job = Driver()
    job.do(domain.cancel)
    for _ in range(30):
        assert job.ask("auto").status == "refused"
        job.wait(HOUR)
    assert [event.type for event in job.events].count("refused") == 2
