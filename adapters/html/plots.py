"""Timelines as inline SVG, drawn by leather.

leather is pure Python with no dependencies, and writes no scripts or styles, so its output
passes a strict Content-Security-Policy. The style sheet gives it its colours and type.
"""

from collections.abc import Iterator
from itertools import count
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

from markupsafe import Markup

from retryledger.adapters.html.timeline import SHADES, Timeline
from retryledger.domain.text import plural
from retryledger.domain.time import EPOCH, spoken
from retryledger.projections.submission import logged_time

_WIDTH = 800
_MARGIN = _WIDTH // 20  # which leather leaves on every side
_LABELS = 22  # the height that it takes for the time axis
_SHORTEST_COLUMN = 3  # one submission beside thousands must still show

# The chart has a fixed size. This frame scales it to the page, and hides most of its margins.
_FRAME = Markup('<svg role="img" aria-label="{}" viewBox="{} {} {} {}">{}</svg>')


class _Block(NamedTuple):
    column: str
    reach: float
    """From the baseline to its top. Lower blocks are painted over it."""
    shade: str
    title: str


def plot(timeline: Timeline, name: str, height: int = 160, peak: int = 0) -> Markup:
    """Stacked columns. Plots that are given the same `peak` share a scale."""
    import leather

    class UpTo(leather.Scale):  # type: ignore[misc]
        """leather's own Linear may stretch its domain, to ticks that are not whole numbers."""

        def __init__(self, end: int) -> None:
            self.end = end

        def contains(self, value: int | str) -> bool:
            return True

        def project(self, value: float | str, low: int, high: int) -> float:
            return round((low + (high - low) * float(value) / self.end) * 4) / 4

        def project_interval(self, value: str, low: int, high: int) -> tuple[float, float]:
            return self.project(value, low, high), self.project(int(value) + 0.85, low, high)

    class Blocks(leather.Columns):  # type: ignore[misc]
        """Columns that carry their shade, and a tooltip."""

        def to_svg(self, *arguments: object) -> Element:
            drawn: Element = super().to_svg(*arguments)
            for rect, block in zip(drawn, blocks, strict=False):
                rect.set("class", block.shade)
                SubElement(rect, "title").text = block.title
            return drawn

    top = _round_up(max(peak, timeline.peak))
    blocks = list(_blocks(timeline, top * _SHORTEST_COLUMN / height))
    times = {str(index): label for index, label in timeline.bins.ticks().items()}
    if timeline.bins.time(0).year == EPOCH.year:  # the log gave no date, so none is shown
        times = {index: f"{timeline.bins.time(int(index)):%H:%M:%S}" for index in times}
    counts = [0, top // 2, top] if top % 2 == 0 and height >= 100 else [0, top]
    chart = leather.Chart()
    chart.set_x_scale(UpTo(timeline.bins.count))
    chart.set_y_scale(UpTo(top))
    chart.add_x_axis(list(times), lambda column, *_: times[column])
    chart.add_y_axis(counts, lambda count, *_: _short(count))
    chart.add_series(leather.Series(blocks or [_Block("0", 0, "", "")]), Blocks("none"))
    drawn = chart.to_svg_group(_WIDTH, height + _LABELS + 2 * _MARGIN)
    view = (_MARGIN - 16, _MARGIN - 12, _WIDTH - 2 * _MARGIN + 32, height + _LABELS + 24)
    return _FRAME.format(_summary(timeline, name), *view, Markup(tostring(drawn, "unicode")))


def _blocks(timeline: Timeline, least: float) -> Iterator[_Block]:
    for index, column in sorted(timeline.columns.items()):
        when = logged_time(timeline.bins.time(index))
        rest = column.total()
        stretch = max(1.0, least / rest)
        for shade in reversed(SHADES):
            if found := column[shade]:
                yield _Block(
                    str(index), rest * stretch, shade, f"{when}, {SHADES[shade]}: {found:,}"
                )
                rest -= found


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
