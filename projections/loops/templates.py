"""Grouping the lines of a log that tell of trouble.

Lines that differ only in numbers, ids and quoted values share a template. Templates that fire
together, such as an error and its "trying again", tell of one event.
"""

from dataclasses import dataclass, field

import polars as pl

from retryledger.projections.loops import phrases
from retryledger.projections.submission import SECOND

_TEMPLATE = 160  # characters; what comes later is a dump that differs each time
_MOST_TEMPLATES = 200
_TOGETHER = 0.7  # the share of a template's lines that must come with another's
_OFTEN = 0.25  # the share of an event's lines that a partner must come with to describe it
_IDS = r"[a-zA-Z_-]*[0-9][0-9a-zA-Z_-]*"
_VALUES = r"""https?://\S+|\s/\S+|[\w.+-]*0[\w.:+-]*|'[^'\s]*'"""

_AT = pl.col("at")


@dataclass
class Template:
    name: str
    lines: pl.DataFrame
    """In time order."""
    fails: bool
    retries: bool
    suspect: bool
    partners: list["Template"] = field(default_factory=list)
    """Those that fire with it, and no more often."""

    @property
    def members(self) -> list["Template"]:
        """Itself, and the partners that come with it often enough to say what it is."""
        often = _OFTEN * self.lines.height
        return [self, *(it for it in self.partners if it.lines.height >= often)]


def troubles_of(lines: pl.DataFrame) -> pl.DataFrame:
    """The lines that tell of a failure or a retry, each with its template and what that means."""
    # A line's shape is cheap to find, and leaves few lines for the costlier patterns. A status
    # is the one number that changes what a line means.
    texts = pl.col("message", "continuation").str.replace_all(_IDS, "0")
    shape = pl.struct("level", texts, bad=pl.col("message").str.contains(phrases.BAD_STATUS))
    lines = lines.hstack(lines.lazy().select(shape=shape.hash()).collect(engine="streaming"))
    template = pl.col("sentence").str.replace_all("[0-9]+", "0").str.replace_all(_VALUES, "*")
    meanings = (
        phrases.with_meaning(lines.filter(pl.col("shape").is_first_distinct()).lazy())
        .filter(pl.col("fails") | pl.col("retries"))
        .select("shape", "fails", "retries", "suspect", template=template.str.head(_TEMPLATE))
        .collect(engine="streaming")
        .cast({"template": pl.Categorical})
    )
    return lines.join(meanings, "shape", maintain_order="left")


def events_of(troubles: pl.DataFrame, fewest: int) -> list[Template]:
    """One template for each kind of event that is a failed call or a retry, with its partners."""
    events: list[Template] = []
    for template in _templates(troubles, fewest):
        leader = next((event for event in events if _comes_with(template, event)), None)
        (leader.partners if leader else events).append(template)
    return list(filter(_is_a_call, events))


def _templates(lines: pl.DataFrame, fewest: int) -> list[Template]:
    """The commonest first. A line that two files both hold counts once."""
    lines = lines.filter(_AT != 0)
    if lines["source"].n_unique() > 1:
        nth = pl.int_range(pl.len()).over("source", "template", "at")
        lines = lines.filter(pl.struct("template", "at", nth=nth).is_first_distinct())
    counts = lines.group_by("template").len().filter(pl.col("len") >= fewest)
    kept = counts.top_k(_MOST_TEMPLATES, by="len")["template"]
    templates = [
        Template(
            part["template"][0],
            part if part["at"].is_sorted() else part.sort("at", maintain_order=True),
            *part.select(pl.col("fails", "retries", "suspect").mean() > 0.5).row(0),
        )
        for part in lines.filter(pl.col("template").is_in(kept.implode())).partition_by("template")
    ]
    return sorted(templates, key=lambda it: (-it.lines.height, not it.fails, it.lines["line"][0]))


def _is_a_call(event: Template) -> bool:
    """Any failure that is tried again is taken for one, whatever its words."""
    retried = any(it.retries for it in event.members)
    return any(it.suspect or (it.fails and retried) for it in event.members)


def _comes_with(rarer: Template, other: Template) -> bool:
    times, others = rarer.lines["at"], other.lines["at"]
    if len(times) < _OFTEN * len(others) and not other.suspect:
        return False  # any line is near one of a flood
    reach = SECOND
    # "Reconnecting" may come at the end of the wait, and not with the failure.
    if rarer.fails != other.fails and len(times) >= _TOGETHER * len(others):
        reach = max(reach, int(other.lines.select(_AT.diff().median()).item()))
    return coincide(times, others, reach)


def coincide(times: pl.Series, others: pl.Series, reach: int = SECOND) -> bool:
    """Whether most of these times are near one of the others."""
    sample = times.gather_every(len(times) // 1000 + 1)
    return near(sample, others, reach).sum() >= _TOGETHER * len(sample)


def near(times: pl.Series, others: pl.Series, reach: int = SECOND) -> pl.Series:
    """For each time, whether one of `others`, which are in order, is within reach."""
    before = others.search_sorted(times - reach, "left")
    return before < others.search_sorted(times + reach, "right")
