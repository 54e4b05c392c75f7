"""What a client's retry settings seem to be, judged from the timing of its requests."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import fmean, median
from typing import NamedTuple

import polars as pl

from retryledger.domain.text import plural
from retryledger.domain.time import spoken
from retryledger.projections.loops.frames import FAILED
from retryledger.projections.loops.rhythm import LARGEST_BURST, LATENCY, LONGER, Gaps, Rhythm
from retryledger.projections.loops.rows import Rows
from retryledger.projections.loops.verdicts import Confidence
from retryledger.projections.loops.verdicts import Estimate as Estimate

_SAMPLE = 120  # requests; a client has shown its settings long before this many
_MOST_GROWING = 14  # waits, over which a doubling one goes from a second to hours
_CLOSE, _FAR = 0.08, 0.2  # shares by which the gaps are off a fitted curve


class _Curve(NamedTuple):
    """Wait n, from 0, is `first * growth**n`, up to `ceiling`."""

    first: float
    growth: float = 1.0
    ceiling: float = math.inf

    def waits(self, count: int) -> list[float]:
        return [min(self.first * self.growth ** min(n, 60), self.ceiling) for n in range(count)]


@dataclass(frozen=True)
class _Fit:
    curve: _Curve
    misses: list[float]
    """For each gap, by what share of itself the curve is off."""
    nesting: int = 1
    inner_wait: float | None = None
    at_once: bool = False
    """The first retry comes with no wait, as urllib3's does, and the curve starts after it."""
    irregular: bool = False
    """The curve fits badly, though an inner layer's waits may fit well."""

    @property
    def error(self) -> float:
        return _usual(self.misses)


def estimate(rows: pl.DataFrame, gave_up: bool) -> Estimate | None:
    """From one piece of work's rows, in time order. None if they are not a run of retries."""
    failures = rows.select(FAILED.sum()).item()
    if rows.height < 2 or failures < 0.8 * (rows.height - 1):
        return None
    head = Rows(rows.head(_SAMPLE))
    gaps, blur, slack = head.gaps, head.blur, head.blur or LATENCY
    took = head.frame["duration"].drop_nulls().to_list()
    if took and (usual := median(took)) <= median(gaps) + slack:
        gaps = [max(0.0, gap - usual) for gap in gaps]

    fit = _best(Rhythm(gaps, blur, head.restarts), slack)
    timed_out = not took and head.commonest("outcome") == "timeout"
    confidence, basis = _confidence(fit, gaps, blur, timed_out)
    curve = fit.curve
    return Estimate(
        attempts=rows.height,
        gave_up=gave_up,
        first_wait=0.0 if fit.at_once else _round(curve.first),
        growth=round(curve.growth, 1),
        longest_wait=None if math.isinf(curve.ceiling) else _round(curve.ceiling),
        nesting=fit.nesting,
        inner_wait=None if fit.inner_wait is None else _round(fit.inner_wait),
        confidence=confidence,
        basis=basis,
        summary=_words(fit, rows.height, gave_up),
    )


