"""Turning a file of jobs into requests, so that one bad row stops nothing."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from retryledger.adapters.config.settings import Config
from retryledger.adapters.files.job_list import Rejected, read_jobs
from retryledger.adapters.files.spool import Spool
from retryledger.domain.errors import InvalidInput
from retryledger.services.enqueueing.job_requests import Checked, Request, check, is_json

_LINES = 2**40  # more than any file has
# A row that gives one of a pair replaces the default for both.
_INSTEAD = {"json": "body", "delay": "at", "at": "delay"}


@dataclass(frozen=True)
class Problem:
    line: int | None
    reason: str


@dataclass
class Sheet:
    """A file of jobs. It is read whole before any is stored, since its end may be unreadable."""

    rows: Spool[tuple[int, dict[str, Any]]] = field(default_factory=Spool)
    duplicates: Spool[Problem] = field(default_factory=Spool)
    rejected: Spool[Problem] = field(default_factory=Spool)
    notes: list[str] = field(default_factory=list)

    def read(self, path: str, encoding: str | None = None) -> None:
        for row in read_jobs(path, encoding, self.notes.append):
            if isinstance(row, Rejected):
                self.rejected.append(Problem(*row))
            else:
                self.rows.append((row.line, row.fields))

    def requests(self, defaults: dict[str, Any], config: Config) -> Iterator[tuple[int, Checked]]:
        """The usable rows, each with its line. What a row does not say comes from `defaults`."""
        # What each job was last asked with, and where. They are numbers, as there may be millions.
        latest: dict[int, int] = {}
        for line, fields in self.rows:
            try:
                checked = check(_request(defaults, fields), config)
                _refuse_broken_json(fields.get("body"), checked)
            except InvalidInput as error:
                self.rejected.append(Problem(line, str(error)))
                continue
            id, asked = int(checked.job_id, 16), _fingerprint(checked)
            earlier, earlier_line = divmod(latest.get(id, 0), _LINES)
            if earlier_line and earlier == asked:
                self.duplicates.append(Problem(line, f"the same job as line {earlier_line}"))
            else:
                latest[id] = asked * _LINES + line
                yield line, checked


def _request(defaults: dict[str, Any], fields: dict[str, Any]) -> Request:
    if not defaults:
        return Request(**fields)
    replaced = {_INSTEAD.get(name) for name in fields}
    merged = {name: value for name, value in defaults.items() if name not in replaced} | fields
    if "headers" in defaults and isinstance(own := fields.get("headers"), dict):
        merged["headers"] = defaults["headers"] | {name.lower(): own[name] for name in own}
    return Request(**merged)


def _fingerprint(checked: Checked) -> int:
    asked = checked.request
    when = (asked.delay, asked.at, str(asked.priority), asked.ordering_key)
    return hash((checked.payload.ref, asked.tag, asked.trigger, asked.force, asked.if_new, when))


def _refuse_broken_json(body: bytes | None, checked: Checked) -> None:
    """Spreadsheets and shells damage quotes, and the server would then get broken JSON."""
    if not body:
        return
    content_type = (checked.payload.content_type or "").partition(";")[0].strip().lower()
    meant = content_type in ("", "application/json") or content_type.endswith("+json")
    if meant and body.lstrip().startswith((b"{", b"[{")) and not is_json(body):
        raise InvalidInput("its body is not valid JSON; if it is not meant to be, give its type")
