"""Taking back an earlier import of the same files, so that a corrected one can replace it."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from hashlib import sha256

from retryledger.adapters.store.store import Store
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.events import Observed, Retracted, Sighting

_HEAD_BYTES = 4096
_JOBS_PER_COMMIT = 2000
_ROWS_PER_EVENT = 200


@dataclass(frozen=True)
class ImportedFile:
    """A file that is being imported."""

    name: str
    """As its rows have it in `source`."""
    head: bytes | None
    """Its first bytes, which stay the same as it grows. A pipe cannot be read for them."""
    first: datetime
    last: datetime

    def held(self, seen: Sighting, fingerprint: str | None) -> bool:
        """Whether a stored row came from this file. Rotation gives many files one name."""
        source = seen.source or ""
        if fingerprint and self.head is not None:
            length = int(fingerprint.partition(":")[0])
            if fingerprint_of(self.head[:length]) == fingerprint:
                return True
        if os.path.abspath(source) != os.path.abspath(self.name):
            return False
        # A file that was edited or exported again has new bytes, but covers the same time.
        return not fingerprint or self.first <= seen.at <= self.last


def head_of(path: str) -> bytes | None:
    if not os.path.isfile(path):
        return None
    with open(path, "rb") as file:
        return file.read(_HEAD_BYTES)


def retract(store: Store, files: Sequence[ImportedFile], label: str) -> int:
    """Take back what was imported from these files under this label, and count it."""
    names = {os.path.basename(file.name) for file in files}
    sql = "SELECT DISTINCT job_id, source FROM rl_submissions WHERE imported = 1"
    stored = store.read(lambda transaction: transaction.session.execute(sql))
    ids = sorted({id for id, source in stored if os.path.basename(source or "") in names})
    return sum(
        store.write(
            partial(_retract, ids=ids[at : at + _JOBS_PER_COMMIT], files=files, label=label)
        )
        for at in range(0, len(ids), _JOBS_PER_COMMIT)
    )


def _retract(
    transaction: Transaction, ids: Sequence[str], files: Sequence[ImportedFile], label: str
) -> int:
    transaction.lock("import", [label])
    count = 0
    for id in ids:
        wrong: dict[int, tuple[int, datetime, str, str]] = {}
        version, kind, calls = 0, "", 1
        for event in transaction.events(id):
            version = event.version
            if isinstance(event, Retracted):
                for number, *_ in event.sightings:
                    wrong.pop(number, None)
            elif isinstance(event, Observed) and event.label == label:
                # A stream holds either requests or a log's messages, which count as no calls.
                kind, calls = event.kind, event.sightings[0].calls
                wrong |= {row[0]: row for row in _from_files(event, files)}
        rows = list(wrong.values())
        count += calls * len(rows)
        for start in range(0, len(rows), _ROWS_PER_EVENT):
            version += 1
            part = tuple(rows[start : start + _ROWS_PER_EVENT])
            taken = Retracted(
                version=version, at=transaction.now, kind=kind, sightings=part, calls=calls
            )
            transaction.observe(id, taken)
    return count


def _from_files(
    event: Observed, files: Sequence[ImportedFile]
) -> Iterator[tuple[int, datetime, str, str]]:
    fingerprints = dict(event.files)
    for number, seen in enumerate(event.sightings, event.first):
        if any(file.held(seen, fingerprints.get(seen.source or "")) for file in files):
            yield number, seen.at, seen.url, seen.outcome


def fingerprint_of(head: bytes) -> str:
    return f"{len(head)}:{sha256(head).hexdigest()[:16]}"
