"""Applying one format's rules to lines or records. Expressions run in Polars, in linear time."""

from collections.abc import Collection, Iterator, Sequence

import polars as pl

from retryledger.adapters.logs.fields import BLANKS, KEY_PREFIX
from retryledger.adapters.logs.formats.schema import (
    PLACEHOLDER,
    Format,
    Rule,
    alternatives,
    groups_of,
)
from retryledger.adapters.logs.frames import PLACE, ROLE, TEXT, split
from retryledger.adapters.logs.values.spellings import time_within

VALUE = "."
"""Starts the name of a column that holds a group or a record's value, so that none can clash."""

_BLANKS = pl.Series(sorted(BLANKS)).implode()
_SHARE = 5000
_HAS_NO_TIME = ("detail", "preface", "context", "wrapper", "skip")


def match_lines(
    format: Format, lines: pl.DataFrame, keys: Sequence[str], *, seen: bool
) -> tuple[list[pl.DataFrame], pl.DataFrame]:
    """Each rule's entries, and the lines that no rule fits.

    `seen` is whether earlier lines of the file were in this format.
    """
    found: list[pl.DataFrame] = []
    for rule in format.text_rules:
        assert rule.pattern is not None
        if lines.is_empty():
            break
        if not (seen or found or rule.stands_alone):
            continue
        if groups_of(rule.pattern):
            groups = _groups(lines["text"], rule.pattern)
            fits = groups.select(pl.any_horizontal(pl.all().is_not_null())).to_series()
            hits, rest = split(lines.hstack(groups), fits)
            lines = rest.select(lines.columns)
        else:
            hits, lines = split(lines, TEXT.str.contains(rule.pattern))
        if hits.height:
            found.append(entries_of(format, rule, hits, keys))
    return found, lines


def match_records(
    format: Format, rules: Sequence[Rule], rows: pl.DataFrame, keys: Sequence[str]
) -> tuple[list[pl.DataFrame], pl.DataFrame]:
    """The same for `rows` that have a column for each value that `rules` name."""
    found = []
    for rule in rules:
        tests = (
            pl.col(VALUE + name).str.contains(pattern)
            if pattern
            else pl.col(VALUE + name).is_not_null()
            for name, pattern in rule.where.items()
        )
        hits, rows = split(rows, pl.all_horizontal(tests))
        if hits.height:
            for name, pattern in rule.where.items():
                if groups_of(pattern):
                    hits = hits.with_columns(_groups(hits[VALUE + name], pattern))
            found.append(entries_of(format, rule, hits, keys))
    return found, rows


def file_values(pattern: str, name: str) -> list[pl.Expr]:
    """What the groups of a format's `file_name` find, as values of every record."""
    found = _groups(pl.Series([name]), pattern)
    return [pl.lit(each[0], pl.String).alias(each.name) for each in found]


def names_used(rule: Rule) -> Iterator[str]:
    yield from rule.where
    for templates in rule.fields.values():
        for template in alternatives(templates):
            yield from (name for name, _ in PLACEHOLDER.findall(template))


def entries_of(format: Format, rule: Rule, hits: pl.DataFrame, keys: Sequence[str]) -> pl.DataFrame:
    """The fields that a rule gives, as text."""
    templates = {**rule.fields, **{KEY_PREFIX + name: f"{{{name}}}" for name in keys}}
    used = {VALUE + name for name in (*names_used(rule), *keys)} & set(hits.columns)
    if rule.role == "skip":
        templates = {}
    elif rule.role != "wrapper":
        exact = bool(rule.pattern and format.hint)  # such patterns capture no padding
        hits = hits.with_columns(
            _unblanked(hits[name] if exact else _stripped(hits[name])) for name in used
        )
    fields: dict[str, pl.Expr] = {}
    for field, choices in templates.items():
        filled = [_filled(template, used) for template in alternatives(choices)]
        if usable := [value for value in filled if value is not None]:
            fields[field] = pl.coalesce(usable) if len(usable) > 1 else usable[0]
    rows = hits.with_columns(**fields).select(*(n for n in PLACE if n in hits.columns), *fields)
    logger = pl.lit(f"{format.name} {rule.logger}")
    if rule.role not in _HAS_NO_TIME and rule.fields.get("time") != "":
        rows = _with_time(format, rule, rows, hits)
        if rule.pattern and "time" not in fields and format.hint:
            # One message that two handlers wrote begins differently in each.
            starts = hits["text"].str.head(1)
            if (starts == starts[0]).all():
                starts = starts.head(1)
            kinds = starts.str.replace("[0-9]", "0").str.replace(r"[^0\[]", "")
            logger += kinds if len(kinds) > 1 else pl.lit(kinds[0])
    if rule.pattern and (format.worker or format.sort == "client"):
        rows = rows.with_columns(whole_line=hits["text"])
    marks = {
        "retry": rule.retry,
        "fallback": rule.fallback,
        "final": rule.final,
        "counts_alone": rule.unfinished != "skip",
        "fails_alone": rule.unfinished == "failed",
    }
    return rows.with_columns(
        *(pl.lit(True).alias(name) for name, marked in marks.items() if marked),
        role=pl.lit(rule.role, ROLE),
        logger=logger.cast(pl.Categorical),
    )


def _with_time(format: Format, rule: Rule, rows: pl.DataFrame, hits: pl.DataFrame) -> pl.DataFrame:
    """The time that the rule found, else that of the wrapper, else one in the line."""
    known = [name for name in ("time", "stamp") if name in rows.columns]
    times = rows.select(pl.coalesce(known)).to_series() if known else None
    if "text" in hits.columns and (times is None or times.has_nulls()):
        # What follows the hint may quote other times, such as when a job was enqueued.
        found = time_within(hits["text"], None if format.time_anywhere else format.hint)
        times = found if times is None else times.fill_null(found)
    return rows if times is None else rows.with_columns(time=times)


def _groups(texts: pl.Series, pattern: str) -> pl.DataFrame:
    """Polars matches one column on one core, so a long one is shared out."""
    names = groups_of(pattern)
    size = max(_SHARE, -(-len(texts) // pl.thread_pool_size()))
    shares = (texts.slice(at, size).to_frame().lazy() for at in range(0, len(texts), size))
    extracted = (share.select(pl.first().str.extract_groups(pattern)) for share in shares)
    groups = pl.concat(extracted).collect(engine="in-memory").to_series().struct.unnest()
    return groups.select(pl.col(names).name.prefix(VALUE)).rechunk()


def _stripped(values: pl.Series) -> pl.Series:
    """Few logs pad their values. A stray space is stripped later, once for each distinct value."""
    sample = values.gather_every(len(values) // 200 + 1)
    return values if sample.equals(sample.str.strip_chars()) else values.str.strip_chars()


def _unblanked(values: pl.Series) -> pl.Series:
    """Null for the usual ways to say nothing."""
    blank = values.is_in(_BLANKS)
    return values.set(blank, None) if blank.any() else values


def _filled(template: str, columns: Collection[str]) -> pl.Expr | None:
    """A template's text, or None if it is empty or needs a value that no row has."""
    literal, *rest = PLACEHOLDER.split(template)
    parts = [pl.lit(literal)] if literal else []
    for name, optional, literal in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        if VALUE + name in columns:
            value = pl.col(VALUE + name)
            parts.append(value.fill_null("") if optional else value)
        elif not optional:
            return None
        if literal:
            parts.append(pl.lit(literal))
    return None if not parts else parts[0] if len(parts) == 1 else pl.concat_str(parts)
