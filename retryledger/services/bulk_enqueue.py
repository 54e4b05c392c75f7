"""Turning a file of jobs into requests, so that one bad row stops nothing."""

from dataclasses import dataclass, field, replace

from retryledger.adapters.config.settings import Config
from retryledger.adapters.files.spool import Spool
from retryledger.domain.errors import InvalidInput
from retryledger.services.job_requests import Checked, Request, check, is_json

_LINES = 2**40  # more than any file has


@dataclass(frozen=True)
class Problem:
    line: int | None
    reason: str


@dataclass
class Sheet:
    """A whole file, read and checked before any of it is stored."""

    requests: Spool[tuple[int | None, Checked]] = field(default_factory=Spool)
    """Each with its line."""
    duplicates: Spool[Problem] = field(default_factory=Spool)
    rejected: Spool[Problem] = field(default_factory=Spool)
    notes: list[str] = field(default_factory=list)

    def read(
        self, path: str, defaults: Request, config: Config, encoding: str | None = None
    ) -> None:
        """Add the file's rows. What a row does not say comes from `defaults`."""
        from retryledger.adapters.files.job_list import Rejected, read_jobs  # slow to load

        # Each job's latest payload and line. They are numbers, since there may be millions.
        latest: dict[int, int] = {}
        for row in read_jobs(path, encoding, self.notes.append):
            if isinstance(row, Rejected):
                self.rejected.append(Problem(row.line, row.reason))
                continue
            body = defaults.body if row.body is None else row.body
            kind = row.kind or defaults.kind
            try:
                checked = check(
                    replace(defaults, url=row.url, kind=kind, key=row.key, body=body), config
                )
                _refuse_broken_json(row.body, checked)
            except InvalidInput as error:
                self.rejected.append(Problem(row.line, str(error)))
                continue
            id, payload = int(checked.job_id, 16), int(checked.payload.ref[:18], 16)
            earlier, line = divmod(latest.get(id, -1), _LINES)
            if earlier == payload:
                self.duplicates.append(Problem(row.line, f"the same job as line {line}"))
            else:
                latest[id] = payload * _LINES + row.line
                self.requests.append((row.line, checked))


def _refuse_broken_json(body: bytes | None, checked: Checked) -> None:
    """Spreadsheets and shells damage quotes, and the server would then get broken JSON."""
    content_type = (checked.payload.content_type or "").partition(";")[0].strip().lower()
    meant = content_type in ("", "application/json") or content_type.endswith("+json")
    if body and meant and body.lstrip().startswith((b"{", b"[{")) and not is_json(body):
        raise InvalidInput("its body is not valid JSON; if it is not meant to be, give its type")
