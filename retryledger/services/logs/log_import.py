"""Storing a log's submissions as observations, which no worker will ever send."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import groupby
from operator import attrgetter

import polars as pl

from retryledger.adapters.logs.reader import Log
from retryledger.adapters.store.store import Store
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.adapters.text import name_of
from retryledger.domain.errors import InvalidInput, StoreUnavailable
from retryledger.domain.events import Observed, Sighting
from retryledger.domain.masking import MASK, UNKEYED, mask
from retryledger.domain.text import printable
from retryledger.domain.time import from_micros
from retryledger.domain.urls import digest
from retryledger.projections.loops.analysis import Analysis
from retryledger.projections.loops.frames import SCHEMA, rows_by_job
from retryledger.projections.loops.window import plain_copy
from retryledger.projections.submission import SECOND, UNDATED_BEFORE, Submission
from retryledger.services.logs.log_retraction import ImportedFile, fingerprint_of, head_of, retract
from retryledger.services.upkeep import daily_counts

# Each commit rewrites much of the index by time, but holds up workers while it lasts.
_ROWS_PER_COMMIT = 50_000
_ROWS_PER_EVENT = 200
_STORE_EVERY, _PATIENCE = 5.0, 3.0
_MOST_UNSTORED = 500_000
_NO_DATES = "--db needs dates, and the log's times have none; pass --date with the first line's"
_DETAILS = [name for name in Sighting.model_fields if name != "at"]
_DETAILS_OF = attrgetter(*_DETAILS)


@dataclass(frozen=True)
class Imported:
    added: int
    already_stored: int
    replaced: int = 0
    """Submissions of an earlier import that were taken back."""


@dataclass(frozen=True)
class _Origin:
    label: str
    fingerprints: Mapping[str, str] = field(default_factory=dict)
    unmasked: Mapping[str, str] = field(default_factory=dict)


def check_storable(log: Log) -> None:
    """A ledger's rows are counted by day, so each needs a real date."""
    if log.timeless:
        raise InvalidInput(
            f"--db needs a time for each submission, and {log.timeless:,} have none in the log"
        )
    if log.dateless:
        raise InvalidInput(_NO_DATES)


def import_log(
    db: str,
    log: Log,
    analysis: Analysis,
    paths: Sequence[str],
    *,
    label: str = "",
    replace: bool = False,
    advance: Callable[[int], None] = lambda _: None,
) -> Imported:
    """Store a log's submissions, and the messages that make a loop.

    `replace` first takes back what the files at `paths` were imported as before.
    """
    heads = {name_of(path): head_of(path) for path in paths}
    told = _without_calls(case.rows for case in analysis.cases if case.loop.message)
    times = pl.concat(rows.select("source", "at") for rows in (log.frame, told))
    periods = times.group_by("source").agg(first=pl.min("at"), last=pl.max("at"))
    files = [
        ImportedFile(name, heads.get(name), from_micros(first), from_micros(last))
        for name, first, last in periods.iter_rows()
    ]
    fingerprints = {file.name: fingerprint_of(file.head) for file in files if file.head}
    origin = _Origin(printable(label), fingerprints, log.unmasked)
    with closing(Store(db)) as store:
        write = partial(store.write, exclusive=False)
        replaced = retract(store, files, origin.label) if replace else 0
        added = _import(write, rows_by_job(log.frame), origin, advance)
        _import(write, rows_by_job(told), origin)
    return Imported(added, log.frame.height - added, replaced)


def import_submissions(db: str, rows: Iterable[Submission], *, label: str = "") -> Imported:
    """Store rows that are already masked. They come grouped by job, each job in time order."""
    sizes: list[int] = []
    with closing(Store(db)) as store:
        added = _import(store.write, rows, _Origin(printable(label)), sizes.append)
    return Imported(added, sum(sizes) - added)


class RunningImport:
    """Stores a followed log's rows every few seconds, and keeps them while the store is out."""

    def __init__(self, db: str, label: str, say: Callable[[str], None]) -> None:
        self._store, self._label, self._say = Store(db), printable(label), say
        self._unstored: list[pl.DataFrame] = []
        self._unmasked: dict[str, str] = {}
        self._latest = plain_copy(pl.DataFrame(schema=SCHEMA))
        self._due = float("-inf")
        self._is_out = False

    def add(self, rows: pl.DataFrame, unmasked: Mapping[str, str], *, dateless: bool) -> None:
        if dateless:
            raise InvalidInput(_NO_DATES)
        if rows.height:
            self._unstored.append(plain_copy(rows))
            self._unmasked |= unmasked

    def add_messages(self, rows: Iterable[pl.DataFrame]) -> None:
        self.add(_without_calls(rows).filter(pl.col("at") >= UNDATED_BEFORE), {}, dateless=False)

    def store(self, now: float, *, last: bool) -> None:
        waiting = sum(rows.height for rows in self._unstored)
        if not (last or now >= self._due or (waiting >= _ROWS_PER_COMMIT and not self._is_out)):
            return
        self._due = now + _STORE_EVERY
        try:
            self._store_all()
            self._is_out = False
        except StoreUnavailable as error:
            if last or waiting > _MOST_UNSTORED:
                raise
            if not self._is_out:
                self._say(f"{error}; what is read is kept, and will be stored later")
            self._is_out = True

    def close(self) -> None:
        self._store.close()

    def _store_all(self) -> None:
        if self._unstored:
            new = pl.concat(self._unstored)
            # Identical rows must meet the store together, even if they were read apart.
            twins = self._latest.join(new, ["at", "job"], "semi")
            self._write(pl.concat([twins, new]))
            both = pl.concat([self._latest, new])
            recent = pl.col("at") >= pl.col("at").last().over("source") - 900 * SECOND
            self._latest = plain_copy(both.filter(recent).tail(_ROWS_PER_COMMIT))
            self._unstored, self._unmasked = [], {}

    def _write(self, rows: pl.DataFrame) -> None:
        # No file has this start, so `--replace` takes back only the period that its file covers.
        fingerprints = dict.fromkeys(rows["source"].unique(), fingerprint_of(b"\0"))
        origin = _Origin(self._label, fingerprints, self._unmasked)
        write = partial(
            self._store.write, patience=_PATIENCE, timeout=3 * _PATIENCE, exclusive=False
        )
        _import(write, rows_by_job(rows.cast(SCHEMA)), origin)


