"""Checking a format against the samples in its file."""

from collections.abc import Iterator
from datetime import UTC, datetime

import polars as pl

from retryledger.adapters.logs.formats.schema import Sample
from retryledger.domain.time import to_micros


def differences(sample: Sample, found: pl.DataFrame) -> Iterator[str]:
    """How the submissions `found` in a sample's text differ from what it expects."""
    if found.height != len(sample.expect):
        yield f"it gives {found.height} submissions, not {len(sample.expect)}"
        return
    for number, (row, expected) in enumerate(
        zip(found.rows(named=True), sample.expect, strict=True), 1
    ):
        for name, value in expected.items():
            if name == "time":
                if row["at"] != _micros(value):
                    yield f"submission {number} is not at {value}"
            elif name not in row:
                yield f"a submission has no {name}; it has time, {', '.join(found.columns[1:])}"
            elif row[name] != value:
                yield f"submission {number} has {name} {row[name]!r}, not {value!r}"


def _micros(time: object) -> int | None:
    try:
        read = datetime.fromisoformat(str(time))
    except ValueError:
        return None
    return to_micros(read if read.tzinfo else read.replace(tzinfo=UTC))
