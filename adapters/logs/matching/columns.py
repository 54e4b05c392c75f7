"""Reading records of no known format: each field is the column that is named most like it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain

import polars as pl

from retryledger.adapters.logs.fields import guess_fields, has_url, names_a_job, plain
from retryledger.adapters.logs.files.records import Layout, Records
from retryledger.adapters.logs.formats.schema import Format, Rule
from retryledger.adapters.logs.frames import ROLE, TEXT, column_or_null, split
from retryledger.adapters.logs.matching.messages import remark_names, remarks_of
from retryledger.adapters.logs.matching.rules import entries_of, fields_of
from retryledger.adapters.logs.options import ReadOptions
from retryledger.adapters.logs.tally import Tally
from retryledger.adapters.logs.values.spellings import time_within
from retryledger.domain.text import storable

Names = dict[str, list[str]]
"""The names that hold each field, the best first."""

_MOST_LOGGERS = 8
_COMPLAINS = r"(?i)(?:^|\s)(?:fail|error|retry|timed? ?out|unable|cannot|could not)"
_BEGINS = (
    r"(?i)(?-u:\b)(?:start(?:ed|ing)?|begin|incoming|received|sending|request_started)(?-u:\b)"
)


@dataclass(frozen=True)
class Guess:
    """Where the records of one block would have the parts of a request, or of a message."""

    request: Names
    message: Names
    remarks: Names
    is_table: bool

    @property
    def names(self) -> Iterable[str]:
        return chain(*self.request.values(), *self.message.values(), *self.remarks.values())


class Columns:
    """Reads one file's records by their names, and remembers what earlier ones showed.

    With no `format` to read requests as, it reads only messages. `hints` finds the lines of text
    that some format would take.
    """

    def __init__(
        self, format: Format | None, hints: str, options: ReadOptions, tally: Tally
    ) -> None:
        self._format, self._hints, self._options, self._tally = format, hints, options, tally
        self._guesses: dict[tuple[tuple[str, bool], ...], dict[str, str]] = {}
        self._has_urls = self._explained = False

    def guess(self, records: Records, *, sure: bool) -> Guess:
        """`sure` asks that a request has a method or a status."""
        guesses = [self._fields(layout) for layout in records.layouts]
        found = _merged(guesses)
        message = {"text": found.get("message", []), "time": found.get("time", [])}
        if sure:
            clear = {"method", "status", "request"}
            guesses = [each for each in guesses if has_url(each) and each.keys() & clear]
        self._has_urls |= any(map(has_url, guesses))
        # Where requests have URLs, a record with only an id is about something else.
        request = _merged(filter(has_url if self._has_urls else names_a_job, guesses))
        if self._has_urls and "id" not in self._options.key:
            request.pop("id", None)
        request = request if self._format else {}
        return Guess(request, message, remark_names(records), records.shape == "table")

    def requests(
        self, guess: Guess, rows: pl.DataFrame, *, sure: bool
    ) -> tuple[list[pl.DataFrame], pl.DataFrame]:
        """The entries of the records that are requests, and the other records."""
        if not (self._format and guess.request) or self._hold_lines(guess, rows):
            return [], rows
        entries = entries_of(self._format, _rule(guess.request), rows, self._options.record_keys)
        is_request = _is_request(entries, table=guess.is_table, sure=sure)
        wanted = entries.with_columns(wanted=is_request)["wanted"]
        requests, _ = split(entries, wanted)
        if requests.is_empty():
            return [], rows
        self._explain(guess.request, requests)
        return [_with_roles(requests)], split(rows, wanted)[1]

    def messages(
        self, guess: Guess, rows: pl.DataFrame, *, sure: bool
    ) -> tuple[pl.DataFrame, pl.DataFrame, pl.Series]:
        """Each record's message, or else its whole text, and the lines that were passed over."""
        inner = fields_of(_rule(guess.message, role="wrapper"), rows)
        inner = inner.with_columns(
            *(column_or_null(inner, name) for name in ("text", "time")),
            *rows.with_columns(column_or_null(rows, "record")).select("record"),
            *remarks_of(rows, guess.remarks),
        )
        # A sentence may end in a server's reply, which has a message but no time.
        inner, passed = split(inner, pl.col("time").is_not_null() | (not sure))
        # A time whose name is not known is looked for in the record's whole text.
        untimed = inner["time"].is_null().arg_true()
        found = time_within(inner["record"].gather(untimed))
        inner = inner.with_columns(inner["time"].scatter(untimed, found))
        named, nameless = split(inner, TEXT.is_not_null())
        nameless = nameless.with_columns(stamp="time", text="record").drop_nulls("text")
        return named.drop("record"), nameless.drop("time", "record"), passed["line"]

    def _hold_lines(self, guess: Guess, rows: pl.DataFrame) -> bool:
        """Whether records that barely look like requests hold lines that clearly are."""
        if "method" in guess.request or {"url", "status"} <= guess.request.keys():
            return False
        inner = fields_of(_rule(guess.message, role="wrapper"), rows)
        has_lines = bool(self._hints) and "text" in inner.columns
        return has_lines and inner["text"].str.contains(self._hints).any()

    def _explain(self, names: Names, entries: pl.DataFrame) -> None:
        """Say, for the first records of a file, how their columns were taken."""
        if self._explained:
            return
        self._explained, tally = True, self._tally
        for field, name in self._options.columns.items():
            if name and not (field in entries.columns and entries[field].count()):
                tally.warn(f"--column {field}={name}: none of the first records has it")
        usual = {field: found[0] for field, found in names.items() if field != "message"}
        if renamed := {f: name for f, name in usual.items() if plain(f) != plain(name)}:
            listed = ", ".join(f"{field}={storable(name, 40)}" for field, name in renamed.items())
            tally.note(f"columns were read as {listed} (see --column)")
        if not has_url(usual):
            tally.note("no column holds a URL, so jobs go by their id (see --column url=NAME)")
        if plain(usual.get("duration", "")) in ("duration", "elapsed", "latency"):
            tally.note(
                "durations with no unit were read as seconds (see --column duration_ms=NAME)"
            )

    def _fields(self, layout: Layout) -> dict[str, str]:
        key = tuple(layout.items())
        if key not in self._guesses:
            # `request` may be the parent of `request.url`, but a payload can be an object.
            usable = (n for n, nests in key if not nests or "payload" in guess_fields([n], {}))
            self._guesses[key] = guess_fields(usable, self._options.columns)
        return self._guesses[key]


