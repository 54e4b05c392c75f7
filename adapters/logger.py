"""The one log format: component, stage, job, decision and reason, on the `retryledger` logger."""

import json
import logging
import re
import time
import traceback
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import lru_cache
from typing import Literal, TextIO

from retryledger.domain.text import printable
from retryledger.domain.time import iso
from retryledger.domain.urls import mask_text

logger = logging.getLogger("retryledger")

Level = Literal["info", "warning", "error"]
Fields = dict[str, object]

_LEVELS = {"info": logging.INFO, "warning": logging.WARNING, "error": logging.ERROR}
_is_bare = re.compile(r"[!#-\[\]-~]+").fullmatch
_is_plain = re.compile(r"[ !#-\[\]-~]+").fullmatch


class _Line(Fields):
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
        line = _Line(component=component, stage=stage, job=job, decision=decision, reason=reason)
        line.update(more)
        logger.log(_LEVELS[level], line, exc_info=error, extra={"retryledger": line})


def log_all(lines: Sequence[tuple[Level, Fields]]) -> None:
    """Many records, each with the fields that `log` takes."""
    handler = _sole_handler()
    # Error trackers watch the logging module itself, so all that is not routine goes through it.
    if handler and all(level == "info" for level, _ in lines):
        if lines and logger.isEnabledFor(logging.INFO):
            handler.write_info([fields for _, fields in lines])
        return
    for level, fields in lines:
        line = _Line(fields)
        logger.log(_LEVELS[level], line, extra={"retryledger": line})


class LogFormatter(logging.Formatter):
    """One line for each record: key=value text, or the JSON that `replay` reads.

    A traceback follows on lines of its own in text, and is the field `traceback` in JSON.
    """

    def __init__(self, *, json: bool = False) -> None:
        super().__init__()
        self._json = json

    def format(self, record: logging.LogRecord) -> str:
        line = _head(record.created, record.levelname.lower(), record.name)
        line.update(getattr(record, "retryledger", None) or {"reason": record.getMessage()})
        if not (record.exc_info and record.exc_info[1]):
            return self.line(line)
        trace = mask_text("".join(traceback.format_exception(record.exc_info[1])))
        if self._json:
            return self.line(line | {"traceback": trace})
        # Indented, so that no text in an error's message can pass for a record.
        return "\n  ".join([self.line(line), *map(printable, trace.splitlines())])

    def line(self, fields: Fields) -> str:
        return json.dumps(fields) if self._json else _text(fields)


class LogHandler(logging.StreamHandler[TextIO]):
    """The command's handler, for standard error. It can take a batch's lines in one write.

    A record and a write for each line would cost a busy worker a fifth of its time.
    """

    def __init__(self, *, json: bool) -> None:
        super().__init__()
        self._formatter = self.formatter = LogFormatter(json=json)

    def write_info(self, lines: Sequence[Fields]) -> None:
        head, line = _head(time.time(), "info", logger.name), self._formatter.line
        text = "\n".join([line(head | fields) for fields in lines])
        self.acquire()
        try:
            self.stream.write(f"{text}\n")
            self.stream.flush()
        except (OSError, ValueError):
            pass  # as in the logging module, a full disk or a closed pipe loses only the log
        finally:
            self.release()


def _sole_handler() -> LogHandler | None:
    """Our handler, unless the application has added handlers or filters of its own."""
    handlers = logging.root.handlers
    if len(handlers) != 1 or logger.handlers or logger.filters or not logger.propagate:
        return None
    return handlers[0] if isinstance(handlers[0], LogHandler) else None


def _head(created: float, level: str, name: str) -> Fields:
    return {"time": iso(datetime.fromtimestamp(created, UTC)), "level": level, "logger": name}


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
