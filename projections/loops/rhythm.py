"""Reading the gaps between requests: do they come from a timer, a retry layer or a person?

Gaps are seconds. `blur` is how far off one can be, which is 1 for a clock in whole seconds.
`program` says that no person can be sending the requests by hand, so less evidence is needed.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from math import log
from statistics import fmean, median

from retryledger.domain.time import spoken

Gaps = Sequence[float]

LONGER = 1.5
"""A wait must grow by this factor to be told from jitter."""

_LARGEST_BURST = 12
_MOST_GAPS = 3000  # a rhythm that is there at all shows within this many
_FIRST_WAITS = 16  # a backoff reaches its ceiling within so many
_PAUSES = (3600.0, 600.0, 60.0, 10.0)  # seconds, at which a run with no rhythm is cut in turn
_LATENCY = 0.1  # seconds by which replies differ, with no wait meant
_TIMER = 0.9  # seconds; a quicker steady beat may be only the time that each reply takes
# So many requests within so many seconds are more than a person can make with a reload key.
_INHUMAN = ((12, 0.99), (20, 4.0), (60, 30.0))
_TIGHT = ((8, 7.0), *_INHUMAN)


@dataclass(frozen=True)
class Rhythm:
    words: str
    timed: bool
    """The requests wait for a timer. Otherwise they are only too fast or too many for a person."""
    together: bool = False
    """Several leave at one instant, as callers that run side by side would."""
    burst: int = 1
    """How many requests each burst has."""
    period: float | None = None
    """The seconds between the ticks, if one even timer explains them all."""


@dataclass(frozen=True)
class Bursts:
    size: int
    inner: float
    """The median gap within a burst."""
    length: float
    """The median time from a burst's first request to its last."""
    pauses: Gaps
    alike: bool
    """The same waits come in the same order in nearly every burst."""


def densest(gaps: Gaps, blur: float, program: bool, fewest: int) -> tuple[int, int, Rhythm] | None:
    """The part of a run that a machine made: its first and last request, and its rhythm.

    A run with no rhythm is cut at its pauses, the longest first, until parts of it have one.
    """

    def parts(start: int, stop: int, pauses: Gaps) -> Iterator[tuple[int, int, Rhythm]]:
        if not pauses:
            return
        cuts = [index for index in range(start, stop) if gaps[index] > pauses[0]]
        for before, end in pairwise([start - 1, *cuts, stop]):
            part = gaps[before + 1 : end]
            if len(part) + 1 < fewest:
                continue
            # Cutting at a pause near the usual gap would make any gaps look even.
            apart = cuts and pauses[0] >= 4 * median(part)
            # Among many short parts some look roughly even by chance, so roughly will not do.
            lenient = program and len(part) >= 3 * fewest
            if apart and (rhythm := machine_rhythm(part, blur, lenient)):
                yield before + 1, end, rhythm
            else:
                yield from parts(before + 1, end, pauses[1:])

    first, last = _without_strays(gaps, blur, fewest)
    if rhythm := machine_rhythm(gaps[first:last], blur, program):
        return first, last, rhythm
    found = list(parts(first, last, _PAUSES))
    if not found:
        return None
    return found[0][0], found[-1][1], max(found, key=lambda part: part[1] - part[0])[2]


def _without_strays(gaps: Gaps, blur: float, fewest: int) -> tuple[int, int]:
    """A lone failure long before or after a run is not part of it."""
    pause = max(_PAUSES[0], 10 * median(gaps[:_MOST_GAPS]))
    close = [index for index, gap in enumerate(gaps) if gap <= pause]
    # The last waits of a backoff are long too, but each is only a few times the one before.
    if close[-1] - close[0] + 2 < fewest or rises(gaps[-6:], blur):
        return 0, len(gaps)
    return close[0], close[-1] + 1


