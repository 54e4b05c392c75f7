"""The stand-in: a loopback HTTP server that plays a scenario and records what arrives."""

import hashlib
import json
import math
import re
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
_MOST_IDLE = 4  # threads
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
        self._lock = threading.Condition()
        self._open: set[socket.socket] = set()
        self._closed = False
        self._listener = socket.create_server((_ADDRESS, 0), backlog=1024)
        self.address: tuple[str, int] = self._listener.getsockname()
        self.url = f"http://{_ADDRESS}:{self.address[1]}/"
        self._idle = 0  # threads that wait for a connection

    def __enter__(self) -> Self:
        self._add_thread()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop_counting()
        with self._lock:
            self._closed, idle = True, self._idle
        for _thread in range(idle):  # closing a listener does not wake a thread that waits on it
            with suppress(OSError):
                socket.create_connection(self.address, 1).close()
        with self._lock:
            self._lock.wait_for(lambda: not self._idle, 1)
        self._listener.close()
        for connection in list(self._open):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    @property
    def full(self) -> bool:
        return len(self.arrivals) > self._most

    def stop_counting(self) -> None:
        with self._lock:
            self._most = -1

    def _add_thread(self) -> None:
        self._idle += 1
        threading.Thread(target=self._work, name="stand-in", daemon=True).start()

    def _work(self) -> None:
        """Serve one connection after another: starting a thread costs more than a request."""
        while accepted := self._accept():
            self._serve(*accepted)
            with self._lock:
                if self._closed or self._idle >= _MOST_IDLE:
                    return
                self._idle += 1

    def _accept(self) -> tuple[socket.socket, int] | None:
        """The next connection and its port, with another thread left waiting. None once closed."""
        connection = None
        while connection is None and not self._closed:
            try:
                connection, (_, port) = self._listener.accept()
            except OSError:  # out of descriptors, or the client gave up first
                threading.Event().wait(0.01)
        with self._lock:
            self._idle -= 1
            if connection and not self._closed:
                self._open.add(connection)
                if not self._idle:
                    self._add_thread()
                return connection, port
            self._lock.notify()
        if connection:
            connection.close()
        return None

    def _serve(self, connection: socket.socket, port: int) -> None:
        try:
            connection.settimeout(None)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            http = h11.Connection(h11.SERVER, max_incomplete_event_size=2**20)
            while self._exchange(http, connection, port):
                http.start_next_cycle()
        except h11.RemoteProtocolError:
            self.not_http += 1
        except (OSError, h11.LocalProtocolError):
            pass  # the client went away, or asked for something odd, such as a tunnel
        finally:
            self.hanging.discard(port)
            self._open.discard(connection)
            connection.close()

    def _exchange(self, http: h11.Connection, connection: socket.socket, port: int) -> bool:
        """Read one request and play its answer. Says whether the connection stays open."""
        request, digest = None, hashlib.blake2b(digest_size=8)
        while not isinstance(event := http.next_event(), h11.EndOfMessage):
            if isinstance(event, h11.Request):
                request = event
            elif isinstance(event, h11.Data):
                digest.update(event.data)
            elif event is h11.NEED_DATA:
                if http.they_are_waiting_for_100_continue:
                    connection.sendall(
                        http.send(h11.InformationalResponse(status_code=100, headers=[]))
                    )
                http.receive_data(connection.recv(65_536))
            else:
                return False
        assert request
        answer = self._count(request, digest.hexdigest())
        play = "hang" if answer is None else _play(answer)
        if play == "hang":
            self.hanging.add(port)
            while connection.recv(65_536):
                pass
        if answer is None or isinstance(play, str):
            return False
        headers, body = _reply(answer, play)
        head = h11.Response(status_code=play, headers=headers, reason=responses.get(play, ""))
        data = http.send(head)
        if body and request.method != b"HEAD":
            data += http.send(h11.Data(body))
        connection.sendall(data + http.send(h11.EndOfMessage()))
        return http.our_state is h11.DONE

    def _count(self, request: h11.Request, payload: str) -> Answer | None:
        path = storable(request.target.decode("latin-1"))
        with self._lock:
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
                    path=path,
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