def _best(rhythm: Rhythm, slack: float) -> _Fit:
    """One layer, unless two explain the gaps far better."""
    gaps = rhythm.gaps
    if found := rhythm.bursts:
        # An outer layer that does not wait makes the shortest gap, so count from the start.
        counted = _nested(gaps, found.size, slack)
        if not found.logged and (len(gaps) + 1) % found.size == 0 and counted.error <= _CLOSE:
            return counted
        return _nested([gap for burst in found.whole for gap in burst], found.size, slack)
    flat = _one_layer(gaps, slack)
    if flat.error > _CLOSE:
        for size in range(2, min(LARGEST_BURST, (len(gaps) + 1) // 2) + 1):
            # With few bursts, jitter alone could pass for a second layer.
            allowed = 0.3 if len(gaps) >= max(11, 3 * size - 1) else 0.02
            fit = _nested(gaps, size, slack)
            if len(gaps) >= 5 and fit.error <= allowed * flat.error:
                return fit
    return flat


def _nested(gaps: Gaps, size: int, slack: float) -> _Fit:
    outer = _one_layer(gaps[size - 1 :: size] or gaps[-1:], slack)
    misses = list(outer.misses)
    for place in range(min(size - 1, len(gaps))):
        column = gaps[place::size]
        misses += _misses(column, _Curve(median(column)), slack)
    return _Fit(outer.curve, misses, size, median(gaps[::size]), outer.at_once, outer.error > _FAR)


def _one_layer(gaps: Gaps, slack: float) -> _Fit:
    at_once = len(gaps) >= 3 and gaps[0] <= slack and gaps[1] > 4 * slack
    gaps = gaps[at_once:]
    # Times in whole seconds turn a wait of 0.3 s into gaps of 0 and 1, whose median misleads.
    middle = median(gaps)
    steady = _Curve(fmean([gap for gap in gaps if abs(gap - middle) <= slack] or [middle]))
    fits = [
        _Fit(curve, _misses(gaps, curve, slack), at_once=at_once) for curve in _curves(gaps, slack)
    ]
    flat = _Fit(steady, _misses(gaps, steady, slack), at_once=at_once)

    # The growth is all in the first few gaps, which a long steady tail must not outvote.
    def early_error(fit: _Fit) -> float:
        return fmean(miss**2 for miss in fit.misses[: 2 * _MOST_GROWING])

    best = min(fits, key=early_error, default=flat)
    return best if early_error(best) < 0.6 * early_error(flat) else flat


def _curves(gaps: Gaps, slack: float) -> list[_Curve]:
    """For each place where the waits may have stopped growing, the curve that fits best."""
    curves = []
    for count in range(min(len(gaps), _MOST_GROWING), 1, -1):
        logs = [(n, math.log(gap)) for n, gap in enumerate(gaps[:count]) if gap > slack / 2]
        if len(logs) < 2:
            continue
        slope = median((b - a) / (m - n) for (n, a), (m, b) in combinations(logs, 2))
        first = math.exp(median(value - slope * n for n, value in logs))
        rest = gaps[count:]
        ceiling = median(rest) if rest else math.inf
        curve = _Curve(first, math.exp(min(slope, 7)), ceiling)
        waits = curve.waits(len(gaps))
        if slope > 0.05 and waits[-1] > LONGER * first + slack:
            curves.append(curve if waits[-1] == ceiling else curve._replace(ceiling=math.inf))
    return curves


def _misses(gaps: Gaps, curve: _Curve, slack: float) -> list[float]:
    return [
        max(0.0, abs(gap - wait) - slack) / max(gap, wait, slack)
        for gap, wait in zip(gaps, curve.waits(len(gaps)), strict=True)
    ]


def _usual(misses: Sequence[float]) -> float:
    """The mean without the worst tenth, which may be a restart or a pause."""
    return fmean(sorted(misses)[: len(misses) - len(misses) // 10])


def _confidence(fit: _Fit, gaps: Gaps, blur: float, timed_out: bool) -> tuple[Confidence, str]:
    count = plural(len(gaps), "gap")
    if len(gaps) < 3:
        return "low", f"it rests on only {count}"
    if fit.error > _FAR:
        return "low", f"the {count} are {fit.error:.0%} off on average, as with heavy jitter"
    if fit.irregular:
        return "low", "the bursts are regular, but the pauses between them are not"
    if blur and fit.curve.first < 2:
        return "low", "the log's times are in whole seconds, which hides waits this short"
    fits = f"{count} fit to within {max(fit.error, 0.01):.0%} on average"
    if timed_out:
        return "medium", f"{fits}, but each includes the client's timeout"
    if LATENCY < median(gaps) < 5 * (blur or LATENCY):
        return "medium", f"{fits}, but waits this short are blurred by the clock and the network"
    if fit.nesting > 1 and fit.error > 0.02 and len(gaps) + 1 < 5 * fit.nesting:
        return "medium", f"{fits}, but jitter could make so few bursts by chance"
    return "high" if len(gaps) >= 5 and fit.error <= _CLOSE else "medium", fits


def _words(fit: _Fit, attempts: int, gave_up: bool) -> str:
    curve = fit.curve
    least = "" if gave_up else "at least "
    if curve.growth > 1:
        factor = "twice" if round(curve.growth, 1) == 2 else f"{curve.growth:.1f} times"
        waits = f"waiting {spoken(_round(curve.first))}, then {factor} as long each time"
        if not math.isinf(curve.ceiling):
            waits += f", up to {spoken(_round(curve.ceiling))}"
    elif curve.first <= LATENCY:
        waits = "with no wait"
    elif fit.irregular or fit.error > _FAR:
        waits = f"with irregular waits of about {spoken(_round(curve.first))}"
    else:
        waits = f"waiting {spoken(_round(curve.first))} each time"
    if fit.at_once:
        waits = f"retrying once at once, and then {waits}"
    if fit.inner_wait is None:
        return f"{least}{plural(attempts, 'attempt')}, {waits}"
    inner = (
        "retries at once" if fit.inner_wait <= LATENCY else f"first waits {spoken(fit.inner_wait)}"
    )
    outer = math.ceil(attempts / fit.nesting)
    return f"{least}{outer:,} outer tries of {fit.nesting}, {waits}; the inner layer {inner}"


def _round(seconds: float) -> float:
    return round(seconds, 2 if seconds < 10 else 0)
