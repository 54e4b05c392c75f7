"""The options that say how to read a log, for every command that reads one."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Annotated

from retryledger.adapters.logs.formats.catalogue import NAMES
from retryledger.adapters.logs.options import ReadOptions
from retryledger.cli.groups import OptionGroup
from retryledger.cli.options import Encoding, argument, flag, moment, value
from retryledger.domain.errors import InvalidInput
from retryledger.domain.time import read_moment

_FORMATS = f"A format file, or one of {', '.join(NAMES)}. Default: detected."
_PATTERN = "Read lines with a regex whose groups are named url, time, status, ..."


def _read_options(
    format: Annotated[str | None, value("FORMAT", _FORMATS)] = None,
    pattern: Annotated[str | None, value("REGEX", _PATTERN)] = None,
    column: Annotated[
        list[str] | None, value("FIELD=NAME", "The CSV column or JSON path that holds a field.")
    ] = None,
    encoding: Encoding = None,
    method: Annotated[str | None, value("METHOD", "The method, where none is logged.")] = None,
    timezone: Annotated[
        str | None, value("ZONE", "The zone of times that have none. Default: UTC.")
    ] = None,
    date_order: Annotated[
        str | None, value("ORDER", "How to read a date like 01/02/24: dmy, mdy or ymd.")
    ] = None,
    year: Annotated[int | None, value("YEAR", "The first line's year, if none is logged.")] = None,
    date: Annotated[
        str | None, value("YYYY-MM-DD", "The first line's date, if none is logged.")
    ] = None,
    key: Annotated[
        list[str] | None, value("FIELD,...", "The fields that tell jobs apart. Default: url.")
    ] = None,
    url_in: Annotated[
        str | None, value("NAME", "The payload field or query parameter with the job's URL.")
    ] = None,
    ignore_param: Annotated[
        list[str] | None, value("NAME,...", "Query parameters that do not change the job.")
    ] = None,
    ignore_query: Annotated[bool, flag("--ignore-query", "Ignore the whole query.")] = False,
    fold_slash: Annotated[bool, flag("--fold-slash", "Take /a/ and /a as one URL.")] = False,
) -> ReadOptions:
    return ReadOptions(
        format=format,
        pattern=pattern,
        columns=dict(map(_field_and_name, _listed(column))),
        encoding=encoding,
        method=method,
        timezone=timezone,
        date_order=date_order,
        year=year,
        date=date,
        key=_listed(key),
        url_in=url_in,
        ignore_params=_listed(ignore_param),
        ignore_query=ignore_query,
        fold_slash=fold_slash,
    )


def _listed(values: Sequence[str] | None) -> list[str]:
    """An option may be repeated, or hold several values between commas."""
    return [part.strip() for each in values or () for part in each.split(",") if part.strip()]


def _field_and_name(column: str) -> tuple[str, str]:
    field, equals, name = column.partition("=")
    if not equals:
        raise InvalidInput(f"--column {column}: write FIELD=NAME, such as url=endpoint")
    return field.strip().lower(), name.strip()


def _period(
    since: Annotated[str | None, moment("Read from this time on.")] = None,
    until: Annotated[str | None, moment("Read only what came before this time.")] = None,
) -> tuple[datetime | None, datetime | None]:
    now = datetime.now(UTC)
    start, end = (None if text is None else read_moment(text, now) for text in (since, until))
    return start, end


Logs = Annotated[
    list[str], argument("LOG...", "Log files, compressed or not; - is standard input.")
]
Reading = Annotated[ReadOptions, OptionGroup(_read_options)]
Period = Annotated[tuple[datetime | None, datetime | None], OptionGroup(_period)]
