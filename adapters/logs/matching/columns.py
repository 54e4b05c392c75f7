"""Reading records of no known format: each field is the column that is named most like it."""

from collections.abc import Iterable, Mapping

import polars as pl

from retryledger.adapters.logs.fields import guess_fields, has_url, names_a_job, plain
from retryledger.adapters.logs.files.records import Layout, Records
from retryledger.adapters.logs.formats.schema import Rule
from retryledger.adapters.logs.frames import ROLE, column_or_null
from retryledger.adapters.logs.options import ReadOptions
from retryledger.adapters.logs.tally import Tally
from retryledger.domain.text import storable

_MOST_LOGGERS = 8
_COMPLAINS = r"(?i)(?:^|\s)(?:fail|error|retry|timed? ?out|unable|cannot|could not)"
_BEGINS = (
    r"(?i)(?-u:\b)(?:start(?:ed|ing)?|begin|incoming|received|sending|request_started)(?-u:\b)"
)


class Columns:
    """Guesses the fields of one file's records, and remembers what earlier ones showed."""

    def __init__(self, options: ReadOptions, tally: Tally) -> None:
        self._options, self._tally = options, tally
        self._guesses: dict[tuple[tuple[str, bool], ...], dict[str, str]] = {}
        self._has_urls = False
        self._explained = False

    def requests(self, records: Records, *, sure: bool) -> dict[str, list[str]]:
        """The names that hold each field of a request. `sure` asks for a method or a status."""
        guesses = [self._guess(layout) for layout in records.layouts]
        if sure:
            guesses = [
                g for g in guesses if has_url(g) and g.keys() & {"method", "status", "request"}
            ]
        self._has_urls = self._has_urls or any(map(has_url, guesses))
        if not self._has_urls:
            return _merged(filter(names_a_job, guesses))
        # Where requests have URLs, a record with only an id is about something else.
        names = _merged(filter(has_url, guesses))
        if "id" not in self._options.key:
            names.pop("id", None)
        return names

    def messages(self, records: Records) -> Rule:
        """A rule that unwraps the line of text which each record holds."""
        names = _merged(map(self._guess, records.layouts))
        found = {"text": names.get("message", []), "time": names.get("time", [])}
        return rule_for(found, role="wrapper")

    def explain(self, names: Mapping[str, list[str]], entries: pl.DataFrame) -> None:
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

    def _guess(self, layout: Layout) -> dict[str, str]:
        key = tuple(layout.items())
        if key not in self._guesses:
            # `request` may be the parent of `request.url`, but a payload can be an object.
            usable = (name for name, is_object in key if not is_object or _is_payload(name))
            self._guesses[key] = guess_fields(usable, self._options.columns)
        return self._guesses[key]


def rule_for(names: Mapping[str, list[str]], role: str = "request") -> Rule:
    fields = {field: [f"{{{name}}}" for name in found] for field, found in names.items()}
    return Rule.model_validate({"fields": fields, "role": role})


def is_request(entries: pl.DataFrame, *, table: bool, sure: bool) -> pl.Expr:
    """A row with a status but no URL is let through, to be reported, unless we must be `sure`."""
    url, request, method, job, status, outcome = (
        column_or_null(entries, name).is_not_null()
        for name in ("url", "request", "method", "id", "status", "outcome")
    )
    http_status = column_or_null(entries, "status").str.contains("^[1-5][0-9]{2}$")
    # A complaint that names a URL and no reply says more as a message.
    silent = ~(status | outcome | column_or_null(entries, "error").is_not_null())
    complains = (silent & column_or_null(entries, "message").str.contains(_COMPLAINS)).fill_null(
        False
    )
    url &= ~complains
    if sure:
        return (url & (method | http_status)) | (request & http_status)
    if not has_url(dict.fromkeys(entries.columns, "")):
        return pl.lit(True) if table else job & (status | outcome)
    if table and "message" not in entries.columns:
        return pl.lit(True)
    return url | request | http_status


def with_roles(entries: pl.DataFrame) -> pl.DataFrame:
    """Mark the records that open a request, such as "request started"."""
    if "message" not in entries.columns:
        return entries
    entries = _with_loggers(entries)
    replies = [name for name in ("status", "outcome", "error") if name in entries.columns]
    silent = pl.all_horizontal(pl.lit(True), *(pl.col(name).is_null() for name in replies))
    if not entries.select(silent.any()).item():
        return entries
    begins = silent & pl.col("message").str.contains(_BEGINS)
    role = pl.when(begins).then(pl.lit("start", ROLE)).otherwise(pl.col("role"))
    return entries.with_columns(role=role)


def _with_loggers(entries: pl.DataFrame) -> pl.DataFrame:
    """Several middlewares may each log a request, and each begins its message in its own way."""
    word = pl.col("message").str.extract(r"^[A-Za-z][a-z]+", 0).fill_null("")
    words = entries.select(word).to_series()
    if words.n_unique() > _MOST_LOGGERS:
        return entries
    logger = pl.col("logger").cast(pl.String) + words
    return entries.with_columns(logger.cast(pl.Categorical))


def _is_payload(name: str) -> bool:
    return "payload" in guess_fields([name], {})


def _merged(guesses: Iterable[dict[str, str]]) -> dict[str, list[str]]:
    """Every name that some record uses for each field, the best first."""
    names: dict[str, list[str]] = {}
    for guess in guesses:
        for field, name in guess.items():
            if name not in names.setdefault(field, []):
                names[field].append(name)
    for field, found in names.items():
        best = guess_fields(found, {}).get(field) if len(found) > 1 else None
        found.sort(key=lambda name: name != best)
    return names