def _without_calls(messages: Iterable[pl.DataFrame]) -> pl.DataFrame:
    """With no `calls`, they are in no total, but `audit --loops` and the dashboard find them."""
    rows = pl.concat([pl.DataFrame(schema=SCHEMA), *messages], how="diagonal_relaxed")
    return rows.with_columns(calls=pl.lit(0, SCHEMA["calls"])).select(SCHEMA.names())


def _import(
    write: Callable[[Callable[[Transaction], int]], int],
    rows: Iterable[Submission],
    origin: _Origin,
    advance: Callable[[int], None] = lambda _: None,
) -> int:
    """Add the rows that the store lacks, and count them.

    Rows are matched by content, as a multiset: identical lines all count, but the same file
    twice adds nothing. That also makes an interrupted import safe to run again.
    """
    added = 0
    for batch in _batches(rows):
        added += write(partial(_add, batch=batch, origin=origin))
        advance(len(batch))
    return added


def _batches(rows: Iterable[Submission]) -> Iterator[list[Submission]]:
    batch: list[Submission] = []
    for row in rows:
        # Identical rows must meet the store together, or the later ones would look like repeats.
        if len(batch) >= _ROWS_PER_COMMIT and row[:2] != batch[-1][:2]:
            yield batch
            batch = []
        batch.append(row)
    if batch:
        yield batch


def _add(transaction: Transaction, batch: Sequence[Submission], origin: _Origin) -> int:
    label, fingerprints = origin.label, origin.fingerprints
    transaction.lock("import", [label])
    jobs: dict[str, list[Submission]] = {}
    for (kind, _), group in groupby(batch, lambda row: (row.kind, row.job)):
        rows = list(group)
        if origin.unmasked and any(MASK in row.job or MASK in row.url for row in rows):
            rows = _as_the_ledger_masks(transaction, rows, origin)
        jobs.setdefault(digest("observed", label, kind, rows[0].job), []).extend(rows)
    jobs = daily_counts.not_yet_counted(transaction, jobs)
    versions = _versions(transaction, list(jobs))
    added = 0
    for id, rows in jobs.items():
        new = _unseen(transaction, id, rows) if rows and id in versions else rows
        added += len(new)
        for version, start in enumerate(range(0, len(new), _ROWS_PER_EVENT), versions.get(id, 0)):
            part = new[start : start + _ROWS_PER_EVENT]
            sources = {row.source for row in part}
            event = {
                "version": version + 1,
                "at": transaction.now,
                "kind": part[0].kind,
                "job": part[0].job,
                "label": label,
                # Counting the rows instead would reuse the numbers of those taken back.
                "first": version * _ROWS_PER_EVENT,
                "sightings": [_sighting(row) for row in part],
                "files": [pair for pair in fingerprints.items() if pair[0] in sources],
            }
            transaction.observe(id, Observed.model_validate(event))
    return added


def _versions(transaction: Transaction, ids: list[str]) -> dict[str, int]:
    sql = "SELECT id, max(version) FROM rl_observed WHERE id = ANY(?) GROUP BY id"
    return dict(transaction.session.execute(sql, ids))


def _as_the_ledger_masks(
    transaction: Transaction, rows: list[Submission], origin: _Origin
) -> list[Submission]:
    """One job's rows. If it was stored before ledgers had a key, it keeps that spelling."""

    @cache
    def masked(text: str, key: bytes) -> str:
        if " " in text and text not in origin.unmasked:
            return " ".join(masked(part, key) for part in text.split(" "))
        for start in ("", "?"):  # a field of `--key` is masked as a query is
            if full := origin.unmasked.get(start + text):
                return printable(mask(full, key)).removeprefix(start)
        return text

    old = digest("observed", origin.label, rows[0].kind, masked(rows[0].job, UNKEYED))
    key = UNKEYED if _versions(transaction, [old]) else transaction.secret
    return [
        row._replace(
            job=masked(row.job, key),
            url=masked(row.url, key),
            work=row.work and masked(row.work, key),
        )
        for row in rows
    ]


def _unseen(transaction: Transaction, id: str, rows: Sequence[Submission]) -> list[Submission]:
    stored = Counter(
        transaction.session.execute(
            "SELECT at, method, outcome, status, client FROM rl_submissions "
            "WHERE job_id = ? AND at BETWEEN ? AND ?",
            *(id, rows[0].at, rows[-1].at),
        )
    )

    def take(row: Submission, outcome: str, status: int | None) -> bool:
        mark = (row.at, row.method, outcome, status, row.client)
        stored[mark] -= 1
        return stored[mark] >= 0

    new = [row for row in rows if not take(row, row.outcome, row.status)]
    # A request that was still out when its log was last imported is the same request.
    return [row for row in new if not (take(row, "unknown", None) or take(row, "pending", None))]


def _sighting(row: Submission) -> dict[str, object]:
    known: dict[str, object] = {"at": from_micros(row.at)}
    for name, value in zip(_DETAILS, _DETAILS_OF(row), strict=True):
        if value is not None:
            known[name] = value
    return known
