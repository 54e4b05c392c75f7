import random
from itertools import accumulate

import pytest

from retryledger.projections.loops.estimates import estimate
from retryledger.projections.loops.frames import frame_of
from retryledger.projections.submission import SECOND, Submission


def guess(gaps, *, whole=False, gave_up=True, outcome="http_5xx", **fields):
    times = [int(at) if whole else at for at in accumulate(gaps, initial=1000.4)]
    job = Submission(0, "/a", "/a", "default", "POST", outcome, **fields)
    return estimate(frame_of(job._replace(at=round(at * SECOND)) for at in times), gave_up)


def layers(inner, outer):
    return [gap for pause in outer for gap in (*inner, pause)] + inner


@pytest.mark.parametrize(
    ("gaps", "first", "growth", "longest", "nesting"),
    [
        ([60] * 400, 60, 1, None, 1),
        ([60] * 30 + [9000] + [60] * 30, 60, 1, None, 1),
        ([2, 4, 8, 16, 32, 64], 2, 2, None, 1),
        ([5, 15, 45, 135, 405, 1215], 5, 3, None, 1),
        ([1, 2, 4, 8, 16] + [30] * 300, 1, 2, 30, 1),
        ([0, 2, 4, 8, 16, 32, 64], 0, 2, None, 1),
        (layers([0.5, 1], [20] * 4), 20, 1, None, 3),
        (layers([0.5, 1], [0] * 4), 0, 1, None, 3),
        (layers([0.5, 1], [1, 2, 4, 8]), 1, 2, None, 3),
        (layers([0, 2, 4], [60] * 9)[2:], 60, 1, None, 4),
    ],
)
def test_settings_are_read_from_exact_timing(gaps, first, growth, longest, nesting):
    found = guess(gaps)
    assert (found.first_wait, found.growth, found.longest_wait) == (first, growth, longest)
    assert (found.attempts, found.nesting, found.confidence) == (len(gaps) + 1, nesting, "high")


def test_a_high_confidence_is_earned():
    """Random clients with jitter, in precise and in whole-second logs."""
    chance, sure, right = random.Random(15), 0, 0
    for _ in range(150):
        first, growth = chance.choice([0.2, 1, 5, 60]), chance.choice([1, 2, 3])
        jitter, ceiling = chance.choice([0, 0.1, 0.25, 1]), first * chance.choice([30, 1000])
        waits = [min(first * growth**n, ceiling) for n in range(chance.randint(7, 30))]
        gaps = [wait * (1 - jitter * chance.random()) + 0.02 for wait in waits]
        found = guess(gaps, whole=chance.random() < 0.5)
        if found.confidence == "high":
            sure += 1
            near = found.first_wait == pytest.approx(first, rel=0.35)
            right += near and found.nesting == 1 and found.growth == pytest.approx(growth, rel=0.15)
    assert sure >= 60
    assert right >= 0.98 * sure


@pytest.mark.parametrize(
    ("found", "confidence", "basis"),
    [
        (guess([1, 2]), "low", "only 2 gaps"),
        (guess([0.3] * 50, whole=True), "low", "whole seconds"),
        (guess([3, 40, 11, 90, 2, 25, 70, 8, 55]), "low", "jitter"),
        (guess([40] * 9, outcome="timeout"), "medium", "includes the client's timeout"),
    ],
)
def test_it_says_why_it_is_unsure(found, confidence, basis):
    assert found.confidence == confidence
    assert basis in found.basis


def test_a_logged_duration_is_not_part_of_the_wait():
    found = guess([40] * 9, outcome="timeout", duration=30.0, gave_up=False)
    assert found.summary == "at least 10 attempts, waiting 10 s each time"


def test_successes_are_not_retries():
    assert guess([60] * 30, outcome="ok") is None


def test_bursts_that_are_cut_short_or_come_irregularly_keep_their_inner_wait():
    inner = [1, 2, 4]
    gaps = [*layers(inner, [50, 20, 300]), 90, 1, 70, *layers(inner, [35, 200, 15, 60] * 2)]
    found = guess([*gaps, 45, 1])
    assert (found.nesting, found.inner_wait, found.confidence) == (4, 1, "low")
    assert "irregular waits" in found.summary
