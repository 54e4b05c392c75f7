"""The guard of one HTTP client: what its hook calls around each real request."""

from collections.abc import Callable
from typing import Any

from retryledger.adapters.clients.checkpoint import Outgoing
from retryledger.adapters.clients.identity import identify
from retryledger.domain.guard import Subject, keyed_id
from retryledger.domain.outcomes import Reply
from retryledger.guarding import waiting
from retryledger.guarding.call import Call
from retryledger.guarding.checker import Checker
from retryledger.services.host_limits import is_paced

Key = str | int | Callable[..., Any] | None


class ClientGuard:
    """owner: whatever has to stay alive for as long as the client is used."""

    def __init__(self, checker: Checker, kind: str, key: Key, owner: object) -> None:
        self._checker = checker
        self._kind = kind
        self._key = key
        self._owner = owner
        self._config = config = checker.recorder.config
        self._settings = settings = config.kind(kind)
        self._folds_urls = bool(settings.drop_query or settings.drop_params or settings.fold_slash)

    def enter(self, request: Outgoing) -> Call:
        call = self._call(request)
        if waits := self._checker.before(call):
            waiting.run(waits)
        return call

    def leave(self, call: Call, reply: Reply) -> None:
        if waits := self._checker.after(call, reply):
            waiting.run(waits)

    async def enter_async(self, request: Outgoing) -> Call:
        call = self._call(request)
        if waits := self._checker.before(call):
            await waiting.run_async(waits)
        return call

    async def leave_async(self, call: Call, reply: Reply) -> None:
        if waits := self._checker.after(call, reply):
            await waiting.run_async(waits)

    def _call(self, request: Outgoing) -> Call:
        kind, checker = self._kind, self._checker
        url = self._settings.subject(request.url) if self._folds_urls else request.url
        found = identify(kind, url, request, with_body=not self._settings.coalesce)
        given = self._key(request.original) if callable(self._key) else self._key
        key = None if given is None else str(given)
        id = found.digest if key is None else keyed_id(kind, key)
        return Call(
            Subject(id, kind, request.method, url, key),
            checker.policy,
            checker.recorder.now(),
            found.is_exact or key is not None,
            bool(self._config.hosts) and is_paced(self._config, url),
            found.is_sdk_retry,
        )
