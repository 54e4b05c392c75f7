"""Turning a command's URLs and file of jobs into requests, so that one bad row stops nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from retryledger.adapters.config.settings import Config
from retryledger.adapters.files.job_list import Row, read_jobs
from retryledger.adapters.files.spool import Spool
from retryledger.domain.errors import InvalidInput
from retryledger.domain.evolve import altered
from retryledger.services.enqueueing.job_requests import Checked, Request, check, is_json

_LINES = 2**40  # more than any file has
# A row that gives one of a pair replaces the default for both.
_INSTEAD = (("json", "body"), ("delay", "at"), ("at", "delay"))

Asked = tuple[int | None, Checked]
"""A request, with its line if it came from the file."""


@dataclass(frozen=True)
class Problem:
    line: int | None
    reason: str


class Sheet:
    """The file is read whole before any job is stored, since its end may be unreadable."""

    def __init__(self, urls: Sequence[str], file: str | None, encoding: str | None) -> None:
        if not urls and not file:
            raise InvalidInput("give at least one URL, or --from FILE")
        self.duplicates: Spool[Problem] = Spool()
        self.rejected: Spool[Problem] = Spool()
        self.notes: list[str] = []
        self.urls, self.file = urls, file
        self._rows: Spool[Row] = Spool(read_jobs(file, encoding, self.notes.append) if file else ())

    def requests(self, defaults: dict[str, Any], config: Config) -> Iterator[Asked]:
        """What a row does not say comes from `defaults`. A bad URL among the arguments raises."""
        usual = Request("", **defaults)
        typed = [(None, check(altered(usual, url=url), config)) for url in self.urls]
        requests = chain(typed, self._usable(usual, config))
        if first := next(requests, None):
            return chain([first], requests)
        why = next((f"; line {bad.line}: {bad.reason}" for bad in self.rejected), "")
        raise InvalidInput(f"{self.file} holds no usable job{why}")

    def _usable(self, usual: Request, config: Config) -> Iterator[Asked]:
        # What each job was last asked with, and where. They are numbers, as there may be millions.
        latest: dict[int, int] = {}
        for line, fields in self._rows:
            try:
                asked = _request_in(fields, usual, config)
            except InvalidInput as error:
                self.rejected.append(Problem(line, str(error)))
                continue
            id, fingerprint = int(asked.job_id, 16), _fingerprint(asked)
            earlier, earlier_line = divmod(latest.get(id, 0), _LINES)
            # In an ordering key's line, a repeat is no duplicate: it moves its job to the end.
            if earlier_line and earlier == fingerprint and not asked.ordering_key:
                self.duplicates.append(Problem(line, f"the same job as line {earlier_line}"))
            else:
                latest[id] = fingerprint * _LINES + line
                yield line, asked


def _request_in(own: dict[str, Any] | str, usual: Request, config: Config) -> Checked:
    if isinstance(own, str):
        raise InvalidInput(own)
    for name, other in _INSTEAD:
        if name in own:
            own.setdefault(other, None)
    if usual.headers and isinstance(headers := own.get("headers"), dict):
        own["headers"] = {**usual.headers, **{name.lower(): headers[name] for name in headers}}
    asked = check(altered(usual, **own), config)
    if own.get("body") and _is_broken_json(own["body"], asked.payload.content_type or ""):
        raise InvalidInput("its body is not valid JSON; if it is not meant to be, give its type")
    return asked


def _fingerprint(asked: Checked) -> int:
    when = (asked.delay, asked.start_at, str(asked.priority), asked.ordering_key)
    return hash((asked.payload.ref, asked.tag, asked.trigger, asked.force, asked.if_new, when))


def _is_broken_json(body: bytes, content_type: str) -> bool:
    """Spreadsheets and shells damage quotes, and the server would then get broken JSON."""
    media = content_type.partition(";")[0].strip().lower()
    meant = media in ("", "application/json") or media.endswith("+json")
    return meant and body.lstrip().startswith((b"{", b"[{")) and not is_json(body)
