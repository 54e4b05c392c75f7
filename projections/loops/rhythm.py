"""Reading the gaps between requests: did a machine make them, and how does it wait?

Gaps are seconds. `blur` is how far off one can be, which is 1 for a clock in whole seconds.
`program` says that no person can be sending the requests by hand, so less evidence is needed.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from math import log
from statistics import fmean, median

from retryledger.domain.time import spoken

Gaps = Sequence[float]

LONGER = 1.5
"""A wait must grow by this factor to be told from jitter."""
LATENCY = 0.05
"""The seconds by which replies differ, with no wait meant."""
QUICKEST_TIMER = 0.9
"""Seconds. A quicker beat may be only the time that each reply takes."""
LARGEST_BURST = 12
MOST_GAPS = 2000
"""A rhythm that is there at all shows within this many."""

_FIRST_WAITS = 16  # a backoff reaches its ceiling within so many
# So many requests within so many seconds are more than a person can make with a reload key.
_INHUMAN = ((12, 0.99), (20, 4.0), (30, 15.0))


@dataclass(frozen=True)
class Bursts:
    """Requests that come in groups of one size, with a pause after each."""

    size: int
    whole: list[Gaps]
    """The gaps within each burst that was not cut short, and the pause after it, if any."""
    pauses: Gaps
    logged: bool
    """The log marks where each begins, so they are not a guess from the gaps."""

    @cached_property
    def inner(self) -> float:
        return median(gap for burst in self.whole for gap in burst[: self.size - 1])

    @cached_property
    def length(self) -> float:
        return median(sum(burst[: self.size - 1]) for burst in self.whole)

    def alike(self, blur: float) -> bool:
        """Whether the same waits come in the same order in most of them, as chance's do not."""
        columns = [[burst[place] for burst in self.whole] for place in range(self.size - 1)]
        near = (
            _share(it, median(it) / LONGER - blur, median(it) * LONGER + blur) for it in columns
        )
        return self.logged or fmean(near) >= 0.85


