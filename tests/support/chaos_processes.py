"""The processes of a fault run. They are forked from one that has loaded everything already,
because a run kills thousands, and each would otherwise spend a second on its imports."""

import gc
import json
import os
import signal
import subprocess
import sys
import threading
import traceback
from contextlib import suppress

import psutil


class Parent:
    """`sabotage` is Python to run in a child before it starts, by the child's role."""

    def __init__(self, folder, db, sabotage):
        self._lock = threading.RLock()
        self._process = subprocess.Popen(
            [sys.executable, __file__, json.dumps(sabotage)],
            cwd=folder,
            env=os.environ | {"RETRYLEDGER_DB": db},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self.started = 0

    def start(self, role, arguments):
        """`arguments` is a function of the child's number."""
        with self._lock:
            self.started += 1
            pid = self._ask("start", role, list(map(str, arguments(self.started))))
            return Child(self, self.started, pid)

    def _ask(self, *words):
        print(json.dumps(words), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def close(self):
        if self._process.returncode is None:
            os.killpg(self._process.pid, signal.SIGKILL)  # the session that we started
            self._process.communicate()


class Child:
    """It is reaped only when we ask, so its pid is never another process's while we use it."""

    def __init__(self, parent, number, pid):
        self.number, self.pid, self._parent, self._reaped = number, pid, parent, False

    def is_dead(self):
        with self._parent._lock:
            self._reaped = self._reaped or self._parent._ask("reap", self.pid)
            return self._reaped

    def if_alive(self, call, *arguments):
        """Call a function such as `os.kill` on its pid."""
        with self._parent._lock, suppress(ProcessLookupError):
            return None if self._reaped else call(self.pid, *arguments)

    def with_children(self, call, *arguments):
        """The same, on its own children too, such as the one that makes a worker's requests."""

        def on_each(pid):
            for each in [pid, *(child.pid for child in psutil.Process(pid).children())]:
                with suppress(ProcessLookupError):
                    call(each, *arguments)

        self.if_alive(on_each)


def _load_everything():
    import httpx
    import psycopg  # noqa: F401

    import retryledger.adapters.store.backends.postgres
    import retryledger.cli.output
    from retryledger import Ledger

    with suppress(SystemExit):
        retryledger.cli.application()(
            ["work", "--once", "--db", ":memory:", "--log-level", "error"]
        )
    transport = httpx.MockTransport(lambda _: httpx.Response(200))
    with Ledger(":memory:", client=httpx.AsyncClient(transport=transport)) as ledger:
        ledger.enqueue("http://127.0.0.1:9/")
    gc.freeze()


def _be(role, arguments, sabotage):
    log = os.open("processes.log", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    for stream in (1, 2):
        os.dup2(log, stream)
    try:
        exec(sabotage.get(role, ""), {})
        if role == "worker":
            from retryledger.cli import main

            sys.argv[1:] = arguments
            main()
        else:
            from chaos_enqueuer import serve

            serve(*arguments)
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)


def _serve(sabotage):
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    _load_everything()
    for command, *words in map(json.loads, sys.stdin):
        if command == "reap":
            answer = os.waitpid(words[0], os.WNOHANG)[0] != 0
        elif (answer := os.fork()) == 0:
            _be(*words, sabotage)
        print(json.dumps(answer), file=answers, flush=True)
    os.killpg(0, signal.SIGKILL)  # the run itself has died, so nobody else will end its processes


if __name__ == "__main__":
    _serve(json.loads(sys.argv[1]))