def machine_rhythm(gaps: Gaps, blur: float, program: bool) -> Rhythm | None:
    """What shows that a machine made these gaps, or None if nothing does."""
    if not gaps:
        return None
    gaps = gaps[:_MOST_GAPS]
    if (found := bursts(gaps, blur)) and are_retries(found, blur, program):
        timed = median(found.pauses) >= _TIMER
        # In whole seconds, a crowd that leaves at once can straddle a tick of the clock.
        together = not _waited(found, blur) or (found.size > 4 and found.inner < _LATENCY)
        ticks = timed and not _waited(found, blur) and _steady(found.pauses, blur, False)
        period = median(found.pauses) if ticks else None
        return Rhythm(f"in bursts of {found.size}", timed, together, found.size, period)
    if blur and _even_within_seconds(gaps):
        return Rhythm(f"every {spoken(fmean(gaps))}", False, period=fmean(gaps))
    middle = median(gaps)
    pace = None if starts_with_backoff(gaps, blur) else middle
    if _steady(gaps, blur, program):
        return Rhythm(f"every {spoken(middle)}", middle >= _TIMER, period=pace)
    if cycle := _cycle(gaps, blur):
        count, length = cycle
        # Two timers are likelier than a retry's two waits, but four are not.
        period = length if count == 2 else None
        return Rhythm(f"{count} times every {spoken(length)}", True, period=period)
    if climbs(gaps, blur):
        return Rhythm(f"with waits that grow to {spoken(_ceiling(gaps))}", True)
    if _too_many(gaps, _TIGHT if program and middle < 1 else _INHUMAN):
        return Rhythm(_speed(gaps), False)
    if _tireless(gaps, program):
        return Rhythm(f"about every {spoken(middle)}, with no rest", program, period=pace)
    return None


def bursts(gaps: Gaps, blur: float) -> Bursts | None:
    """Three or more bursts of one size, with a longer pause after each."""
    gaps, noise = gaps[:_MOST_GAPS], max(blur, _LATENCY)
    pauses = [
        index
        for index in range(1, len(gaps) - 1)
        if gaps[index] > max(LONGER * (near := max(gaps[index - 1], gaps[index + 1])), near + noise)
    ]
    sizes = Counter(later - earlier for earlier, later in pairwise(pauses))
    if not sizes:
        return None
    size, regular = sizes.most_common(1)[0]
    if size > min(_LARGEST_BURST, (len(gaps) + 1) / 3):
        return None
    whole = [gaps[a + 1 : b] for a, b in pairwise(pauses) if b - a == size]
    usual = [median(column) for column in zip(*whole, strict=True)]
    # Waits that repeat this closely are a retry layer's, even if many bursts are cut short.
    exact = sum(
        all(abs(gap - wait) + blur <= 0.1 * wait for gap, wait in zip(burst, usual, strict=True))
        for burst in whole
    )
    share = 0.5 if exact >= 3 and size >= 3 else 0.9 if regular < 5 else 0.7
    # The first and last bursts have a pause on one side only, and a log may cut them short.
    edges = min(size, pauses[0] + 1) + min(size, len(gaps) - pauses[-1])
    if regular * size + edges < share * (len(gaps) + 1):
        return None
    places = ((gap, (index - pauses[0]) % size) for index, gap in enumerate(gaps))
    same = [abs(gap - usual[at - 1]) <= 0.3 * usual[at - 1] + blur for gap, at in places if at]
    return Bursts(
        size,
        median(gap for burst in whole for gap in burst),
        median(map(sum, whole)),
        [gaps[index] for index in pauses],
        sum(same) >= 0.9 * len(same),
    )