class Rhythm:
    """What the first gaps of a run show. `restarts` are the gaps that the log marks as pauses."""

    def __init__(self, gaps: Gaps, blur: float, restarts: Sequence[int] = ()) -> None:
        self.gaps, self.blur, self._restarts = gaps[:MOST_GAPS], blur, restarts

    @cached_property
    def usual(self) -> float:
        middle = median(self.gaps)
        if middle > self.blur or not self.blur:
            return middle
        # A clock in whole seconds turns a wait of 0.3 s into gaps of 0 and 1.
        return fmean(gap for gap in self.gaps if gap <= 2 * self.blur)

    @cached_property
    def backs_off(self) -> bool:
        return rises(self.gaps[:_FIRST_WAITS], self.blur) or self.climbs

    @cached_property
    def climbs(self) -> bool:
        """Whether the waits keep growing, and only fall when a backoff starts again."""
        steps = list(pairwise(self.gaps))
        fell = sum(later < 0.9 * earlier for earlier, later in steps)
        grew = sum(later > 1.2 * earlier + self.blur / 2 for earlier, later in steps)
        clear = len(steps) >= 14 and self.usual >= 2 * self.blur
        return clear and fell <= (len(steps) - 3) / 4 and grew >= 0.35 * len(steps)

    @cached_property
    def bursts(self) -> Bursts | None:
        if found := _grouped(self.gaps, self._restarts, logged=True):
            return found
        gaps, noise = self.gaps, max(self.blur, 2 * LATENCY)
        peaks = [
            index
            for index, (a, gap, b) in enumerate(zip(gaps, gaps[1:], gaps[2:], strict=False), 1)
            if gap > max(LONGER * a, LONGER * b, a + noise, b + noise)
        ]
        return _grouped(gaps, peaks, logged=False)

    @cached_property
    def retries_in_bursts(self) -> bool:
        """A retry layer waits within a burst. Callers that run side by side leave together."""
        found = self.bursts
        if found is None or found.logged:
            return found is not None
        # In whole seconds, a crowd that leaves at once can straddle a tick of the clock.
        crowd = found.size > 4 and found.inner < 2 * LATENCY
        return found.length >= max(0.25, self.blur) and not crowd

    @cached_property
    def cycle(self) -> tuple[int, float] | None:
        """So many gaps always add up to so many seconds, as with two timers of one period."""
        times = list(accumulate(self.gaps, initial=0.0))
        for count in range(2, min(LARGEST_BURST, len(times) // 5) + 1):
            sums = [later - at for at, later in zip(times, times[count:], strict=False)]
            period = median(sums)
            slack = max(0.03 * period, self.blur if period >= 5 * count * self.blur else 0)
            if period >= 1 and _share(sums, period - slack, period + slack) >= 0.7:
                return count, period
        return None

    @cached_property
    def beat(self) -> float | None:
        """The even time between requests, or between groups of them that leave together."""
        waits = [gap for gap in self.gaps if gap > max(self.blur, LATENCY)]
        apart = (
            len(waits) >= max(4, len(self.gaps) / LARGEST_BURST) and median(waits) > 2 * self.blur
        )
        gaps, middle = (waits, median(waits)) if apart else (self.gaps, self.usual)
        slack = max(0.3 * middle, self.blur)
        return middle if middle and _share(gaps, middle - slack, middle + slack) >= 0.65 else None

    @cached_property
    def period(self) -> float | None:
        """The seconds between the ticks of a timer, if one could have sent these."""
        if self.backs_off or self.retries_in_bursts:
            return None
        if self.beat:
            return self.beat
        if self.cycle:  # two timers are likelier than a retry's two waits, but four are not
            return self.cycle[1] if self.cycle[0] == 2 else None
        return self.usual if _share(self.gaps, self.usual / 2, self.usual * 2) >= 0.6 else None

    @property
    def pace(self) -> float:
        """How long the client usually waits before it goes round again."""
        return median(self.bursts.pauses) if self.bursts else self.period or self.usual

    def __str__(self) -> str:
        if self.bursts:
            return f"in bursts of {self.bursts.size}"
        if self.beat:
            return f"{'several ' * (self.beat > 1.5 * self.usual)}every {spoken(self.beat)}"
        if self.cycle:
            return f"{self.cycle[0]} times every {spoken(self.cycle[1])}"
        if self.backs_off:
            return f"with waits that grow to {spoken(quantile(self.gaps, 0.8))}"
        if self.usual < 0.5:
            seconds = Counter(map(int, accumulate(self.gaps, initial=0.0)))
            return f"up to {max(seconds.values()):,} a second"
        usual = spoken(self.usual)
        return f"about every {usual}" if self.period else f"a median {usual} apart"


def machine_part(gaps: Gaps, rhythm: Rhythm, program: bool, fewest: int) -> tuple[int, int] | None:
    """The first and last request of the part of a run that a machine made, if any is.

    Either all of it has a shape that no person keeps, or somewhere its gaps are too even or too
    short for chance. What a pause parts from that is left out.
    """
    if _has_a_shape(rhythm, program):
        pause = max(3600, 10 * quantile(rhythm.gaps, 0.75))
        first = next(index for index, gap in enumerate(gaps) if gap <= pause)
        return first, next(index for index in range(len(gaps), 0, -1) if gaps[index - 1] <= pause)
    before = _before_machine(gaps, rhythm.blur, program, fewest)
    if before is None:
        return None
    after = _before_machine(gaps[before:][::-1], rhythm.blur, program, fewest)
    return before, len(gaps) - (after or 0)


def _before_machine(gaps: Gaps, blur: float, program: bool, fewest: int) -> int | None:
    """How many requests come before the last pause before the first sign of a machine."""
    place = _first_sign(gaps, blur, program, fewest)
    longest = gaps[place or 0]
    while place and gaps[place - 1] <= max(60, 5 * longest):
        place -= 1
        longest = max(longest, gaps[place])
    return place


def _first_sign(gaps: Gaps, blur: float, program: bool, fewest: int) -> int | None:
    """Where the first series of gaps begins that is too even, or too short, to be chance.

    Of two gaps that come by chance, the difference is any share of the sum with equal likelihood.
    So each pair that is closer than usual adds to the evidence, and each other pair takes from it.
    """
    # A longer run has more places in which to look even by chance.
    needed = (4.5 if program else 6) + log(len(gaps))
    noise = blur / 4 or LATENCY / 5
    limits = ((8, 5.0),) if program else _INHUMAN
    times = [0.0]
    evidence, start, before = 0.0, 0, (0, 0.0)
    for index, gap in enumerate(gaps):
        times.append(times[-1] + gap)
        for count, seconds in limits:
            if len(times) >= count and times[-1] - times[-count] <= seconds:
                return len(times) - count
        if gap <= LATENCY:  # it left together with the one before
            continue
        (place, wait), before = before, (index, gap)
        if not evidence:
            start = place
        share = (abs(gap - wait) + noise) / (gap + wait + noise)
        # A long pause parts two incidents, which are not added up.
        evidence = max(0.0, evidence + log(0.2 / max(share, 0.005))) if share < 0.9 else 0.0
        if evidence >= needed and index - start + 2 >= fewest:
            return start
    return None


def _has_a_shape(rhythm: Rhythm, program: bool) -> bool:
    """A cycle, a backoff, retries in equal bursts, or a pace that never rests."""
    gaps, middle = rhythm.gaps, rhythm.usual
    # A person who keeps roughly to one pace does so for only a few clicks.
    slack = (0.3 if len(gaps) >= 12 else 0.15) * middle
    if middle > LATENCY and _share(gaps, middle - slack, middle + slack) >= 0.8:
        return True
    if rhythm.cycle or rhythm.climbs:
        return True
    if (found := rhythm.bursts) and rhythm.retries_in_bursts and found.alike(rhythm.blur):
        # A page that asks twice on each view makes pairs too.
        return program or (found.size > 2 and len(found.pauses) >= 3 and found.length >= 1)
    # Jitter hides a timer. But chance makes some very long gaps, and a person stops to think.
    longest, narrow = quantile(gaps, 0.95), quantile(gaps, 0.1) >= 0.4 * middle
    if len(gaps) < 24:
        return program and middle < 10 and narrow and max(gaps) <= 2 * middle
    if len(gaps) >= 100 and sum(gaps) >= 12 * 3600 and max(gaps) < 2 * 3600:
        return True  # it does not even sleep
    tireless = program or len(gaps) >= 100 or sum(gaps) >= 600
    return tireless and longest <= (3 if narrow else 2.2) * middle


def _grouped(gaps: Gaps, pauses: Sequence[int], *, logged: bool) -> Bursts | None:
    """The bursts that these pauses make, if most of the requests are in bursts of one size."""
    edges = list(pairwise([-1, *pauses, len(gaps)]))
    sizes = [end - start for start, end in edges]
    size, count = Counter(sizes[1:-1] or sizes).most_common(1)[0]
    if logged:
        plausible = size > 1 and sizes.count(size) >= 2
    else:
        plausible = len(sizes) >= 3 and size <= min(LARGEST_BURST, (len(gaps) + 1) / 3)
    # A log may cut the first and the last burst short.
    regular = size * sizes[1:-1].count(size) + min(size, sizes[0]) + min(size, sizes[-1])
    needed = 0.5 if logged else 0.9 if count < 5 else 0.7
    if not plausible or regular < needed * (len(gaps) + 1):
        return None
    whole = [gaps[start + 1 : end + 1] for start, end in edges if end - start == size]
    return Bursts(size, whole, [gaps[index] for index in pauses], logged)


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


def quantile(gaps: Gaps, share: float) -> float:
    return sorted(gaps)[int(len(gaps) * share)]


def _share(gaps: Gaps, low: float, high: float) -> float:
    return sum(low <= gap <= high for gap in gaps) / len(gaps)
