"""The guard of HTTP clients: what a hook hands each real request to."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from typing import Any
from urllib.parse import urljoin

from retryledger.adapters.clients import replies, stacks
from retryledger.adapters.clients.intercepted import Intercepted
from retryledger.domain.guard import keyed_id
from retryledger.domain.outcomes import Outcome, Reply
from retryledger.domain.replies import REDIRECTS, drops_request, meaning, reply_to
from retryledger.guarding import waiting
from retryledger.guarding.call import Call
from retryledger.guarding.checker import Checker, Failing

Key = str | int | Callable[..., Any] | None

_LARGEST_COPY = 32_768
_latest: ContextVar[Call | None] = ContextVar("retryledger_call", default=None)
"""That of a client's own guard. While it is out, the guard beneath must not count it again."""


class ClientGuard:
    """owner: whatever has to stay alive for as long as the client is used."""

    everywhere: "ClientGuard | None" = None
    """The guard of the whole process, which lies beneath those of single clients."""

    def __init__(self, checker: Checker, key: Key, owner: object) -> None:
        self._checker = checker
        self._key = key
        self._owner = owner
        settings, policy = checker.recorder.config.kind(checker.kind), checker.policy
        folds_urls = settings.drop_query or settings.drop_params or settings.fold_slash
        self._subject = settings.subject if folds_urls else None
        self._ignores_body = settings.coalesce
        self._plain_reply = cache(lambda code: Reply(outcome=meaning(code, policy), status=code))

    def send(self, intercepted: Intercepted) -> Any:
        checker, call = self._checker, self._call(intercepted)
        if call is None:
            return intercepted.send()
        if waits := checker.before(call):
            waiting.run(waits)
            if call.refusal and (answer := self._unsent(call, intercepted)) is not None:
                return answer
        if self.everywhere not in (None, self):
            _latest.set(call)
        try:
            response = intercepted.send()
        except BaseException as error:
            waiting.run(checker.after(call, replies.of_error(error)))
            raise
        status, headers = intercepted.head(response)
        waiting.run(checker.after(call, self._reply(call, status, headers)))
        if call.id and (failing := self._to_sample(call, headers)):
            failing.sample = copy = intercepted.copy(response)
            response = intercepted.restore(response, copy)
        return response

    async def send_async(self, intercepted: Intercepted) -> Any:
        checker, call = self._checker, self._call(intercepted)
        if call is None:
            return await intercepted.send()
        if waits := checker.before(call):
            await waiting.run_async(waits)
            if call.refusal and (answer := self._unsent(call, intercepted)) is not None:
                return answer
        if self.everywhere not in (None, self):
            _latest.set(call)
        try:
            response = await intercepted.send()
        except BaseException as error:
            await waiting.run_async(checker.after(call, replies.of_error(error)))
            raise
        status, headers = intercepted.head(response)
        try:
            if waits := checker.after(call, self._reply(call, status, headers)):
                await waiting.run_async(waits)
        except BaseException:  # cancelled, and nobody else has the response to close
            await intercepted.discard(response)
            raise
        if call.id and (failing := self._to_sample(call, headers)):
            failing.sample = copy = await intercepted.copy(response)
            response = intercepted.restore(response, copy)
        return response

    def _call(self, intercepted: Intercepted) -> Call | None:
        """None for a call that is none of this guard's business."""
        # A task that is born during a call inherits that call for good.
        if self is self.everywhere and (above := _latest.get()) and above.intercepted:
            return None
        url = self._subject(intercepted.url) if self._subject else intercepted.url
        call, key = self._checker.begin(intercepted.method, url), self._key
        if call is None or call.site is stacks.OUR_WORKER:
            return None
        call.intercepted, call.ignores_body = intercepted, self._ignores_body
        if (given := key(intercepted.request) if callable(key) else key) is not None:
            call.id = call.key = keyed_id(call.kind, str(given))
        return call

    def _reply(self, call: Call, status: int, headers: Mapping[str, str]) -> Reply:
        reply = self._plain_reply(status)
        if reply.outcome is not Outcome.OK:
            return reply_to(status, headers, self._checker.recorder.now(), call.policy)
        if status in REDIRECTS:
            method = "GET" if drops_request(call.method or "", status) else call.method
            with suppress(ValueError):
                call.redirect = method, urljoin(call.url, headers.get("location") or "")
        return reply

    def _to_sample(self, call: Call, headers: Mapping[str, str]) -> Failing | None:
        """Where to keep a copy of the response, if a hold may need one."""
        failing = self._checker.failing.get(call.id)
        return failing if failing and failing.may_be_held and _is_small(headers) else None

    def _unsent(self, call: Call, intercepted: Intercepted) -> Any:
        """Fail a call that may not go, or return None if it is to go after all."""
        held = self._checker.held(call)
        answer = held.answer(intercepted)
        if answer is None:  # any other error would be new to the program
            call.refusal = None
            return None
        intercepted.held = held
        self._checker.refuse(call)
        if isinstance(answer, Exception):
            raise answer
        return answer


def _is_small(headers: Mapping[str, str]) -> bool:
    """Whether the body can be read at once. An error in JSON or XML is never a long stream."""
    length, kind = headers.get("content-length") or "", headers.get("content-type") or ""
    if length.isdecimal():
        return int(length) <= _LARGEST_COPY
    return kind.partition(";")[0].endswith(("/json", "+json", "/xml"))
