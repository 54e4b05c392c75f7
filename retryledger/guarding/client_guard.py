"""The guard of HTTP clients: what a hook hands each real request to."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urljoin

from retryledger.adapters.clients import replies, stacks
from retryledger.adapters.clients.exchange import Copy, Exchange, Outer
from retryledger.domain.guard import keyed_id
from retryledger.domain.outcomes import Outcome, Reply
from retryledger.domain.replies import REDIRECTS, drops_request, meaning, reply_to
from retryledger.guarding import waiting
from retryledger.guarding.call import Call, Held
from retryledger.guarding.checker import Checker, Failing
from retryledger.services.limiter import Limiter

Key = str | int | Callable[..., Any] | None

_LARGEST_COPY = 32_768
_MOST_HOSTS = 10_000
_OF_ONE_RESPONSE = ("date", "set-cookie", "retry-after", "retry-after-ms")
_SDK = "x-stainless-retry-count"


class ClientGuard:
    """owner: whatever has to stay alive for as long as the client is used."""

    def __init__(self, checker: Checker, kind: str, key: Key, owner: object) -> None:
        self._checker = checker
        self._kind = kind
        self._key = key
        self._owner = owner
        settings = checker.recorder.config.kind(kind)
        folds_urls = settings.drop_query or settings.drop_params or settings.fold_slash
        self._subject = settings.subject if folds_urls else None
        self._ignores_body = settings.coalesce
        self._limited: dict[str, bool] = {}

    def send(self, exchange: Exchange) -> Any:
        checker, call = self._checker, self._call(exchange)
        if call and (waits := checker.before(call)):
            waiting.run(waits)
            if (answer := self._unsent(call, exchange)) is not None:
                return answer
        if call is None or (checker.is_off() and not call.stored):
            return exchange.send()
        try:
            with Outer():
                response = exchange.send()
        except BaseException as error:
            waiting.run(checker.after(call, replies.of_error(error)))
            raise
        status, headers = exchange.head(response)
        waiting.run(checker.after(call, self._reply(call, status, headers)))
        if failing := self._to_sample(call, headers):
            failing.sample = copy = exchange.copy(response)
            response = exchange.restore(response, copy)
        return response

    async def send_async(self, exchange: Exchange) -> Any:
        checker, call = self._checker, self._call(exchange)
        if call and (waits := checker.before(call)):
            await waiting.run_async(waits)
            if (answer := self._unsent(call, exchange)) is not None:
                return answer
        if call is None or (checker.is_off() and not call.stored):
            return await exchange.send()
        try:
            with Outer():
                response = await exchange.send()
        except BaseException as error:
            await waiting.run_async(checker.after(call, replies.of_error(error)))
            raise
        status, headers = exchange.head(response)
        try:
            if waits := checker.after(call, self._reply(call, status, headers)):
                await waiting.run_async(waits)
        except BaseException:  # cancelled, and nobody else has the response to close
            await exchange.discard(response)
            raise
        if failing := self._to_sample(call, headers):
            failing.sample = copy = await exchange.copy(response)
            response = exchange.restore(response, copy)
        return response

    def _call(self, exchange: Exchange) -> Call | None:
        """None for a call that is none of this guard's business."""
        checker, kind, key = self._checker, self._kind, self._key
        if checker.is_off() or (site := stacks.site()) == stacks.OUR_WORKER:
            return None
        url = self._subject(exchange.url) if self._subject else exchange.url
        call = Call(kind, exchange.method, url, site, checker.policy, checker.recorder.time())
        call.exchange, call.ignores_body = exchange, self._ignores_body
        if key is not None:
            given = key(exchange.original) if callable(key) else key
            if given is not None:
                call.id = call.key = keyed_id(kind, str(given))
        origin = url[: url.find("/", 8)]
        if (is_limited := self._limited.get(origin)) is None:
            if len(self._limited) >= _MOST_HOSTS:
                self._limited = {}
            is_limited = Limiter.applies(checker.recorder.config, kind, url, call.policy)
            self._limited[origin] = is_limited
        call.is_limited = is_limited
        return call

    def _reply(self, call: Call, status: int, headers: Mapping[str, str]) -> Reply:
        checker = self._checker
        call.is_frequent, call.work = checker.repeats.note(call.url, call.request_id)
        if meaning(status, checker.policy) is not Outcome.OK:
            return reply_to(status, headers, checker.recorder.now(), checker.policy)
        if status in REDIRECTS:
            method = "GET" if drops_request(call.method or "", status) else call.method
            with suppress(ValueError):
                call.redirect = method, urljoin(call.url, headers.get("location") or "")
        return replies.healthy(status)

    def _to_sample(self, call: Call, headers: Mapping[str, str]) -> Failing | None:
        """Where to keep a copy of the response, if a hold may need one."""
        failing = self._checker.failing.get(call.id)
        return failing if failing and failing.may_be_held and _is_small(headers) else None

    def _unsent(self, call: Call, exchange: Exchange) -> Any:
        """Fail a call that may not go as it last failed, or return None if it is to go."""
        checker, refusal = self._checker, call.refusal
        if refusal is None or not call.is_refused:
            return None
        held, last = checker.held(call), refusal.failure
        is_sdk = any(name.lower() == _SDK for name, _ in exchange.headers())
        answer: Any = held.not_due
        if last and last.status:
            copy = held.sample
            if not isinstance(copy, Copy) or copy.status != last.status:
                copy = _made_up(last.status, held)
            # A Retry-After that the server never sent would put such a client to sleep.
            tells = last.retry_after is not None or not (is_sdk or exchange.obeys_retry_after)
            answer = exchange.response(_marked(copy, held, tells))
        elif last:
            if (error := exchange.error(last.detail, str(held.not_due))) is None:
                call.refusal = None  # any other error would be new to the program
                return None
            answer = held.as_error(error)
        elif is_sdk:  # these SDKs retry after any exception, but not after this reply
            copy = _marked(_made_up(429, held), held, True)
            answer = exchange.response(
                copy._replace(headers=[*copy.headers, ("X-Should-Retry", "false")])
            )
        exchange.held = held
        checker.refuse(call)
        if isinstance(answer, Exception):
            raise answer
        return answer


def _is_small(headers: Mapping[str, str]) -> bool:
    """Whether the body can be read at once. An error in JSON or XML is never a long stream."""
    length, kind = headers.get("content-length") or "", headers.get("content-type") or ""
    if length.isdecimal():
        return int(length) <= _LARGEST_COPY
    return kind.partition(";")[0].endswith(("/json", "+json", "/xml"))


def _made_up(status: int, held: Held) -> Copy:
    error = {"type": "retryledger", "code": "retryledger_not_due", "message": str(held.not_due)}
    body = json.dumps({"type": "error", "error": error}).encode()
    return Copy.of(status, [("Content-Type", "application/json")], body)


def _marked(copy: Copy, held: Held, tells_when: bool) -> Copy:
    headers = [pair for pair in copy.headers if pair[0].lower() not in _OF_ONE_RESPONSE]
    headers.append(("X-Retryledger-Refused", held.not_due.reason))
    if tells_when:
        headers.append(("Retry-After", held.retry_after))
    return copy._replace(headers=headers)
