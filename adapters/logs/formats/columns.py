"""Reading records, from JSON or CSV, as a known dialect or by their column names."""

from collections.abc import Iterable, Iterator
from itertools import islice

import polars as pl

from retryledger.adapters.logs.fields import KEY_PREFIX, guess_fields, names_a_job, plain
from retryledger.adapters.logs.formats.structured import DIALECTS, WORKER, Dialect
from retryledger.adapters.logs.identity import OWN_KEYS
from retryledger.adapters.logs.json_records import Numbered, Record, as_text, flattened, inside
from retryledger.adapters.logs.line_report import Tally
from retryledger.adapters.logs.options import ReadOptions
from retryledger.domain.errors import InvalidInput
from retryledger.domain.text import storable

NEEDED = "names a time and a URL or job id; map the columns with --column time=NAME,url=NAME"

_BATCH = 20_000
_LAYOUTS = 1000


class ByName:
    """The dialect of anything else: each field is the column that is named most like it."""

    def __init__(self, options: ReadOptions, sample: Iterable[Record]) -> None:
        self._chosen = options.columns
        self._layouts: dict[tuple[str, ...], dict[str, str]] = {}
        layouts = [self._layout(flattened(record)) for record in sample]
        # Where requests have URLs, a line with only an id is about something else.
        self._has_urls = any("url" in each or "request" in each for each in layouts)
        # A row's own id must not stand in for its missing URL.
        self._unwanted = "id" if self._has_urls and "id" not in options.key else None
        self.usual = next(filter(self._is_request, layouts), {})

    def read(self, record: Record) -> Record | None:
        flat = flattened(record)
        layout = self._layout(flat)
        if not self._is_request(layout):
            return None
        return {
            field: flat[name] if name in flat else inside(record, name)
            for field, name in layout.items()
            if field != self._unwanted
        }

    def _is_request(self, layout: dict[str, str]) -> bool:
        if not self._has_urls:
            return names_a_job(layout)
        # One with a status but no URL is let through, to be reported.
        return "url" in layout or "request" in layout or "status" in layout

    def _layout(self, flat: Record) -> dict[str, str]:
        names = tuple(flat)
        if names not in self._layouts:
            if len(self._layouts) > _LAYOUTS:
                self._layouts.clear()
            # Only a payload can be an object: `request` may also be the parent of `request.url`.
            usable = (n for n in names if type(flat[n]) is not dict or _is_payload(n))
            self._layouts[names] = guess_fields(usable, self._chosen)
        return self._layouts[names]


def _is_payload(name: str) -> bool:
    return "payload" in guess_fields([name], {})


def choose_dialect(sample: list[Record], options: ReadOptions, tally: Tally) -> Dialect | None:
    if options.format in DIALECTS:
        return DIALECTS[options.format]
    if options.format is None and not options.columns:
        if any(record.get("logger") == "retryledger" for record in sample):
            return WORKER
        for dialect in DIALECTS.values():
            if any(map(dialect.read, sample)):
                return dialect
    by_name = ByName(options, sample)
    if not names_a_job(by_name.usual):
        return None
    for field, name in options.columns.items():
        if name and all((by_name.read(record) or {}).get(field) is None for record in sample):
            tally.warn(f"--column {field}={name}: none of the first records has it")
    renamed = {field: name for field, name in by_name.usual.items() if plain(field) != plain(name)}
    if renamed:
        listed = ", ".join(f"{field}={storable(name, 40)}" for field, name in renamed.items())
        tally.note(f"columns were read as {listed} (see --column)")
    if not by_name.usual.keys() & {"url", "request"}:
        tally.note("no column holds a URL, so jobs go by their id (see --column url=NAME)")
    if plain(by_name.usual.get("duration", "")) in ("duration", "elapsed", "latency"):
        tally.note("durations with no unit were read as seconds (see --column duration_ms=NAME)")
    return Dialect("columns", by_name.read)


def no_fields(name: str, record: Record) -> InvalidInput:
    found = storable(", ".join(flattened(record)))
    return InvalidInput(f"{name} has no record that {NEEDED}. Its first record has: {found}")


def read_records(
    records: Numbered, dialect: Dialect, options: ReadOptions, tally: Tally
) -> Iterator[pl.DataFrame]:
    if dialect.caveat:
        tally.warn(dialect.caveat)
    keys = [name for name in options.key if name not in OWN_KEYS]
    rows = _fields(records, dialect, keys, tally)
    while batch := list(islice(rows, _BATCH)):
        names = {name for _, fields in batch for name in fields}
        columns = {
            name: [as_text(fields.get(name)) for _, fields in batch] for name in sorted(names)
        }
        lines = pl.Series("line", [line for line, _ in batch], dtype=pl.UInt32)
        yield pl.DataFrame(columns, schema=dict.fromkeys(columns, pl.String)).with_columns(lines)


def _fields(
    records: Numbered, dialect: Dialect, keys: list[str], tally: Tally
) -> Iterator[tuple[int, Record]]:
    for line, record in records:
        tally.lines += 1
        if isinstance(record, str):
            tally.reject([(line, record)])
        elif record is not None and (fields := dialect.read(record)) is not None:
            for name in keys:
                fields[KEY_PREFIX + name] = inside(record, name)
            yield line, fields
