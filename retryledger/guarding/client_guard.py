"""The guard of one HTTP client: what its hook calls around each real request."""

from collections.abc import Callable
from typing import Any

from retryledger.adapters.clients.checkpoint import Outgoing
from retryledger.adapters.clients.identity import identify
from retryledger.domain.guard import keyed_id
from retryledger.domain.outcomes import Reply
from retryledger.guarding import waiting
from retryledger.guarding.call import Call
from retryledger.guarding.checker import Checker
from retryledger.services.host_limits import is_paced

Key = str | int | Callable[..., Any] | None
# A Call waits in memory to be stored, so it must not hold the request and its body.
_Entered = tuple[Call, Outgoing]


class ClientGuard:
    """owner: whatever has to stay alive for as long as the client is used."""

    def __init__(self, checker: Checker, kind: str, key: Key, owner: object) -> None:
        self._checker = checker
        self._kind = kind
        self._key = key
        self._owner = owner
        config = checker.recorder.config
        settings = config.kind(kind)
        folds_urls = settings.drop_query or settings.drop_params or settings.fold_slash
        self._subject = settings.subject if folds_urls else None
        self._with_body = not settings.coalesce
        self._has_host_limits = bool(config.hosts)

    def enter(self, request: Outgoing) -> _Entered:
        call = self._call(request)
        if waits := self._checker.before(call):
            waiting.run(waits)
        return call, request

    def leave(self, entered: _Entered, reply: Reply) -> None:
        if waits := self._after(entered, reply):
            waiting.run(waits)

    async def enter_async(self, request: Outgoing) -> _Entered:
        call = self._call(request)
        if waits := self._checker.before(call):
            await waiting.run_async(waits)
        return call, request

    async def leave_async(self, entered: _Entered, reply: Reply) -> None:
        if waits := self._after(entered, reply):
            await waiting.run_async(waits)

    def _after(self, entered: _Entered, reply: Reply) -> waiting.Waits | None:
        call, request = entered
        return self._checker.after(call, self._checker.challenges.judge(call, request, reply))

    def _call(self, request: Outgoing) -> Call:
        kind, checker, key = self._kind, self._checker, self._key
        url = self._subject(request.url) if self._subject else request.url
        id, is_sdk_retry = identify(kind, url, request, with_body=self._with_body)
        if key is not None:
            given = key(request.original) if callable(key) else key
            key = None if given is None else str(given)
        return Call(
            id if key is None else keyed_id(kind, key),
            kind,
            request.method,
            url,
            key,
            checker.policy,
            checker.recorder.time(),
            key is not None or request.body is not None,  # a stream is known only by its length
            self._has_host_limits and is_paced(checker.recorder.config, url),
            is_sdk_retry,
        )
