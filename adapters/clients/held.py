"""How a call that was not sent fails: as it last failed, which its program evidently handles."""

import json
import math
from functools import cache
from typing import Any, NamedTuple

from retryledger.adapters.clients.intercepted import Copy, Intercepted
from retryledger.domain.errors import NotDue
from retryledger.domain.outcomes import Reply

_OF_ONE_RESPONSE = ("date", "set-cookie", "retry-after", "retry-after-ms")
# The openai and anthropic SDKs send this header.
_SDK = "x-stainless-retry-count"


class Held(NamedTuple):
    not_due: NotDue
    seconds: float
    last: Reply | None
    """The request's last failure. There is none if a limit that the user set has refused it."""
    sample: object
    """That failure's response or error, if this process has it."""

    @property
    def retry_after(self) -> str:
        return str(max(1, math.ceil(self.seconds)))

    def answer(self, intercepted: Intercepted) -> Any:
        """A response or an error for the client. None if the last error cannot be made again."""
        is_sdk, last = any(name.lower() == _SDK for name, _ in intercepted.headers()), self.last
        if last and last.status:
            # A Retry-After that the server never sent would put such a client to sleep.
            tells_when = last.retry_after is not None or not (
                is_sdk or intercepted.obeys_retry_after
            )
            return intercepted.response(self._copy(last.status, tells_when))
        if last:
            error = intercepted.error(last.detail, str(self.not_due))
            return error and self.as_error(error)
        if is_sdk:  # these retry after any exception, but not after this reply
            return intercepted.response(self._copy(429, True, ("X-Should-Retry", "false")))
        return self.not_due

    def as_error(self, error: Exception) -> Exception:
        """The same error, which is now a NotDue too."""
        # urllib's errors have a `reason` of their own, which programs look at.
        return _also_not_due(type(error), error.args, vars(self.not_due) | vars(error))

    def _copy(self, status: int, tells_when: bool, *more: tuple[str, str]) -> Copy:
        copy = self.sample
        if not (self.last and isinstance(copy, Copy) and copy.status == status):
            why = str(self.not_due)
            error = {"type": "retryledger", "code": "retryledger_not_due", "message": why}
            body = json.dumps({"type": "error", "error": error}).encode()
            copy = Copy.of(status, [("Content-Type", "application/json")], body)
        headers = [pair for pair in copy.headers if pair[0].lower() not in _OF_ONE_RESPONSE]
        headers += ("X-Retryledger-Refused", self.not_due.reason), *more
        if tells_when:
            headers.append(("Retry-After", self.retry_after))
        return copy._replace(headers=headers)


def without_traceback(error: Exception) -> Exception:
    """A copy that can be kept, since it holds none of the program's frames."""
    return _made(type(error), error.args, vars(error))


def _also_not_due(own: Any, args: tuple[Any, ...], fields: dict[str, Any]) -> Exception:
    return _made(_with_not_due(own), args, fields)


def _made(kind: type[Exception], args: tuple[Any, ...], fields: dict[str, Any]) -> Exception:
    """This goes round the constructor, whose arguments may be any."""
    error = kind.__new__(kind, *args)
    if isinstance(error, OSError):
        OSError.__init__(error, *args)
    error.args = args
    vars(error).update(fields)
    return error


@cache
def _with_not_due(own: Any) -> Any:
    if issubclass(own, NotDue):
        return own
    members = {
        "__module__": own.__module__,
        "__init__": own.__init__,
        "__str__": own.__str__,
        "__reduce__": lambda self: (_also_not_due, (own, self.args, vars(self))),
    }
    return type(own.__name__, (NotDue,) if own is Exception else (own, NotDue), members)