def _merged(guesses: Iterable[dict[str, str]]) -> Names:
    """Every name that some record uses for each field."""
    names: Names = {}
    for guess in guesses:
        for field, name in guess.items():
            if name not in names.setdefault(field, []):
                names[field].append(name)
    for field, found in names.items():
        best = guess_fields(found, {}).get(field) if len(found) > 1 else None
        found.sort(key=lambda name: name != best)
    return names


def _rule(names: Mapping[str, list[str]], role: str = "request") -> Rule:
    fields = {field: [f"{{{name}}}" for name in found] for field, found in names.items()}
    return Rule.model_validate({"fields": fields, "role": role})


def _is_request(entries: pl.DataFrame, *, table: bool, sure: bool) -> pl.Expr:
    """A row with a status but no URL is let through, to be reported, unless we must be `sure`."""
    url, request, method, job = (
        column_or_null(entries, name).is_not_null() for name in ("url", "request", "method", "id")
    )
    http_status = column_or_null(entries, "status").str.contains("^[1-5][0-9]{2}$")
    # A complaint that names a URL and no reply says more as a message.
    complains = _silent(entries) & column_or_null(entries, "message").str.contains(_COMPLAINS)
    url &= ~complains.fill_null(False)
    if sure:
        return (url & (method | http_status)) | (request & http_status)
    if not has_url(entries.columns):
        return pl.lit(True) if table else job & ~_silent(entries, ("status", "outcome"))
    if table and "message" not in entries.columns:
        return pl.lit(True)
    return url | request | http_status


def _silent(entries: pl.DataFrame, on: Iterable[str] = ("status", "outcome", "error")) -> pl.Expr:
    return pl.all_horizontal(column_or_null(entries, name).is_null() for name in on)


def _with_roles(entries: pl.DataFrame) -> pl.DataFrame:
    """Tell from a record's message which logger wrote it, and whether it only opens a request."""
    if "message" not in entries.columns:
        return entries
    # Several middlewares may each log a request, and each begins its message in its own way.
    words = entries["message"].str.extract(r"^[A-Za-z][a-z]+", 0).fill_null("")
    if words.n_unique() <= _MOST_LOGGERS:
        logger = pl.col("logger").cast(pl.String) + words
        entries = entries.with_columns(logger.cast(pl.Categorical))
    begins = pl.when(_silent(entries)).then("message").str.contains(_BEGINS)
    return entries.with_columns(role=pl.when(begins).then(pl.lit("start", ROLE)).otherwise("role"))
