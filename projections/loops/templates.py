"""Grouping the lines of a log that tell of trouble.

Lines that differ only in numbers, ids and quoted values share a template. Templates that fire
together, such as an error and its "trying again", tell of one event.
"""

from dataclasses import dataclass, field

import polars as pl

from retryledger.projections.loops import phrases
from retryledger.projections.submission import SECOND

READ = 700
"""The characters of a line that are looked at."""

_TEMPLATE = 160  # characters; what comes later is a dump that differs each time
_MOST_TEMPLATES = 200
_TOGETHER = 0.7  # the share of a template's lines that must come with another's
_OFTEN = 0.25  # the share of an event's lines that a partner must come with to describe it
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

    @property
    def is_retried(self) -> bool:
        return any(member.retries for member in self.members)

    @property
    def is_a_call(self) -> bool:
        """Any failure that is tried again is taken for one, whatever its words."""
        return any(it.suspect or (it.fails and self.is_retried) for it in self.members)


def for_each_value(values: pl.Series, compute: pl.Expr) -> pl.Series:
    """`compute` runs once for each distinct value, since a loop repeats its lines."""
    distinct = values.unique().to_frame()
    results = distinct.lazy().with_columns(result=compute).collect(engine="streaming")
    joined = values.to_frame().join(
        results, values.name, "left", nulls_equal=True, maintain_order="left"
    )
    return joined["result"]


def sentence_of() -> pl.Expr:
    parts = [phrases.body(pl.col("message")), pl.col("reason")]
    return pl.concat_str(parts, separator=" | ", ignore_nulls=True).str.strip_chars_start(" |")


def troubles_of(lines: pl.DataFrame) -> pl.DataFrame:
    """The lines that tell of a failure or a retry, each with its template and what that means."""
    lines = lines.select(
        "at",
        "source",
        "line",
        "level",
        message=pl.col("message").str.head(READ),
        reason=for_each_value(lines["continuation"], phrases.reason(pl.first()).str.head(READ)),
    )
    # Digits go first, because that is cheap and leaves few lines for the costlier patterns.
    shape = pl.first().str.replace_all(r"[0-9][0-9a-fA-F-]*", "0")
    keys = ["level", "shape", "reason_shape"]
    lines = lines.with_columns(
        shape=for_each_value(lines["message"], shape),
        reason_shape=for_each_value(lines["reason"], shape),
    )
    line = pl.concat_str("level", "message", separator=" ", ignore_nulls=True)
    template = pl.col("sentence").str.replace_all("[0-9]+", "0").str.replace_all(_VALUES, "*")
    shapes = (
        lines.unique(keys, keep="first")
        .with_columns(sentence=sentence_of())
        .with_columns(
            template=template.str.head(_TEMPLATE).cast(pl.Categorical),
            **phrases.meaning(line, pl.col("sentence")),
        )
        .filter(pl.col("fails") | pl.col("retries"))
        .select(*keys, "template", "fails", "retries", "suspect")
    )
    return lines.join(shapes, keys, nulls_equal=True, maintain_order="left").drop(keys)


def _templates(lines: pl.DataFrame, fewest: int) -> list[Template]:
    """The commonest first. A line that two files both hold counts once."""
    lines = lines.filter(_AT != 0)
    if lines["source"].n_unique() > 1:
        nth = pl.int_range(pl.len()).over("source", "template", "at")
        lines = lines.filter(pl.struct("template", "at", nth=nth).is_first_distinct())
    counts = lines.group_by("template").len().filter(pl.col("len") >= fewest)
    kept = counts.top_k(_MOST_TEMPLATES, by="len")["template"]
    parts = lines.filter(pl.col("template").is_in(kept.implode())).partition_by("template")
    templates = [
        Template(
            part["template"][0],
            part.sort("at", maintain_order=True),
            *part.select(pl.col("fails", "retries", "suspect").mean() > 0.5).row(0),
        )
        for part in parts
    ]
    return sorted(templates, key=lambda it: (-it.lines.height, not it.fails, it.lines["line"][0]))


def events_of(troubles: pl.DataFrame, fewest: int) -> list[Template]:
    """One template for each kind of event that is a failed call or a retry, with its partners."""
    events: list[Template] = []
    for template in _templates(troubles, fewest):
        leader = next((event for event in events if _comes_with(template, event)), None)
        (leader.partners if leader else events).append(template)
    return [event for event in events if event.is_a_call]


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
