import logging
from itertools import product

import pytest
from driving import Driver, reply

from retryledger.domain import cancel, dump_event, fold, load_event, pause
from retryledger.domain import events as ev
from retryledger.domain.codec import TYPES
from retryledger.domain.descriptions import describe
from retryledger.domain.errors import IllegalMove
from retryledger.domain.evolve import RULES, altered, evolve
from retryledger.domain.machine import MACHINE

# How to bring a new job into each situation. These are the columns of the table below.
SITUATIONS = {
    "queued": lambda job: None,
    "sent": lambda job: job.claim(),
    "accepted": lambda job: job.send("pending"),
    "polling": lambda job: (job.send("pending"), job.claim_when_due()),
    "deferred": lambda job: job.send(429, 60),
    "paused": lambda job: job.do(pause),
    "succeeded": lambda job: job.send(200),
    "failed": lambda job: job.send(404),
    "cancelled": lambda job: job.do(cancel),
}
# The state that follows, by its first three letters, or "-" where the event is refused.
EXPECTED = """
claimed            sub -   -   -   sub -   -   -   -
accepted           -   sub -   -   -   -   -   -   -
poll_started       -   -   sub -   -   -   -   -   -
polled             -   -   -   sub -   -   -   -   -
succeeded          -   suc -   suc -   -   -   -   -
retry_scheduled    -   que -   que -   -   -   -   -
failed             -   fai -   fai -   -   -   -   -
deferred           def -   -   -   def def -   -   -
deferred:reply     -   def -   def -   -   -   -   -
requeued:explicit  que -   -   -   que que que que que
requeued:change    que -   -   -   que -   que que que
requeued:auto      -   -   -   -   -   -   que que -
requeued:schedule  -   -   -   -   -   -   que que -
cancelled          fai fai fai fai fai fai -   fai -
paused             def -   -   -   def -   def def def
pause_requested    -   sub sub sub -   -   -   -   -
resumed            -   -   -   -   -   que -   -   -
rescheduled        -   -   -   -   -   -   suc fai fai
rejected           fai -   -   -   fai -   -   -   -
late_reply         que sub sub sub def def suc fai fai
"""
ROWS = {name: rest for name, *rest in map(str.split, EXPECTED.strip().splitlines())}
# These begin a job or belong to another aggregate, so the job's machine has no row for them.
NOT_OF_AN_EXISTING_JOB = {
    "created",
    "observed",
    "retracted",
    "day_purged",
    "purged",
    "handler_scheduled",
    "handler_started",
    "handler_finished",
}
SAMPLES = {"int": 1, "str": "x", "Reply": reply(500), "State": "queued", "tuple": ()}


def example(event_type, at, **given):
    """An event with a made-up value for each field that it needs."""

    def sample(annotation):
        choices = getattr(annotation, "__args__", ())
        if annotation.__name__ == "Literal":
            return choices[0]
        return at if annotation.__name__ == "datetime" else SAMPLES[annotation.__name__]

    needed = {n: f for n, f in event_type.model_fields.items() if f.is_required()}
    return event_type(**{name: sample(f.annotation) for name, f in needed.items()} | given)


@pytest.mark.parametrize(("row", "situation"), list(product(ROWS, SITUATIONS)))
def test_each_event_moves_a_job_or_is_refused(row, situation):
    driver = Driver()
    SITUATIONS[situation](driver)
    name, _, variant = row.partition(":")
    fields = {"": {}, "reply": {"reply": reply(429)}}.get(variant, {"trigger": variant})
    event = example(TYPES[name], driver.now, version=driver.job.version + 1, **fields)
    expected = ROWS[row][list(SITUATIONS).index(situation)]
    if expected == "-":
        with pytest.raises(IllegalMove, match=f"{name} cannot happen to a {driver.job.state}"):
            evolve(driver.job, event)
    else:
        assert evolve(driver.job, event).state[:3] == expected


@pytest.mark.parametrize("name", TYPES)
def test_every_event_has_a_row_a_rule_and_a_description(name):
    of_a_job = name not in NOT_OF_AN_EXISTING_JOB
    assert (name in MACHINE.events, TYPES[name] in RULES) == (of_a_job, of_a_job)
    event = example(TYPES[name], Driver().now)
    assert "None" not in describe(event)  # it raises for an event that it does not know
    assert load_event(*dump_event(event)) == event
    assert load_event(*dump_event(event, placed=True), ("x", 1)) == event


STORED_TYPES = """
created requeued changed placed refused rewound scheduled tagged follow_up_postponed rescheduled
claimed reclaimed accepted poll_started polled succeeded retry_scheduled deferred failed
late_reply rejected cancelled pause_requested paused resumed hit forgotten joined reported
slowed abandoned handler_scheduled handler_started handler_finished observed retracted
day_purged purged
"""


def test_renaming_a_class_cannot_change_a_stored_type_unnoticed():
    assert set(TYPES) == set(STORED_TYPES.split())


def test_a_misspelt_field_is_refused():
    with pytest.raises(TypeError, match="Job has no field called failurs"):
        altered(Driver().job, failurs=1)


def test_the_machine_writes_nothing_to_the_applications_log(caplog):
    with caplog.at_level(logging.DEBUG):
        Driver().send(500)
    assert caplog.records == []


def test_the_table_refuses_a_history_with_two_live_claims():
    job = Driver()
    job.claim()
    second = ev.Claimed(version=3, at=job.now, token="b", expires_at=job.now)
    with pytest.raises(IllegalMove, match="claimed cannot happen to a submitting job"):
        fold([*job.events, second])


def test_a_history_with_a_gap_is_refused():
    job = Driver()
    job.send(500)
    with pytest.raises(IllegalMove, match="expected event 2"):
        fold([job.events[0], job.events[2]])


def test_events_are_frozen_and_stored_under_stable_names():
    job = Driver()
    job.send(200)
    assert [dump_event(e)[0] for e in job.events] == ["created.v1", "claimed.v1", "succeeded.v1"]
    assert [load_event(*dump_event(e)) for e in job.events] == job.events
    with pytest.raises(ValueError, match="frozen"):
        job.events[0].url = "https://other.example/"
