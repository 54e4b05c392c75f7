"""Real servers on loopback."""

import asyncio
import os
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from aiohttp import web
from processes import until


@dataclass
class Seen:
    at: float
    method: str
    path: str
    headers: Any
    body: bytes


class Server:
    """An HTTP server that keeps its own count. `routes` maps a path's first segment to a reply:
    a status, or an async function of the request."""

    def __init__(self, tls=None):
        self.seen = []
        self.routes = {}
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.port = self._call(self._start(tls))

    def url(self, path="/", host="127.0.0.1"):
        return f"http://{host}:{self.port}{path}"

    def counts(self):
        return Counter(seen.path for seen in self.seen)

    def hold(self, segment, status=200):
        """Requests for the segment hang until the returned function is called."""
        released = asyncio.Event()

        async def reply(request):
            await released.wait()
            return web.Response(status=status)

        self.routes[segment] = reply
        return lambda: self._loop.call_soon_threadsafe(released.set)

    def drop_connections(self):
        async def drop():
            for connection in self._runner.server.connections:
                if connection.transport:
                    connection.transport.abort()

        self._call(drop())

    def close(self):
        self._call(self._stop())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _start(self, tls):
        self._runner = web.ServerRunner(web.Server(self._handle), shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=1024, ssl_context=tls).start()
        return self._runner.addresses[0][1]

    async def _stop(self):
        """A handler left pending would be logged when it is collected, during some other test."""
        await self._runner.cleanup()
        left = asyncio.all_tasks() - {asyncio.current_task()}
        for task in left:
            task.cancel()
        await asyncio.gather(*left, return_exceptions=True)

    async def _handle(self, request):
        at, body = time.monotonic(), await request.read()
        self.seen.append(Seen(at, request.method, request.raw_path, request.headers, body))
        reply = self.routes.get(request.path.split("/")[1], 200)
        if isinstance(reply, int):
            return web.Response(status=reply, text=f"status {reply}")
        return await reply(request)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def postgres_bin():
    found = [path.parent for path in Path("/usr/lib/postgresql").glob("*/bin/initdb")]
    if found:
        return max(found, key=lambda path: float(path.parent.name))
    initdb = shutil.which("initdb")
    return initdb and Path(initdb).resolve().parent


class Postgres:
    """A throwaway server that asks for a password."""

    PASSWORD = "s3cret-pg-word"

    def __init__(self, *settings, under=None):
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="retryledger-pg-", dir=under))
        # PostgreSQL refuses to run as root.
        self._user = {"user": "postgres", "group": "postgres"} if os.geteuid() == 0 else {}
        (self.folder / "password").write_text(self.PASSWORD)
        if self._user:
            shutil.chown(self.folder, **self._user)
        self._options = " ".join(
            [f"-p {self.port} -h 127.0.0.1 -k {self.folder}", *(f"-c {s}" for s in settings)]
        )
        self._run(
            "initdb", "-U", "ledger", "-A", "scram-sha-256", "--pwfile=password", "-N", "-E", "UTF8"
        )
        self.start()

    def url(self, schema=None, port=None):
        base = f"postgresql://ledger:{self.PASSWORD}@127.0.0.1:{port or self.port}/postgres"
        return f"{base}?schema={schema}" if schema else base

    def start(self):
        self._run("pg_ctl", "-w", "-l", "log", "-o", self._options, "start")

    def revive(self):
        """Wait out a crash recovery, and start the server again if it gave up."""

        def answers():
            ready = [postgres_bin() / "pg_isready", "-q", "-h", "127.0.0.1", "-p", str(self.port)]
            code = subprocess.run(ready, check=False).returncode
            if code == 2:
                with suppress(subprocess.CalledProcessError):
                    self.start()
            return code == 0

        until(answers)

    def stop(self, mode="immediate"):
        self._run("pg_ctl", "-w", "-m", mode, "stop")

    def close(self):
        try:
            self.stop()
        finally:
            shutil.rmtree(self.folder)

    def _run(self, program, *args):
        command = [postgres_bin() / program, "-D", "data", *args]
        subprocess.run(
            command, cwd=self.folder, check=True, stdout=subprocess.DEVNULL, **self._user
        )
