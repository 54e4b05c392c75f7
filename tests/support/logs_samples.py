"""Small logs, written for the tests, and a way to run `replay` on them."""

import json
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from retryledger.adapters.logs.options import ReadOptions
from retryledger.adapters.logs.reader import Log, read_logs
from retryledger.domain.outcomes import logged_outcome_of
from retryledger.domain.policy import Policy
from retryledger.domain.time import to_micros
from retryledger.projections.loops.analysis import Analysis, analyse
from retryledger.projections.loops.frames import frame_of, rows_of
from retryledger.projections.loops.thresholds import Thresholds
from retryledger.projections.submission import DEFAULT_KIND, Submission

ROOT = Path(__file__).parents[2]
INCIDENT = ROOT / "examples" / "incident" / "incident.log"
START = datetime(2025, 3, 14, 13, 0, 7, tzinfo=UTC)
AT = to_micros(START)
URL = "https://api.example/jobs"


def access_line(
    second: float = 0,
    path: str = "/jobs",
    status: int = 503,
    method: str = "POST",
    client: str = "203.0.113.7",
) -> str:
    time = f"{START + timedelta(seconds=second):%d/%b/%Y:%H:%M:%S %z}"
    return f'{client} - - [{time}] "{method} {path} HTTP/1.1" {status} 12 "-" "agent/1.0"'


def access_log(count: int, **line: Any) -> str:
    return "".join(access_line(60 * index, **line) + "\n" for index in range(count))


def json_lines(*records: object) -> str:
    return "".join(json.dumps(record) + "\n" for record in records)


def write(folder: Path, content: str | bytes, name: str = "test.log") -> Path:
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read(folder: Path, content: str | bytes, **options: Any) -> Log:
    return read_logs([write(folder, content)], ReadOptions(**options))


def rows(folder: Path, content: str | bytes, **options: Any) -> list[Submission]:
    return list(rows_of(read(folder, content, **options).frame))


def sent(seconds: Iterable[float], status: int | None = 500, **fields: Any) -> list[Submission]:
    """Submissions of one job at these times."""
    usual = Submission(0, URL, URL, DEFAULT_KIND, "POST", logged_outcome_of(status), status)
    return [usual._replace(at=AT + round(second * 1e6), **fields) for second in seconds]


def every(gap: float, count: int, start: float = 0) -> list[float]:
    return [start + gap * index for index in range(count)]


def analysis(rows: list[Submission], policy="default", slowings=(), **thresholds: Any) -> Analysis:
    return analyse(frame_of(rows), Policy.of(policy), Thresholds(**thresholds), slowings=slowings)
