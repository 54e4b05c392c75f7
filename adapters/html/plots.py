"""Timelines as inline SVG, with no script or style, so that it passes a strict content policy."""

from collections.abc import Iterator
from itertools import count

from markupsafe import Markup

from retryledger.adapters.html.timeline import SHADES, Timeline
from retryledger.domain.text import plural
from retryledger.domain.time import EPOCH, spoken
from retryledger.projections.submission import logged_time

_WIDTH, _LEFT, _ABOVE, _BELOW = 720, 30, 10, 26
_HALF_A_LETTER = 2.2
_SHORTEST_COLUMN = 3  # one submission beside thousands must still show

_FRAME = Markup(
    '<svg role="img" aria-label="{}" viewBox="{} {} {} {}">'
    '<g>{}</g>{}<g class="bottom">{}</g></svg>'
)
_LEVEL = Markup(
    '<line x2="{0}" y1="{1:g}" y2="{1:g}"/><text x="-6" y="{1:g}" dy=".35em" text-anchor="end">{2}'
    "</text>"
)
_TICK = Markup('<g class="tick"><text x="{:.1f}" y="{}" dy="1.2em" text-anchor="{}">{}</text></g>')
_BLOCK = Markup(
    '<rect class="{}" x="{:.1f}" y="{:.1f}" width="{:.1f}" height="{:.1f}"><title>{}</title></rect>'
)


def plot(timeline: Timeline, name: str, height: int = 160, peak: int = 0) -> Markup:
    """Stacked columns. Plots that are given the same `peak` share a scale."""
    bins, top = timeline.bins, _round_up(max(peak, timeline.peak))
    step = _WIDTH / bins.count
    times = bins.ticks()
    if bins.time(0).year == EPOCH.year:  # the log gave no date, so none is shown
        times = {index: f"{bins.time(index):%H:%M:%S}" for index in times}
    counts = [0, top // 2, top] if top % 2 == 0 and height >= 100 else [0, top]
    levels = (_LEVEL.format(_WIDTH, height - height * n / top, _short(n)) for n in counts)
    ticks = (_tick(index * step, height + 2, label) for index, label in times.items())
    return _FRAME.format(
        _summary(timeline, name),
        *(-_LEFT, -_ABOVE, _WIDTH + _LEFT, height + _ABOVE + _BELOW),
        *(Markup().join(parts) for parts in (levels, _blocks(timeline, height, top), ticks)),
    )


def _blocks(timeline: Timeline, height: int, top: int) -> Iterator[Markup]:
    """Each reaches from the baseline to its top, and the lower ones are painted over it."""
    step = _WIDTH / timeline.bins.count
    for index, column in sorted(timeline.columns.items()):
        when, rest = logged_time(timeline.bins.time(index)), column.total()
        scale = max(height / top, _SHORTEST_COLUMN / max(rest, 1))
        for shade in reversed(SHADES):
            if found := column[shade]:
                title, reach = f"{when}, {SHADES[shade]}: {found:,}", rest * scale
                yield _BLOCK.format(shade, index * step, height - reach, step * 0.85, reach, title)
                rest -= found


def _tick(x: float, y: int, label: str) -> Markup:
    """Type is larger on a phone, where a label near either edge must grow inwards."""
    inwards = (x < _LEFT) - (x > _WIDTH - _LEFT)
    anchor = {1: "start", 0: "middle", -1: "end"}[inwards]
    return _TICK.format(x - inwards * _HALF_A_LETTER * len(label), y, anchor, label)


def _round_up(peak: int) -> int:
    tops = (
        10**power * tenths // 10 for power in count() for tenths in (10, 15, 20, 30, 40, 60, 80)
    )
    return int(next(top for top in tops if top >= peak))


def _short(number: int) -> str:
    for size, suffix in ((10**6, "M"), (10**3, "k")):
        if number >= size:
            return f"{number / size:g}{suffix}"
    return str(number)


def _summary(timeline: Timeline, name: str) -> str:
    step = spoken(timeline.bins.step / 1e6)
    return f"{name}: {plural(timeline.total, 'submission')}, at most {timeline.peak:,} in {step}"
