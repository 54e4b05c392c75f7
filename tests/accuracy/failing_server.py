"""A loopback server that fails on cue, and keeps an access log as nginx would."""

import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HANG = 499  # what nginx logs when the client stops waiting

_COMPLETION = (
    b'{"id":"1","object":"chat.completion","created":1,"model":"m","choices":[{"index":0,'
    b'"finish_reason":"stop","message":{"role":"assistant","content":"hello"}}]}'
)


@dataclass(frozen=True)
class Cue:
    """Answer `status` to paths that hold `only`, from `start` to `end` seconds into the run."""

    status: int = 200
    start: float = 0
    end: float = float("inf")
    only: str = ""
    retry_after: int | None = None


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server, cue = self.server, self.server.cue
        with server.lock:
            server.began = server.began or time.monotonic()
            failing = cue.start <= time.monotonic() - server.began < cue.end
            status = cue.status if failing and cue.only in self.path else 200
            server.log.write(
                f"127.0.0.1 - - [{datetime.now(UTC):%d/%b/%Y:%H:%M:%S %z}] "
                f'"{self.requestline}" {status} {len(_COMPLETION)} "-" '
                f'"{self.headers.get("User-Agent", "-")}"\n'
            )
        if status == HANG:
            self.close_connection = True
            with suppress(OSError):
                self.rfile.read()
            return
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(_COMPLETION)))
        if status != 200 and cue.retry_after:
            self.send_header("Retry-After", str(cue.retry_after))
        self.end_headers()
        self.wfile.write(_COMPLETION)

    do_GET = do_POST = answer

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_):
        """A client that is stopped in the middle of a request is part of the test."""


@contextmanager
def serving(cue, log_path):
    """Yields the server's address."""
    with _Server(("127.0.0.1", 0), _Handler) as server, log_path.open("w") as log:
        server.cue, server.log, server.lock, server.began = cue, log, threading.Lock(), None
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