def growth(gaps: Gaps, blur: float) -> tuple[float, float, bool]:
    """The usual wait at first and later on, and whether it grew."""
    # One wait in a short run is enough to start from: the third has already doubled twice.
    first = median(gaps[:3]) if len(gaps) > 8 else min(median(gaps[:3]), median(gaps[:2]))
    later = median(gaps[len(gaps) // 2 :])
    return first, later, later > LONGER * first + blur


def rises(gaps: Gaps, blur: float) -> bool:
    """Whether the waits grow step by step, as a backoff's do and a person's do not."""
    steps = [later >= 0.7 * earlier - blur for earlier, later in pairwise(gaps)]
    records = len({round(log(longest + blur + 1e-3, LONGER)) for longest in accumulate(gaps, max)})
    return growth(gaps, blur)[2] and sum(steps) >= 0.8 * len(steps) and records >= 3


def starts_with_backoff(gaps: Gaps, blur: float) -> bool:
    """Waits that grow step by step from the first failure are a retry layer's, not a schedule's."""
    return rises(gaps[:_FIRST_WAITS], blur)


def are_retries(found: Bursts, blur: float, program: bool) -> bool:
    """A page that asks twice on each view makes bursts too, but with no wait and no timer."""
    if program and (_waited(found, blur) or _steady(found.pauses, blur, True)):
        return True
    if len(found.pauses) >= 4 and _steady(found.pauses, blur, False):
        return True
    needed = {2: 12, 3: 4}.get(found.size, 2 if found.alike else 4)
    enough = len(found.pauses) >= needed
    return enough and _waited(found, blur, 2)


def _waited(found: Bursts, blur: float, ticks: int = 1) -> bool:
    """Whether a burst takes time, and at least so many ticks of a clock in whole seconds."""
    return found.length >= max(0.25, ticks * blur)


def _steady(gaps: Gaps, blur: float, program: bool) -> bool:
    middle = median(gaps)
    if middle < max(0.02, blur):
        return False
    if program and (middle < 10 or len(gaps) >= 20):
        return _share(gaps, middle / 2 - blur, middle * 2 + blur) >= 0.8
    if blur and middle < 4 and not program:
        # Rounded to seconds, quick clicks look much like a quick timer. Only a timer keeps to
        # one value, or for long to two.
        low = int(middle)
        either = max(_share(gaps, low - 1, low), _share(gaps, low, low + 1))
        return _share(gaps, middle, middle) >= 0.85 or (len(gaps) >= 20 and either >= 0.95)
    # A person who keeps roughly to one pace does so for only a few clicks.
    slack = max((0.3 if len(gaps) >= 12 else 0.15) * middle, blur, 0.005)
    needed = 0.65 if program else 0.75 if len(gaps) >= 20 else 0.8
    return _share(gaps, middle - slack, middle + slack) >= needed


def _even_within_seconds(gaps: Gaps) -> bool:
    """A clock in whole seconds shows a quicker beat only as a like count in each second."""
    counts = Counter(accumulate(gaps, initial=0.0))
    if len(gaps) < 20 or len(counts) < 6 or _share(gaps, 0, 1) < 0.95 or fmean(gaps) >= _TIMER:
        return False
    usual = median(counts.values())
    return _share(list(counts.values()), 0.8 * usual - 1, 1.2 * usual + 1) >= 0.8


def _cycle(gaps: Gaps, blur: float) -> tuple[int, float] | None:
    """Several timers of one period, such as two open tabs: every few gaps add up to it."""
    times = list(accumulate(gaps, initial=0.0))
    for count in range(2, min(_LARGEST_BURST, (len(gaps) + 1) // 5) + 1):
        periods = [later - earlier for earlier, later in zip(times, times[count:], strict=False)]
        period = median(periods)
        slack = max(0.03 * period, blur if period >= 5 * count * blur else 0)
        if period >= 2 * count * blur and _share(periods, period - slack, period + slack) >= 0.7:
            return (count, period) if period >= 1 else None
    return None


def climbs(gaps: Gaps, blur: float) -> bool:
    """Whether the waits keep growing, and only fall when a backoff starts again."""
    steps = list(pairwise(gaps[:_MOST_GAPS]))
    kept = sum(later >= 0.9 * earlier for earlier, later in steps)
    grew = sum(later > 1.1 * earlier + blur / 2 for earlier, later in steps)
    if len(steps) < 15 or median(gaps) < 2 * blur or _ceiling(gaps) <= 3 * min(gaps) + blur:
        return False
    return kept >= 0.8 * len(steps) and grew >= 0.3 * len(steps)


def _ceiling(gaps: Gaps) -> float:
    return sorted(gaps)[len(gaps) * 9 // 10]


def _too_many(gaps: Gaps, limits: Sequence[tuple[int, float]]) -> bool:
    times = list(accumulate(gaps, initial=0.0))
    return any(
        later - earlier <= seconds
        for count, seconds in limits
        for earlier, later in zip(times, times[count - 1 :], strict=False)
    )


def _tireless(gaps: Gaps, program: bool) -> bool:
    """Jitter hides a timer, but a person stops to think, and at last to sleep."""
    ordered, length = sorted(gaps), sum(gaps)
    if len(gaps) >= 100 and length >= 12 * 3600 and ordered[-1] < 2 * 3600:
        return True
    long_enough = len(gaps) >= 24 and (program or len(gaps) >= 100 or length >= 600)
    # Requests that arrive by chance have both very short gaps and very long ones.
    low, middle, high = ordered[len(gaps) // 10], median(ordered), ordered[len(gaps) * 95 // 100]
    return long_enough and high <= (3 if low >= 0.4 * middle else 2.2) * middle


def _speed(gaps: Gaps) -> str:
    seconds = Counter(int(at) for at in accumulate(gaps, initial=0.0))
    return f"up to {max(seconds.values()):,} a second"


def _share(gaps: Gaps, low: float, high: float) -> float:
    return sum(low <= gap <= high for gap in gaps) / len(gaps)
