"""The guard of HTTP clients: what a hook hands each real request to."""

import json
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import urljoin

from retryledger.adapters.clients import replies, stacks
from retryledger.adapters.clients.exchange import Copy, Exchange, Outer
from retryledger.domain.commands.guard import counts_against, named_wait
from retryledger.domain.guard import Aims, keyed_id, request_id
from retryledger.domain.outcomes import Reply
from retryledger.domain.replies import REDIRECTS, drops_request, reply_to
from retryledger.guarding import waiting
from retryledger.guarding.call import Call, Held
from retryledger.guarding.checker import Checker
from retryledger.services.limiter import Limiter

Key = str | int | Callable[..., Any] | None

_LARGEST_COPY = 32_768
_MOST_HOSTS = 10_000
_OF_ONE_RESPONSE = ("date", "set-cookie", "retry-after", "retry-after-ms")
_SDK = "x-stainless-retry-count"


class _Request:
    __slots__ = ("_call", "_exchange", "_with_body")

    def __init__(self, call: Call, exchange: Exchange, with_body: bool) -> None:
        self._call = call
        self._exchange = exchange
        self._with_body = with_body

    def id(self) -> str | None:
        call, exchange = self._call, self._exchange
        if (body := exchange.body() if self._with_body else b"") is None:
            return None
        headers = exchange.headers()
        if not self._with_body:
            headers = [pair for pair in headers if not pair[0].lower().startswith("content-")]
        return request_id(call.kind, exchange.method, call.url, headers, body)

    def aims(self) -> Aims:
        call = self._call
        if call.key:
            return Aims(call.id, call.id, call.id)
        return Aims.of(call.method, call.url, self._exchange.body())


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
        self._with_body = not settings.coalesce
        self._limited: dict[str, bool] = {}

    def send(self, exchange: Exchange) -> Any:
        checker = self._checker
        if (call := self._call(exchange)) is None:
            return exchange.send()
        request = _Request(call, exchange, self._with_body)
        if waits := checker.before(call, request):
            waiting.run(waits)
            if checker.is_off():  # as a new process has only now heard
                return exchange.send()
            if (answer := self._unsent(call, request, exchange)) is not None:
                return answer
        mark = Outer() if Outer.is_wanted else None
        try:
            response = exchange.send()
            reply, redirect, wants_copy = self._read(call, request, exchange, response)
            if wants_copy:
                response = exchange.restore(response, copy := exchange.copy(response))
        except BaseException as error:
            if waits := checker.after(call, request, replies.of_error(error)):
                waiting.run(waits)
            raise
        finally:
            if mark:
                mark.is_over = True
        if waits := checker.after(call, request, reply, redirect):
            waiting.run(waits)
        if wants_copy:
            checker.keep(call, copy)
        return response

    async def send_async(self, exchange: Exchange) -> Any:
        checker = self._checker
        if (call := self._call(exchange)) is None:
            return await exchange.send()
        request = _Request(call, exchange, self._with_body)
        if waits := checker.before(call, request):
            await waiting.run_async(waits)
            if checker.is_off():
                return await exchange.send()
            if (answer := self._unsent(call, request, exchange)) is not None:
                return answer
        mark = Outer() if Outer.is_wanted else None
        try:
            response = await exchange.send()
            reply, redirect, wants_copy = self._read(call, request, exchange, response)
            if wants_copy:
                response = exchange.restore(response, copy := await exchange.copy(response))
        except BaseException as error:
            if waits := checker.after(call, request, replies.of_error(error)):
                await waiting.run_async(waits)
            raise
        finally:
            if mark:
                mark.is_over = True
        waits = checker.after(call, request, reply, redirect)
        if wants_copy:
            checker.keep(call, copy)
        if waits:
            try:
                await waiting.run_async(waits)
            except BaseException:  # cancelled, and nobody else has the response to close
                if closing := exchange.discard(response):
                    await closing
                raise
        return response

    def _call(self, exchange: Exchange) -> Call | None:
        """None for a call that is none of this guard's business."""
        checker, kind, key = self._checker, self._kind, self._key
        if checker.is_off():
            return None
        try:
            site = stacks.site()
        except stacks.OwnSend:
            return None
        url = self._subject(exchange.url) if self._subject else exchange.url
        call = Call(kind, exchange.method, url, site, checker.policy, checker.recorder.time())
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

    def _read(
        self, call: Call, request: _Request, exchange: Exchange, response: Any
    ) -> tuple[Reply, tuple[str | None, str] | None, bool]:
        """The reply, the request that it redirects to, and whether a hold may need a copy of it."""
        checker, policy = self._checker, self._checker.policy
        status, headers = exchange.head(response)
        if status < 400 or status == 404:
            call.is_frequent, call.work = checker.repeats.note(call.url, request.id)
        if status < 400:
            redirect = _redirect(exchange, status, headers) if status in REDIRECTS else None
            return replies.healthy(status), redirect, False
        reply = reply_to(status, headers, checker.recorder.now(), policy)
        if call.is_jobless or not counts_against(reply, policy) or not _is_small(headers):
            return reply, None, False
        call.id = call.id or request.id()
        return reply, None, bool(named_wait(reply, policy)) or checker.nears_a_hold(call)

    def _unsent(self, call: Call, request: _Request, exchange: Exchange) -> Any:
        """Fail a call that may not go as it last failed, or return None if it is to go."""
        checker, refusal = self._checker, call.refusal
        if refusal is None or call.would_stop:
            return None
        held, last = checker.held(call), refusal.failure
        is_sdk = any(name.lower() == _SDK for name, _ in exchange.headers())
        answer: Any = held.not_due
        if last and last.status:
            sample = checker.sample(call)
            is_same = isinstance(sample, Copy) and sample.status == last.status
            copy = sample if isinstance(sample, Copy) and is_same else _made_up(last.status, held)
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
        checker.refuse(call, request)
        if isinstance(answer, Exception):
            raise answer
        return answer


def _redirect(
    exchange: Exchange, status: int, headers: Mapping[str, str]
) -> tuple[str | None, str] | None:
    method = "GET" if drops_request(exchange.method, status) else exchange.method
    try:
        return method, urljoin(exchange.url, headers.get("location") or "")
    except ValueError:
        return None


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
