"""The memory that a worker needs when many large replies are in flight at once."""

import gzip
import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
from measuring import CLI, run, show
from servers import Postgres

REPLIES = 64
MEBIBYTES = 9


@contextmanager
def _serving(body: bytes, encoding: str) -> Iterator[str]:
    """No reply gets its last byte until every reply has all of its others: the worst case."""
    together = threading.Barrier(REPLIES)

    class Site(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.send_response(200)
            self.send_header("content-encoding", encoding)
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(memoryview(body)[:-1])
            together.wait(60)
            self.wfile.write(body[-1:])

        def log_message(self, format: str, *args: object) -> None:
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = REPLIES

    with Server(("127.0.0.1", 0), Site) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@contextmanager
def _sampling() -> Iterator[list[float]]:
    """The MiB of this process's descendants together, since a worker is two processes."""
    samples, done = [0.0], threading.Event()

    def sample() -> None:
        while not done.wait(0.01):
            with suppress(psutil.Error):
                ours = psutil.Process().children(recursive=True)
                samples.append(sum(process.memory_info().rss for process in ours) / 2**20)

    threading.Thread(target=sample, daemon=True).start()
    try:
        yield samples
    finally:
        done.set()


def _measure(what: str, folder: Path, db: str, *, zipped: bool = False, kind: str = "") -> None:
    body = json.dumps(os.urandom(MEBIBYTES * 2**19 - 1).hex()).encode()
    config, urls = folder / "replies.toml", folder / "replies.txt"
    config.write_text(f"[kinds.default]\n{kind}")
    options = ["--db", db, "--config", config]
    sent = gzip.compress(body, 1) if zipped else body
    with _serving(sent, "gzip" if zipped else "identity") as site:
        urls.write_text("".join(f"{site}/{n}\n" for n in range(REPLIES)))
        run([*CLI, "enqueue", "--from", urls, *options])
        # A host that has not answered yet gets only a third of the slots.
        work = ["work", "--once", "--concurrency", 4 * REPLIES, "--log-level", "error", "--json"]
        with _sampling() as samples:
            usage = run([*CLI, *work, *options])
    if json.loads(usage.output)["succeeded"] != REPLIES:
        raise SystemExit(f"not every job succeeded: {usage.output}")
    for file in folder.glob("replies.db*"):
        file.unlink()
    peak = max(usage.megabytes, *samples)
    ratio = peak / (REPLIES * MEBIBYTES)
    title = f"{REPLIES} replies of {MEBIBYTES} MiB in flight, {what}"
    detail = f"of their bytes; the worker peaks at {peak:,.0f} MiB"
    show(title, f"{ratio:.2f}x", detail, ratio <= 2)


def memory(folder: Path) -> None:
    sqlite = str(folder / "replies.db")
    _measure("SQLite", folder, sqlite)
    _measure("SQLite, gzip", folder, sqlite, zipped=True)
    _measure("SQLite, parsed as JSON", folder, sqlite, kind='parse = "json"')
    postgres = Postgres()
    try:
        _measure("PostgreSQL", folder, postgres.url("replies"))
    finally:
        postgres.close()
