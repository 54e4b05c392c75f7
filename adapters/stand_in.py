"""The stand-in: a loopback HTTP server that plays a scenario and records what arrives."""

import hashlib
import json
import math
import re
import selectors
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from email.utils import formatdate
from http.client import responses
from typing import Literal, NamedTuple, Self

import h11

from retryledger.domain.outcomes import SUCCESSES, Outcome
from retryledger.domain.simulation.scenario import Answer, Scenario, Server
from retryledger.domain.text import storable

_ADDRESS = "127.0.0.1"
_LOOK_FOR_THE_END = 0.02  # seconds
_STATUSES = {
    Outcome.OK: 200,
    Outcome.DEGRADED: 200,
    Outcome.UNKNOWN: 200,
    Outcome.PENDING: 202,
    Outcome.PARSING: 200,
    Outcome.HTTP_429: 429,
    Outcome.HTTP_4XX: 404,
    Outcome.HTTP_5XX: 503,
    Outcome.AUTHENTICATION: 401,
    Outcome.BLOCKED: 403,
}
# nginx logs these for a request that got no reply.
_NEVER_SENT: dict[int | None, Literal["drop", "hang"]] = {444: "drop", 499: "hang"}


class Arrival(NamedTuple):
    """One request, and what the stand-in did with it."""

    at: float
    """Seconds from the first request."""
    method: str
    path: str
    outcome: Outcome
    status: int | None
    """None if the request was left hanging, or its connection was dropped."""
    retry_after: float | None
    payload: str
    """A digest of the request's body."""
    attempt: int | None
    """Counted from 1, if the client says so in a header, as the OpenAI and AWS SDKs do."""


class _Caller:
    """One client's connection."""

    def __init__(self, connection: socket.socket, port: int) -> None:
        self.connection, self.port = connection, port
        self.http = h11.Connection(h11.SERVER, max_incomplete_event_size=2**20)
        self.request: h11.Request | None = None
        self.body = hashlib.blake2b(digest_size=8)
        self.unsent = b""


