"""Narrowing a run of failures to the part that a machine made.

A spell is a part of a run between two pauses that are far longer than its usual gap.
"""

from dataclasses import replace
from itertools import pairwise
from statistics import median

from retryledger.projections.loops import traffic
from retryledger.projections.loops.rhythm import Rhythm, machine_rhythm, rises
from retryledger.projections.loops.stretches import Rows, Stretch


def rhythm_of(rows: Rows) -> Rhythm | None:
    program = traffic.is_program(rows.first, rows.commonest("agent"))
    return machine_rhythm(rows.gaps, rows.blur, program)


def _spells(rows: Rows, least_pause: float) -> list[tuple[int, int]]:
    """The first and last index of each spell."""
    pause = max(least_pause, 10 * median(rows.gaps[:3000]))
    cuts = [index + 1 for index, gap in enumerate(rows.gaps) if gap > pause]
    return [(first, stop - 1) for first, stop in pairwise([0, *cuts, len(rows)])]


def _narrowed(stretch: Stretch, first: int, last: int) -> Stretch:
    """From one of its failures to another."""
    if (first, last) == (0, len(stretch.failures) - 1):
        return stretch
    places = stretch.rows.frame["failed"].arg_true()
    return replace(
        stretch, start=stretch.start + places[first], stop=stretch.start + places[last] + 1
    )


def without_strays(stretch: Stretch, fewest: int) -> Stretch:
    """A lone failure long before or after a run is not part of it."""
    rows = stretch.failures
    spells = _spells(rows, 3600)
    kept = [(first, last) for first, last in spells if last > first]
    if not kept or kept[-1][1] - kept[0][0] + 1 < fewest:
        return stretch
    # The last waits of a backoff are long too, but each is only a few times the one before.
    return (
        stretch if rises(rows.gaps[-6:], rows.blur) else _narrowed(stretch, kept[0][0], kept[-1][1])
    )


def machine_part(stretch: Stretch, fewest: int) -> tuple[Stretch, Rhythm] | None:
    """The whole run if it has a rhythm, or else from the first spell with one to the last."""
    if rhythm := rhythm_of(stretch.failures):
        return stretch, rhythm
    spells = _spells(stretch.failures, 60)
    found = [
        (first, last, rhythm)
        for first, last in (spells if len(spells) > 1 else ())
        if last - first + 1 >= fewest
        and (rhythm := rhythm_of(Rows(stretch.failures.frame.slice(first, last - first + 1))))
    ]
    return (_narrowed(stretch, found[0][0], found[-1][1]), found[0][2]) if found else None
