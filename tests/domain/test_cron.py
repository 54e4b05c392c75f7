from datetime import UTC, datetime, timedelta

import pytest
from driving import DAY, HOUR, START, Driver

from retryledger import InvalidInput, Policy, bound, domain
from retryledger.domain.cron import Cron


class Nightly(Driver):
    def __init__(self, cron="0 4 * * *", start=START, **settings):
        self.policy = Policy.of(cron=cron, jitter=0, **settings)
        self.now, self.events = start, []
        self.take(domain.create("https://api.example/a", start, payload="p1", policy=self.policy))

    @property
    def sent(self):
        return [f"{at:%d %H:%M}" for at in self.claims]


def test_retries_do_not_move_the_next_run():
    job = Nightly()
    for status in (500, 500, 200, 500, 500, 500, 200):
        job.send(status)
    assert job.sent == [
        *("01 04:00", "01 04:02", "01 04:06"),
        *("02 04:00", "02 04:02", "02 04:06"),
        "03 04:00",
    ]


@pytest.mark.parametrize(
    ("month", "day", "runs"),
    [
        (3, 30, ["30 01:30", "31 01:00", "01 00:30"]),  # 02:30 is skipped, so it runs at 03:00
        (10, 26, ["26 00:30", "27 00:30", "28 01:30"]),  # 02:30 comes twice, and it runs once
    ],
)
def test_a_change_of_clocks_neither_loses_a_run_nor_doubles_one(month, day, runs):
    job = Nightly("30 2 * * *", datetime(2030, month, day, tzinfo=UTC), timezone="Europe/Paris")
    for _ in runs:
        job.send(200)
        job.wait(40 * 60)
        job.ask()
    assert job.sent == runs


def test_an_hourly_job_runs_each_hour_of_a_night_that_has_one_more():
    job = Nightly("@hourly", datetime(2030, 10, 26, 23, tzinfo=UTC), timezone="Europe/Paris")
    for _ in range(5):
        job.send(200)
    assert job.sent == ["26 23:00", "27 00:00", "27 01:00", "27 02:00", "27 03:00"]


@pytest.mark.parametrize("runs_before", [0, 1])
def test_downtime_makes_one_run(runs_before):
    job = Nightly()
    for _ in range(runs_before):
        job.send(200)
    job.now = START + timedelta(days=5, hours=9)
    job.ask()
    job.send(200)
    job.send(200)
    assert job.sent[runs_before:] == ["06 09:00", "07 04:00"]


@pytest.mark.parametrize("trigger", ["change", "auto"])
def test_asking_at_each_deploy_changes_only_the_payload(trigger):
    job = Nightly()
    for day in range(3):
        job.wait(2 * HOUR)
        assert job.ask(trigger, payload=f"day {day}").status == "merged"
        assert job.ask(trigger).events == ()
        job.claim_when_due()
        assert job.job.claim.payload == f"day {day}"
        job.ask(trigger)
        job.answer(200)
    assert job.sent == ["01 04:00", "02 04:00", "03 04:00"]


@pytest.mark.parametrize(("runs_before", "then"), [(0, "01 06:00"), (1, "01 06:00")])
def test_a_new_expression_takes_effect_when_the_job_is_asked_for(runs_before, then):
    job = Nightly()
    for _ in range(runs_before):
        job.send(200)
    job.policy = Policy.of(job.policy, cron="0 6 * * *")
    job.ask()
    job.send(200)
    assert job.sent[-1] == then


@pytest.mark.parametrize("runs_before", [0, 1])
def test_so_does_one_that_names_the_old_times_too(runs_before):
    job = Nightly("0 4 1 6 *")
    for _ in range(runs_before):
        job.send(200)
    job.wait(5 * HOUR)
    job.policy = Policy.of(job.policy, cron="0 4 * * *")
    job.ask()
    job.send(200)
    assert job.sent[-1] == "02 04:00"
    assert job.claims[-1].month == (6 if runs_before else 1)


def test_an_operator_can_run_it_now_and_a_cancelled_one_comes_back_on_time():
    job = Nightly()
    job.ask("explicit")
    job.send(200)
    job.do(domain.cancel)
    job.wait(DAY)
    assert (job.ask("auto").status, job.ask().status) == ("refused", "queued")
    job.send(200)
    assert job.sent == ["01 00:00", "02 04:00"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"cron": "daily"}, "names no time"),
        ({"cron": "0 0 31 2 *"}, "names no time"),
        ({"cron": "0 4 * * *", "timezone": "Paris"}, "no time zone is called 'Paris'"),
        ({"cron": "0 4 * * *", "timezone": "../x"}, "no time zone"),
        ({"timezone": "Europe/Paris"}, "`timezone` is that of a `cron`"),
        ({"cron": "0 4 * * *", "every": "1h"}, "not both"),
        ({"cron": "*/5 * * * *"}, "needs 288 submissions in 24 h, but the budget is 24"),
    ],
)
def test_a_schedule_that_cannot_be_kept_is_refused(settings, cause):
    with pytest.raises(InvalidInput, match=cause):
        Policy.of(**settings)


@pytest.mark.parametrize(
    ("nickname", "run"),
    [
        ("@hourly", "2025-03-04 11:00"),
        ("@daily", "2025-03-05 00:00"),
        ("@midnight", "2025-03-05 00:00"),
        ("@weekly", "2025-03-09 00:00"),
        ("@monthly", "2025-04-01 00:00"),
        ("@yearly", "2026-01-01 00:00"),
        ("@annually", "2026-01-01 00:00"),
    ],
)
def test_a_nickname_means_what_it_does_in_a_crontab(nickname, run):
    tuesday = datetime(2025, 3, 4, 10, 30, tzinfo=UTC)
    assert f"{Cron(nickname, 'UTC').next_after(tuesday):%Y-%m-%d %H:%M}" == run


def test_the_bound_counts_a_late_run_beside_the_next():
    policy = Policy.of(cron="0 4 * * *")
    job = Nightly()
    job.now = START + timedelta(days=1, hours=3)
    for _ in range(6):
        job.send(500)
    assert job.claims[-1] - job.claims[0] < timedelta(days=1)
    assert bound(policy, replies=["http_5xx"]).max_submissions == 6
