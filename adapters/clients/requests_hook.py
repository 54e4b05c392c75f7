"""requests: it tells urllib3's hook whose request this is, and tells the program of a hold."""

import sys
from collections.abc import Mapping
from functools import partial, wraps
from types import ModuleType
from typing import Any

from retryledger.adapters.clients.intercepted import (
    Checkpoint,
    Copy,
    Intercepted,
    Send,
    error_class,
)
from retryledger.adapters.clients.urllib3_hook import Sending, sending, wrap_pools
from retryledger.adapters.clients.urllib_hook import parsed


def install(session: Any, library: ModuleType, checkpoint: Checkpoint) -> None:
    """An adapter that is mounted later is guarded too."""
    wrap_pools(sys.modules["urllib3"])
    session.get_adapter = lambda url: GuardedAdapter(
        type(session).get_adapter(session, url), library, checkpoint
    )


def install_everywhere(library: ModuleType, checkpoint: Checkpoint) -> None:
    unguarded = library.adapters.HTTPAdapter.send

    @wraps(unguarded)
    def guarded(self: Any, request: Any, *args: Any, **options: Any) -> Any:
        send, above = partial(unguarded, self, request, *args, **options), sending.get()
        has_own_guard = above and above.request is request
        return send() if has_own_guard else _through_pool(Sending(checkpoint, request), send)

    library.adapters.HTTPAdapter.send = guarded


class GuardedAdapter:
    def __init__(self, adapter: Any, library: ModuleType, checkpoint: Checkpoint) -> None:
        vars(self).update(_adapter=adapter, _library=library, _checkpoint=checkpoint)

    def send(self, request: Any, *args: Any, **options: Any) -> Any:
        send = partial(self._adapter.send, request, *args, **options)
        if hasattr(self._adapter, "poolmanager"):
            response = _through_pool(Sending(self._checkpoint, request), send)
        else:
            response = self._checkpoint.send(_OwnAdapter(self._library, request, send))
        response.connection = self  # digest authentication sends its second request through this
        return response

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_adapter"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._adapter, name, value)


def _through_pool(request: Sending, send: Send) -> Any:
    """Put back what the program should learn of a hold, and urllib3 should not or would lose."""
    token = sending.set(request)
    try:
        response = send()
    except Exception as error:
        if request.latest and (held := request.latest.held):
            raise held.as_error(error) from None
        raise
    finally:
        sending.reset(token)
    if request.latest and (held := request.latest.held):
        response.headers.setdefault("Retry-After", held.retry_after)
    return response


class _OwnAdapter(Intercepted):
    """An adapter that does not send through urllib3."""

    def head(self, response: Any) -> tuple[int, Mapping[str, str]]:
        return response.status_code, response.headers

    def copy(self, response: Any) -> Copy:
        body = response.content or b""
        return Copy.of(response.status_code, response.headers.items(), body, decoded=True)

    def response(self, copy: Copy) -> Any:
        raw = parsed(copy, self.method)
        made = sys.modules["urllib3"].HTTPResponse(
            raw, copy.headers, copy.status, preload_content=False, original_response=raw
        )
        return self.library.adapters.HTTPAdapter().build_response(self.request, made)

    def error(self, name: str, message: str) -> Any:
        found = error_class(name, self.library.RequestException, self.library)
        return found and found(message, request=self.request)
