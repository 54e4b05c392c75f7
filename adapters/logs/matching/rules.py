"""Applying one format's rules to lines or records. Expressions run in Polars, in linear time."""

from collections.abc import Collection, Sequence

import polars as pl

from retryledger.adapters.logs.fields import BLANKS, KEY_PREFIX
from retryledger.adapters.logs.formats.schema import PLACEHOLDER, Format, Rule, groups_of
from retryledger.adapters.logs.frames import PLACE, ROLE, TEXT, split
from retryledger.adapters.logs.values.spellings import time_within

VALUE = "."
"""Starts the name of a column that holds a group or a record's value, so that none can clash."""

_BLANKS = pl.Series(sorted(BLANKS)).implode()
_SHARE = 5000
_HAS_NO_TIME = ("detail", "preface", "context", "wrapper", "skip")


def match(
    format: Format, rules: Sequence[Rule], rows: pl.DataFrame, keys: Sequence[str], *, seen: bool
) -> tuple[list[pl.DataFrame], pl.DataFrame]:
    """Each rule's entries, and the rows that no rule fits.

    Records have a column for each value that the rules name. `seen` is whether earlier lines of
    the file were in this format.
    """
    found: list[pl.DataFrame] = []
    for rule in rules:
        if rows.height and (seen or found or rule.stands_alone):
            hits, rows = _lines(rule.pattern, rows) if rule.pattern else _records(rule, rows)
            if hits.height:
                found.append(entries_of(format, rule, hits, keys))
    return found, rows


def _lines(pattern: str, lines: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    if not groups_of(pattern):
        return split(lines, TEXT.str.contains(pattern))
    groups = groups_in(lines["text"], pattern)
    fits = groups.select(pl.any_horizontal(pl.all().is_not_null())).to_series()
    hits, rest = split(lines.hstack(groups), fits)
    return hits, rest.select(lines.columns)


def _records(rule: Rule, rows: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    tests = (
        pl.col(VALUE + name).str.contains(text) if text else pl.col(VALUE + name).is_not_null()
        for name, text in rule.where.items()
    )
    hits, rest = split(rows, pl.all_horizontal(tests))
    for name, pattern in rule.where.items():
        if hits.height and groups_of(pattern):
            hits = hits.with_columns(groups_in(hits[VALUE + name], pattern))
    return hits, rest


def groups_in(texts: pl.Series, pattern: str) -> pl.DataFrame:
    """A column for each named group. Polars matches one column on one core, so it is shared out."""
    size = max(_SHARE, -(-len(texts) // pl.thread_pool_size()))
    shares = (texts.slice(at, size).to_frame().lazy() for at in range(0, len(texts), size))
    extracted = (share.select(pl.first().str.extract_groups(pattern)) for share in shares)
    groups = pl.concat(extracted).collect(engine="in-memory").to_series().struct.unnest()
    return groups.select(pl.col(groups_of(pattern)).name.prefix(VALUE)).rechunk()


def entries_of(format: Format, rule: Rule, hits: pl.DataFrame, keys: Sequence[str]) -> pl.DataFrame:
    """The fields that a rule gives, as text, and the marks that joining goes by."""
    # The patterns of a format with a hint capture no padding.
    rows = fields_of(rule, hits, keys, padded=not (rule.pattern and format.hint))
    logger = pl.lit(name := f"{format.name} {rule.logger}", pl.Categorical)
    if rule.role not in _HAS_NO_TIME and rule.fields.get("time") != [""]:
        if rule.pattern and format.hint and "time" not in rows.columns:
            logger = _by_handler(name, hits["text"])
        rows = _with_time(format, rows, hits)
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
        logger=logger,
    )


def fields_of(
    rule: Rule, hits: pl.DataFrame, keys: Sequence[str] = (), *, padded: bool = True
) -> pl.DataFrame:
    templates = {**rule.fields, **{KEY_PREFIX + name: [f"{{{name}}}"] for name in keys}}
    used = {VALUE + name for name in (*rule.names, *keys)} & set(hits.columns)
    if rule.role == "skip":
        templates = {}
    elif rule.role != "wrapper":
        hits = hits.with_columns(_tidied(hits.select(used), padded=padded))
    fields = {}
    for field, choices in templates.items():
        if usable := [it for choice in choices if (it := _filled(choice, used)) is not None]:
            fields[field] = pl.coalesce(usable) if len(usable) > 1 else usable[0]
    return hits.with_columns(**fields).select(*(n for n in PLACE if n in hits.columns), *fields)


def _by_handler(logger: str, lines: pl.Series) -> pl.Expr:
    """One message that two handlers wrote begins differently in each."""
    start = pl.lit(lines.str.head(1))
    plain, bracket, digit = (pl.lit(logger + mark, pl.Categorical) for mark in ("", "[", "0"))
    is_digit = start.is_between(pl.lit("0"), pl.lit("9"))
    return pl.when(start == "[").then(bracket).when(is_digit).then(digit).otherwise(plain)


def _with_time(format: Format, rows: pl.DataFrame, hits: pl.DataFrame) -> pl.DataFrame:
    """The time that the rule found, else that of the wrapper, else one in the line."""
    known = [name for name in ("time", "stamp") if name in rows.columns]
    times = rows.select(pl.coalesce(known)).to_series() if known else None
    if "text" in hits.columns and (times is None or times.has_nulls()):
        # What follows the hint may quote other times, such as when a job was enqueued.
        found = time_within(hits["text"], None if format.time_anywhere else format.hint)
        times = found if times is None else times.fill_null(found)
    return rows if times is None else rows.with_columns(time=times)


def _tidied(values: pl.DataFrame, *, padded: bool) -> list[pl.Series]:
    """Null for the usual ways to say nothing, and no spaces around the rest.

    Few logs pad their values. A stray space is stripped later, once for each distinct value.
    """
    stripped, sample = pl.all().str.strip_chars(), values.gather_every(values.height // 200 + 1)
    if padded and not sample.equals(sample.select(stripped)):
        values = values.select(stripped)
    blanks = zip(values, values.select(pl.all().is_in(_BLANKS)), strict=True)
    return [each.set(blank, None) if blank.any() else each for each, blank in blanks]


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
