"""The one log format: component, stage, job, decision and reason, on the `retryledger` logger."""

import json
import logging
import re
import traceback
from collections.abc import Iterable
from datetime import UTC, datetime
from functools import lru_cache
from typing import Literal

from retryledger.domain.masking import mask_text
from retryledger.domain.text import printable
from retryledger.domain.time import iso

logger = logging.getLogger("retryledger")

Level = Literal["info", "warning", "error"]
Fields = dict[str, object]

_LEVELS = {"info": logging.INFO, "warning": logging.WARNING, "error": logging.ERROR}
_is_bare = re.compile(r"[!#-\[\]-~]+").fullmatch
_is_plain = re.compile(r"[ !#-\[\]-~]+").fullmatch


class LogLine(Fields):
    """The fields of a record. As its message, they print as key=value only if anyone looks."""

    def __str__(self) -> str:
        return _text(self)


def log(
    level: Level,
    component: str,
    stage: str,
    *,
    job: str | None = None,
    decision: str,
    reason: str = "",
    error: BaseException | None = None,
    **more: object,
) -> None:
    """With `error`, the record carries its traceback."""
    if logger.isEnabledFor(_LEVELS[level]):
        reason = mask_text(reason)
        line = LogLine(component=component, stage=stage, job=job, decision=decision, reason=reason)
        line.update(more)
        logger.handle(_record(level, line, error))


def log_lines(lines: Iterable[tuple[Level, LogLine]]) -> None:
    """For fields that are masked already, as those of events are."""
    wanted = [level for level, number in _LEVELS.items() if logger.isEnabledFor(number)]
    for record in [_record(level, line) for level, line in lines if level in wanted]:
        logger.handle(record)


def _record(level: Level, line: LogLine, error: BaseException | None = None) -> logging.LogRecord:
    """`logger.log` would only add a search of the stack for this very line."""
    trace = (type(error), error, error.__traceback__) if error else None
    record = logger.makeRecord(logger.name, _LEVELS[level], __file__, 0, line, (), trace)
    record.retryledger = line
    return record


class LogFormatter(logging.Formatter):
    """One line for each record: key=value text, or the JSON that `replay` reads.

    A traceback follows on lines of its own in text, and is the field `traceback` in JSON.
    """

    def __init__(self, *, json: bool = False) -> None:
        super().__init__()
        self._json = json

    def format(self, record: logging.LogRecord) -> str:
        line: Fields = {
            "time": _time(int(record.created * 1000)),
            "level": record.levelname.lower(),
            "logger": record.name,
        }
        line |= getattr(record, "retryledger", None) or {"reason": mask_text(record.getMessage())}
        if not (record.exc_info and record.exc_info[1]):
            return self._line(line)
        trace = mask_text("".join(traceback.format_exception(record.exc_info[1])))
        if self._json:
            return self._line(line | {"traceback": trace})
        # Indented, so that no text in an error's message can pass for a record.
        return "\n  ".join([self._line(line), *map(printable, trace.splitlines())])

    def _line(self, fields: Fields) -> str:
        return json.dumps(fields) if self._json else _text(fields)


@lru_cache(maxsize=1)  # a busy worker writes many lines a millisecond
def _time(milliseconds: int) -> str:
    return iso(datetime.fromtimestamp(milliseconds / 1000, UTC))


def _text(fields: Fields) -> str:
    texts = ["" if value is None else str(value) for value in fields.values()]
    return "".join(map(_pair, fields, texts))[1:]


@lru_cache(maxsize=1024)  # most of a line is the same as in the line before
def _pair(name: str, text: str) -> str:
    if _is_bare(text):
        return f" {name}={text}"
    if _is_plain(text):
        return f' {name}="{text}"'
    return text and f" {name}={printable(json.dumps(text, ensure_ascii=False))}"
