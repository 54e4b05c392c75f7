"""requests: a wrapper around whichever adapter the session picks, and a watch on its Retry.

urllib3 retries inside the adapter. It calls `Retry.increment` when a try has failed and
`Retry.sleep` before the next, so those two mark where one real request ends and another begins.
"""

import copy
from contextvars import ContextVar
from functools import cache
from typing import Any

from retryledger.adapters.clients import bodies, replies
from retryledger.adapters.clients.checkpoint import Checkpoint, Outgoing
from retryledger.domain.outcomes import Reply


def install(session: Any, checkpoint: Checkpoint) -> None:
    # Chosen at each request, so that an adapter which is mounted later is guarded too.
    session.get_adapter = lambda url: GuardedAdapter(
        type(session).get_adapter(session, url), checkpoint
    )


class _Tries:
    """The real requests of one `send`."""

    def __init__(self, checkpoint: Checkpoint, request: Any) -> None:
        self.request = request
        self._checkpoint = checkpoint
        self._call: Any = None

    def begin(self) -> None:
        request = self.request
        body = bodies.of_value(request.body or b"")
        headers = [(_text(name), _text(value)) for name, value in request.headers.items()]
        self._call = self._checkpoint.enter(
            Outgoing(request.method, request.url, headers, body, request)
        )

    def end(self, reply: Reply) -> None:
        call, self._call = self._call, None
        if call is not None:
            self._checkpoint.leave(call, reply)


def _text(value: str | bytes) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else value


# An adapter may be shared with sessions that have no guard, so its Retry holds none itself.
_current: ContextVar[_Tries | None] = ContextVar("retryledger_tries", default=None)


class GuardedAdapter:
    _adapter: Any
    _checkpoint: Checkpoint

    def __init__(self, adapter: Any, checkpoint: Checkpoint) -> None:
        vars(self).update(_adapter=adapter, _checkpoint=checkpoint)

    def send(self, request: Any, *args: Any, **options: Any) -> Any:
        retry = getattr(self._adapter, "max_retries", None)
        if hasattr(retry, "increment") and not isinstance(retry, _Watched):
            watched: Any = copy.copy(retry)
            watched.__class__ = _watched(watched.__class__)
            self._adapter.max_retries = watched
        tries = _Tries(self._checkpoint, request)
        tries.begin()
        outer = _current.set(tries)
        try:
            response = self._adapter.send(request, *args, **options)
        except BaseException as error:
            tries.end(replies.of_error(error))
            raise
        finally:
            _current.reset(outer)
        tries.end(replies.of_response(response.status_code, response.headers, request.headers))
        response.connection = self  # digest authentication sends its second request through this
        return response

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_adapter"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._adapter, name, value)


class _Watched:
    """Mixed into the user's own Retry class, which urllib3 keeps from try to try."""

    def increment(
        self,
        method: str | None = None,
        url: str | None = None,
        response: Any = None,
        error: Exception | None = None,
        *args: Any,
        **options: Any,
    ) -> Any:
        if tries := _current.get():
            if error is not None:
                tries.end(replies.of_error(error))
            elif response is not None:
                sent = tries.request.headers
                tries.end(replies.of_response(response.status, response.headers, sent))
        retry: Any = super()
        return retry.increment(method, url, response, error, *args, **options)

    def sleep(self, *args: Any, **options: Any) -> None:
        retry: Any = super()
        retry.sleep(*args, **options)
        if tries := _current.get():
            tries.begin()

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled session leaves its guard behind."""
        return object.__new__, (type(self).__bases__[1],), vars(self)


@cache
def _watched(retry_class: type) -> type:
    return type(retry_class.__name__, (_Watched, retry_class), {})