class StandIn:
    """Answers every path and method alike. The scenario starts with the first request.

    After `most` requests and one more it is `full`, and leaves any others waiting, uncounted.
    """

    def __init__(self, scenario: Scenario, clock: Callable[[], float], most: int) -> None:
        self.arrivals: list[Arrival] = []
        self.started: float | None = None
        """The clock's reading at the first request."""
        self.hanging: set[int] = set()
        """The ports of the clients that will get no reply."""
        self.not_http = 0
        """Connections that sent something other than plain HTTP/1, such as TLS."""
        self._server, self._clock, self._most = Server(scenario), clock, most
        self._lock = threading.Lock()
        self._closed = False
        self._listener = socket.create_server((_ADDRESS, 0), backlog=1024)
        self._listener.setblocking(False)
        self.address: tuple[str, int] = self._listener.getsockname()
        self.url = f"http://{_ADDRESS}:{self.address[1]}/"
        self._sockets = selectors.DefaultSelector()
        self._sockets.register(self._listener, selectors.EVENT_READ)
        self._ready = self._sockets.select  # taken now, since a run patches it for the client
        self._thread = threading.Thread(target=self._serve, name="stand-in", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed = True
        self._thread.join()
        with self._lock:
            for key in list(self._sockets.get_map().values()):
                self._sockets.unregister(key.fileobj)
                (key.data.connection if key.data else self._listener).close()
            self._sockets.close()

    @property
    def full(self) -> bool:
        return len(self.arrivals) > self._most

    @property
    def connections(self) -> int:
        return len(self._sockets.get_map() or ()) - 1

    def stop_counting(self) -> None:
        with self._lock:
            self._most = -1

    def catch_up(self) -> None:
        """Play the answer to all that has arrived. No reply is then still to come."""
        with self._lock:
            while not self._closed and sum(self._turn(key.data) for key, _ in self._ready(0)):
                pass

    def _serve(self) -> None:
        while not self._closed:
            if self._ready(_LOOK_FOR_THE_END):
                self.catch_up()

    def _turn(self, caller: _Caller | None) -> bool:
        """Serve a socket that is ready, and say whether that got anywhere."""
        if caller is None:
            return self._accept()
        try:
            stays = self._exchange(caller)
        except h11.RemoteProtocolError:
            self.not_http += 1
            stays = False
        except (OSError, h11.LocalProtocolError):  # it went away, or asked for a tunnel
            stays = False
        if stays:
            wanted = selectors.EVENT_WRITE if caller.unsent else selectors.EVENT_READ
            self._sockets.modify(caller.connection, wanted, caller)
        else:
            self.hanging.discard(caller.port)
            self._sockets.unregister(caller.connection)
            caller.connection.close()
        return True

    def _accept(self) -> bool:
        try:
            connection, (_, port) = self._listener.accept()
            connection.setblocking(False)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        except OSError:  # out of descriptors, or the client gave up first
            return False
        self._sockets.register(connection, selectors.EVENT_READ, _Caller(connection, port))
        return True

    def _exchange(self, caller: _Caller) -> bool:
        """Read what has come, and send what is owed. Says whether the connection stays open."""
        if not caller.unsent:
            data = caller.connection.recv(65_536)
            if not data or caller.port in self.hanging:
                return bool(data)
            caller.http.receive_data(data)
            if not self._read(caller):
                return False
        if caller.unsent:
            with suppress(BlockingIOError):
                caller.unsent = caller.unsent[caller.connection.send(caller.unsent) :]
        return bool(caller.unsent) or caller.http.our_state is not h11.MUST_CLOSE

    def _read(self, caller: _Caller) -> bool:
        http = caller.http
        while isinstance(event := http.next_event(), h11.Event):
            if isinstance(event, h11.Request):
                caller.request, caller.body = event, hashlib.blake2b(digest_size=8)
            elif isinstance(event, h11.Data):
                caller.body.update(event.data)
            elif not self._answer(caller):
                return False
            elif http.our_state is h11.DONE:
                http.start_next_cycle()
        if http.they_are_waiting_for_100_continue:
            caller.unsent += http.send(h11.InformationalResponse(status_code=100, headers=[]))
        return True

    def _answer(self, caller: _Caller) -> bool:
        """False if the answer is to drop the connection."""
        http, request = caller.http, caller.request
        assert request
        answer = self._count(request, caller.body.hexdigest())
        play = "hang" if answer is None else _play(answer)
        if play == "hang":
            self.hanging.add(caller.port)
        if answer is None or isinstance(play, str):
            return play == "hang"
        headers, body = _reply(answer, play)
        head = h11.Response(status_code=play, headers=headers, reason=responses.get(play, ""))
        caller.unsent += http.send(head)
        if body and request.method != b"HEAD":
            caller.unsent += http.send(h11.Data(body))
        caller.unsent += http.send(h11.EndOfMessage())
        return True

    def _count(self, request: h11.Request, payload: str) -> Answer | None:
        if self.full:
            return None
        now = self._clock()
        if self.started is None:
            self.started = now
        at = now - self.started
        answer = self._server.answer(len(self.arrivals), at)
        play = _play(answer)
        status = None if isinstance(play, str) else play
        self.arrivals.append(
            Arrival(
                at=at,
                method=request.method.decode(),
                path=storable(request.target.decode("latin-1")),
                outcome=answer.reply().outcome,
                status=status,
                retry_after=status and _retry_after(answer),
                payload=payload,
                attempt=_attempt(dict(request.headers)),
            )
        )
        return answer


def _play(answer: Answer) -> int | Literal["drop", "hang"]:
    """The status to send, or what to do instead."""
    status = answer.status or 0
    if answer.unsent:
        return "drop"
    if status in _NEVER_SENT:
        return _NEVER_SENT[status]
    # A log keeps no Location, and a redirect without one would be a failure to the client.
    redirect = status // 100 == 3 and status != 304 and "location" not in _headers(answer)
    if status >= 200 and not (redirect and answer.outcome in SUCCESSES):
        return status
    if answer.outcome in (Outcome.TIMEOUT, Outcome.CLAIM_EXPIRED):
        return "hang"
    return "drop" if answer.outcome == Outcome.CONNECTION else _STATUSES.get(answer.outcome, 500)


def _reply(answer: Answer, status: int) -> tuple[list[tuple[str, str]], bytes]:
    content = answer.body
    if content is None and answer.outcome == Outcome.PARSING:
        content = '{"cut": "sho'
    elif content is None:
        fine = answer.reply().outcome in SUCCESSES
        content = {"ok": True} if fine else {"ok": False, "error": {"message": answer.outcome}}
    text = content if isinstance(content, str) else json.dumps(content) + "\n"
    body = b"" if status in (204, 304) else text.encode(errors="replace")
    kind = {"{": "application/json", "[": "application/json", "<": "text/html; charset=utf-8"}
    headers = {
        "date": formatdate(usegmt=True),
        "content-type": kind.get(text.lstrip()[:1], "text/plain; charset=utf-8"),
        "content-length": str(len(body)),
    }
    if answer.retry_after is not None:
        headers["retry-after"] = str(math.ceil(answer.retry_after))
    if answer.should_retry is not None:
        headers["x-should-retry"] = json.dumps(answer.should_retry)
    return [(name.title(), value) for name, value in (headers | _headers(answer)).items()], body


def _headers(answer: Answer) -> dict[str, str]:
    return {name.lower(): value.strip() for name, value in (answer.headers or {}).items()}


def _retry_after(answer: Answer) -> float | None:
    written = _headers(answer).get("retry-after", "")
    return float(written) if re.fullmatch(r"\d{1,9}(\.\d+)?", written) else answer.retry_after


def _attempt(headers: dict[bytes, bytes]) -> int | None:
    if found := re.fullmatch(rb"\d{1,6}", headers.get(b"x-stainless-retry-count", b"")):
        return int(found[0]) + 1
    found = re.search(rb"attempt=(\d{1,6})\b", headers.get(b"amz-sdk-request", b""))
    return int(found[1]) if found else None
