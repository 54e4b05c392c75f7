"""The one log format: component, stage, job, decision and reason, on the `retryledger` logger."""

import json
import logging
import re
from datetime import UTC, datetime
from typing import Literal

from retryledger.domain.text import printable
from retryledger.domain.time import iso

logger = logging.getLogger("retryledger")

_LEVELS = {"info": logging.INFO, "warning": logging.WARNING, "error": logging.ERROR}
_BARE = re.compile(r"[!#-\[\]-~]+")


class _Line(dict[str, object]):
    """The fields of a record. As its message, they print as key=value only if anyone looks."""

    def __str__(self) -> str:
        pairs = ((name, str(value)) for name, value in self.items() if value not in (None, ""))
        return " ".join(f"{name}={_quoted(text)}" for name, text in pairs)


def log(
    level: Literal["info", "warning", "error"],
    component: str,
    stage: str,
    *,
    job: str | None = None,
    decision: str,
    reason: str = "",
    **more: object,
) -> None:
    if logger.isEnabledFor(_LEVELS[level]):
        line = _Line(component=component, stage=stage, job=job, decision=decision, reason=reason)
        line.update(more)
        logger.log(_LEVELS[level], line, extra={"retryledger": line})


class LogFormatter(logging.Formatter):
    """One line for each record: key=value text, or the JSON that `replay` reads."""

    def __init__(self, *, json: bool = False) -> None:
        super().__init__()
        self._json = json

    def format(self, record: logging.LogRecord) -> str:
        line = _Line(
            time=iso(datetime.fromtimestamp(record.created, UTC)),
            level=record.levelname.lower(),
            logger=record.name,
        )
        line.update(getattr(record, "retryledger", None) or {"reason": record.getMessage()})
        return json.dumps(line) if self._json else str(line)


def _quoted(text: str) -> str:
    return text if _BARE.fullmatch(text) else printable(json.dumps(text, ensure_ascii=False))
