"""Turning a file of jobs into requests, so that one bad row stops nothing."""

from dataclasses import dataclass, field, replace

from retryledger.adapters.config.settings import Config
from retryledger.domain.errors import InvalidInput
from retryledger.services import enqueue
from retryledger.services.enqueue import Request


@dataclass(frozen=True)
class Problem:
    line: int | None
    reason: str


@dataclass
class Sheet:
    requests: list[tuple[int | None, Request]] = field(default_factory=list)
    """Each with its line."""
    duplicates: list[Problem] = field(default_factory=list)
    rejected: list[Problem] = field(default_factory=list)


def read_sheet(path: str, defaults: Request, config: Config) -> Sheet:
    """What a row does not say comes from `defaults`."""
    from retryledger.adapters.files.job_list import Rejected, read_jobs  # slow to load

    sheet = Sheet()
    latest: dict[str, tuple[str, int]] = {}
    for row in read_jobs(path):
        if isinstance(row, Rejected):
            sheet.rejected.append(Problem(row.line, row.reason))
            continue
        body = defaults.body if row.body is None else row.body
        request = replace(
            defaults, url=row.url, kind=row.kind or defaults.kind, key=row.key, body=body
        )
        try:
            checked = enqueue.check(request, config)
        except InvalidInput as error:
            sheet.rejected.append(Problem(row.line, str(error)))
            continue
        ref, line = latest.get(checked.job_id, (None, 0))
        if ref == checked.payload.ref:
            sheet.duplicates.append(Problem(row.line, f"the same job as line {line}"))
        else:
            latest[checked.job_id] = (checked.payload.ref, row.line)
            sheet.requests.append((row.line, request))
    return sheet
