"""The options that say how to read a log, for every command that reads one."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Any

import typer

from retryledger.adapters.logs.formats import NAMES
from retryledger.cli.groups import Group
from retryledger.cli.options import moment

if TYPE_CHECKING:
    from retryledger.adapters.logs.options import ReadOptions


def value(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help, show_default=False)


Logs = Annotated[
    list[str],
    typer.Argument(metavar="LOG...", help="Log files, compressed or not; - is standard input."),
]
Since = Annotated[str | None, moment("Read from this time on.")]
Until = Annotated[str | None, moment("Read only what came before this time.")]
Format = Annotated[
    str | None, value("FORMAT", f"A format file, or one of {', '.join(NAMES)}. Default: detected.")
]
Pattern = Annotated[
    str | None,
    value("REGEX", "Read lines with a regex whose groups are named url, time, status, ..."),
]
Column = Annotated[
    list[str] | None, value("FIELD=NAME", "The CSV column or JSON path that holds a field.")
]
Encoding = Annotated[
    str | None, value("NAME", "The text's encoding, such as cp1251. Default: detected.")
]
Method = Annotated[str | None, value("METHOD", "The method, where none is logged.")]
Timezone = Annotated[str | None, value("ZONE", "The zone of times that have none. Default: UTC.")]
DateOrder = Annotated[
    str | None, value("ORDER", "How to read a date like 01/02/24: dmy, mdy or ymd.")
]
Year = Annotated[int | None, value("YEAR", "The first line's year, if none is logged.")]
Date = Annotated[str | None, value("YYYY-MM-DD", "The first line's date, if none is logged.")]
Key = Annotated[
    list[str] | None, value("FIELD,...", "The fields that tell jobs apart. Default: url.")
]
UrlIn = Annotated[
    str | None, value("NAME", "The payload field or query parameter with the job's URL.")
]
IgnoreParam = Annotated[
    list[str] | None, value("NAME,...", "Query parameters that do not change the job.")
]
IgnoreQuery = Annotated[bool, typer.Option("--ignore-query", help="Ignore the whole query.")]
FoldSlash = Annotated[bool, typer.Option("--fold-slash", help="Take /a/ and /a as one URL.")]


def listed(values: Sequence[str] | None) -> list[str]:
    """An option may be repeated, or hold several values between commas."""
    return [part.strip() for value in values or () for part in value.split(",") if part.strip()]


def pairs(values: Sequence[str] | None) -> dict[str, str]:
    from retryledger.domain.errors import InvalidInput  # `--help` must not load the domain

    found = {}
    for value in listed(values):
        field, equals, name = value.partition("=")
        if not equals:
            raise InvalidInput(f"--column {value}: write FIELD=NAME, such as url=endpoint")
        found[field.strip().lower()] = name.strip()
    return found


def _read_options(
    format: Format = None,
    pattern: Pattern = None,
    column: Column = None,
    encoding: Encoding = None,
    method: Method = None,
    timezone: Timezone = None,
    date_order: DateOrder = None,
    year: Year = None,
    date: Date = None,
    key: Key = None,
    url_in: UrlIn = None,
    ignore_param: IgnoreParam = None,
    ignore_query: IgnoreQuery = False,
    fold_slash: FoldSlash = False,
) -> "ReadOptions":
    from retryledger.adapters.logs.options import ReadOptions

    return ReadOptions(
        format=format,
        pattern=pattern,
        columns=pairs(column),
        encoding=encoding,
        method=method,
        timezone=timezone,
        date_order=date_order,
        year=year,
        date=date,
        key=listed(key),
        url_in=url_in,
        ignore_params=listed(ignore_param),
        ignore_query=ignore_query,
        fold_slash=fold_slash,
    )


def _period(since: Since = None, until: Until = None) -> tuple[datetime | None, datetime | None]:
    from retryledger.domain.time import read_moment

    now = datetime.now(UTC)
    start, end = (None if text is None else read_moment(text, now) for text in (since, until))
    return start, end


Reading = Annotated["ReadOptions", Group(_read_options)]
Period = Annotated[tuple[datetime | None, datetime | None], Group(_period)]
