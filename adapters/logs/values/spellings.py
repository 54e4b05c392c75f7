"""The usual spellings of a time, as patterns, and finding one in a line of text."""

import re

import polars as pl

MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
ZONE_HOURS = {
    name: hours
    for hours, names in {
        0: "Z UTC GMT WET", 1: "WEST CET", 2: "CEST EET", 3: "EEST MSK", 9: "JST KST", 10: "AEST",
        11: "AEDT", 12: "NZST", 13: "NZDT", -4: "EDT", -5: "EST", -6: "MDT", -7: "MST PDT",
        -8: "PST",
    }.items()
    for name in names.split()
}  # fmt: skip
_SHARED_ZONES = ("CST", "CDT", "IST", "BST", "AST")  # each names several zones

_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +)?"
_MONTH = rf"(?P<month>{MONTHS})[a-z]*\.?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?"
_THEN = r"(?:T|_|:|-|\] ?\[|\|| ?, ?|[.,]? +(?:at |@ |- |\| )?)"
_FRACTION = r"(?:[.,:](?P<fraction>\d{1,9}))?"
_CLOCK = (
    rf"(?P<hour>\d\d?)[:.](?P<minute>\d\d)(?:[:.](?P<second>\d\d){_FRACTION})?"
    r"(?:\s?(?P<half>[ap])\.? ?m\b\.?)?"
)
_FULL_CLOCK = rf"(?P<hour>[012]\d):(?P<minute>[0-5]\d):(?P<second>[0-6]\d){_FRACTION}"
_ZONE = (
    r"(?: ?(?P<zone>(?:UTC|GMT)?[+-]\d\d?(?::?\d\d)?"
    rf"|{'|'.join([*ZONE_HOURS, *_SHARED_ZONES])})\b)?"
)
_WITH_YEAR = (
    rf"(?P<year>\d{{4}})[-/.年] ?(?P<month>\d\d?)[-/.月] ?(?P<day>\d\d?)日?{_THEN}{_CLOCK}{_ZONE}",
    rf"{_WEEKDAY}{_DAY}[-/ ]{_MONTH}[-/ ,]+(?P<year>\d{{4}}|\d\d){_THEN}{_CLOCK}{_ZONE}",
    rf"{_WEEKDAY}{_MONTH}(?: +|-){_DAY}(?:,? |-)(?P<year>\d{{4}}){_THEN}{_CLOCK}{_ZONE}",
    rf"{_WEEKDAY}{_MONTH} +{_DAY} {_CLOCK}{_ZONE} (?P<year>(?:19|20)\d\d)\b",
    rf"(?P<year>\d{{4}})[-/ ]{_MONTH}[-/ ]{_DAY}{_THEN}{_CLOCK}{_ZONE}",
    rf"(?P<a>\d\d?)[-/.](?P<b>\d\d?)[-/.](?P<c>\d{{4}}|\d\d){_THEN}{_CLOCK}{_ZONE}",
    # Tornado and MySQL leave out the century, and klog puts its level in front.
    rf"[IWEF]?(?P<year>(?:20)?\d\d)(?P<month>[01]\d)(?P<day>[0-3]\d)[T_ -]{_FULL_CLOCK}{_ZONE}",
    r"(?P<year>20\d\d)-(?P<month>\d\d)-(?P<day>\d\d)[T_ ](?P<hour>\d\d)-(?P<minute>\d\d)"
    rf"-(?P<second>\d\d){_FRACTION}",
)
_DIGITS_ONLY = (
    r"(?P<year>(?:19|20)\d\d)(?P<month>\d\d)(?P<day>\d\d)[T_ -]?(?P<hour>\d\d):?(?P<minute>\d\d)"
    rf":?(?P<second>\d\d){_FRACTION}{_ZONE}"
)
_NO_YEAR = (
    rf"{_WEEKDAY}{_MONTH}(?: +|-){_DAY},? {_CLOCK}{_ZONE}",
    rf"{_WEEKDAY}{_DAY}[- ]{_MONTH} {_CLOCK}{_ZONE}",
    rf"[IWEF]?(?P<month>0\d|1[012])[-/]?(?P<day>[0-3]\d)[ /]{_FULL_CLOCK}{_ZONE}",
    rf"(?P<day>[0-3]\d)[-/.](?P<month>[01]\d) {_FULL_CLOCK}{_ZONE}",
)
_NO_DATE = _CLOCK.replace("[:.]", ":")
SPELLINGS = (*_WITH_YEAR, _DIGITS_ONLY, *_NO_YEAR, _NO_DATE)
"""What a field may hold, with a group for each part. `compiled` makes one fit for Polars."""


def compiled(spelling: str) -> str:
    # Spreadsheets write no-break spaces. Polars' own classes cover all of Unicode, slowly.
    spelling = spelling.replace(r"\d", "[0-9]").replace(r"\b", r"(?-u:\b)")
    return "(?i:" + spelling.replace(" ", r"[ \xa0\u202f]") + ")"


# Within a line, best first. With no groups, Polars finds each in one pass.
_WITHIN = [
    compiled(re.sub(r"\(\?P<\w+>", "(?:", spelling))
    for spelling in (
        rf"\b(?:{'|'.join(_WITH_YEAR)})",
        rf"\b(?:{'|'.join(_NO_YEAR)})",
        r"(?:^\[?|\b(?:ts|time)=)(?:1\d{9}(?:\d{3}|\.\d+)?|1\.\d+e\+09)\b",
        r"\b[012]?\d:[0-5]\d:[0-6]\d(?:[.,:]\d{1,9})?(?: ?[ap]m)?\b",
    )
]
ANY_TIME = "|".join(_WITHIN)
TIMED_LINE = (
    r"^\[?[0-9]{4}-[0-9]{2}-[0-9]{2}[T ][0-9]{2}:[0-9]{2}"
    rf"|^(?:[^\s'\"].*?|\s+[\[(]?(?:[A-Z]+\]? +\[?)?|)(?:{ANY_TIME})"
)
"""A line that has a time. One inside an indented line is part of some dump."""
# How most lines begin, which is quick to find. What follows must not be a zone.
_LEADING = (
    r"^\[?([0-9]{4}-[0-9]{2}-[0-9]{2}[T ][0-9]{2}:[0-9]{2}:[0-9]{2}(?:[.,][0-9]{1,9})?"
    r"(?:Z|[+-][0-9]{2}:?[0-9]{2})?)(?:$|\]|: | (?:$|[\[|a-z0-9]|- |INFO|WARN|ERROR|DEBUG))"
)


def without_lead(times: pl.Expr) -> pl.Expr:
    """A Unix time is found with the bracket or the name before it."""
    return times.str.replace(r"^(?:\[|[a-z]+=)", "")


def time_within(lines: pl.Series, before: str | None = None) -> pl.Series:
    """The first time in each line of text; the one with most of a date, if there are several.

    `before` is a regular expression at which the search stops.
    """
    found = lines.str.extract(_LEADING)
    if before and found.has_nulls():
        lines = lines.str.head(lines.str.find(before))
    for spelling in _WITHIN:
        if not found.has_nulls():
            break
        rows = found.is_null().arg_true()
        # A date in the request's URL is not when it was made.
        left = lines.gather(rows).str.replace_all(r'(?:https?://|[ "=]/)[^ "]*', " ")
        if not left.str.contains("[0-9]{2}").any():
            break
        times = (
            left.to_frame().select(without_lead(pl.first().str.extract(spelling, 0))).to_series()
        )
        found = found.scatter(rows, times)
    return found
