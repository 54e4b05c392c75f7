"""A seeded, bounded fault run: `make chaos`.

The seed fixes the order of the faults and the server's replies. Timing is the machine's.
"""

import argparse
import asyncio
import json
import logging
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing, contextmanager
from itertools import count
from math import inf
from pathlib import Path

import chaos_faults
from aiohttp import web
from chaos_checks import Seen, judge
from chaos_enqueuer import HOT_JOBS, path_of
from chaos_processes import Parent
from processes import until
from proxy import Proxy
from servers import Postgres, Server

from retryledger import Ledger
from retryledger.services.context import context_of

BUDGET = 8
CONFIG = f"""
[policy]
base_delay = 0.3
request_timeout = 1
claim_timeout = {chaos_faults.CLAIM_TIMEOUT}
retry_after_min = 0.1
budget = {BUDGET}
"""
WORKERS = 3
REPLIES = {200: 66, 500: 14, 404: 2, "put off": 8, "hang": 3, "hang up": 7}
_SEGMENTS = ("job", "line", "order", "hot", "never", "leaver")
_ROUND = 100
_WAITING = 12  # jobs that are kept on their way, so that each fault has something to hit


class Run:
    def __init__(self, stack, folder, disk, postgres, seed, config, sabotage):
        self.folder, self.disk, self.postgres = folder, disk, postgres
        self._seed, self._config = seed, config
        (folder / "retryledger.toml").write_text(config)
        (folder / "acknowledged").touch()
        self._acks = stack.enter_context((folder / "acknowledged").open())
        self._half_line = ""
        self.server = stack.enter_context(closing(Server()))
        self.server.routes |= dict.fromkeys(_SEGMENTS, self._answer)
        self.db = postgres.url() if postgres else str(disk / "ledger.db")
        self.proxy = postgres and stack.enter_context(Proxy(postgres.port))
        self.parent = Parent(folder, self.proxy.url(self.db) if postgres else self.db, sabotage)
        stack.callback(self.parent.close)
        self.ledger = stack.enter_context(Ledger(self.db, config=folder / "retryledger.toml"))
        self.store = context_of(self.ledger).store
        self.store.write(lambda t: t.session.execute("CREATE TABLE orders (path text PRIMARY KEY)"))

        self.requests, self._asked, self.released = [], Counter(), 0
        self.injected, self.closing_until = Counter(), 0
        self.promised, self.forbidden = set(), set()
        """Paths that a fault has enqueued, and paths that it purged before they were due."""
        self.damaged = {}
        """By job and part, the statement that undoes the damage."""
        self.away = defaultdict(list)
        """By worker, the periods in which it was dead, frozen or cut off by itself."""
        self.timeline, self.stalls, self._unsent = [], [], set()
        self.workers, self.enqueuer, self._pipe = [None] * WORKERS, None, None
        self._printed, self._unacknowledged, self._names = set(), {}, count()
        self._supervising, self._telling = threading.RLock(), threading.Lock()
        self._workers_wanted, self.reconnecting = True, threading.Lock()
        stack.callback(lambda: self._pipe and os.close(self._pipe))

    async def _answer(self, request):
        self._asked[request.path] += 1
        self._unsent.discard(request.path)
        number = self._asked[request.path]
        chance = random.Random(f"{self._seed} {request.path} {number}")
        (reply,) = chance.choices(list(REPLIES), list(REPLIES.values()))
        if request.path.endswith("77") or (reply == "put off" and number > 2):
            reply = 500
        key, worker = request.headers["idempotency-key"], int(request.headers["x-worker"])
        body = await request.text()
        self.requests.append(Seen(time.time(), worker, request.path, key, body, reply))
        await asyncio.sleep(1.3 if reply == "hang" else chance.uniform(0.02, 0.4))
        if reply == "put off":
            return web.Response(status=429, headers={"retry-after": "1"})
        if reply == "hang up" and request.transport:
            request.transport.close()
        elif time.monotonic() < self.closing_until and request.transport:
            asyncio.get_running_loop().call_later(chance.uniform(0, 0.02), request.transport.close)
        return web.Response(status=reply if isinstance(reply, int) else 200)

    # What faults do

    def kill(self, *processes):
        for process in processes:
            self.away[process.number].append((time.time(), inf))
            process.if_alive(os.kill, signal.SIGKILL)

    @contextmanager
    def cut_off(self, *workers):
        """Other workers cannot tell these from dead ones, and rightly take over their jobs."""
        began = time.time()
        yield
        for worker in workers:
            self.away[worker.number].append((began, time.time()))

    @contextmanager
    def outage(self):
        """Every worker has been running before it, and has time to store its replies after it."""
        with self.reconnecting:
            until(lambda: not any(worker.is_dead() for worker in self.workers))
            self.wait_for_requests(3, 1)
            yield
            time.sleep(0.7)

    @contextmanager
    def without_workers(self):
        with self._supervising:
            self._workers_wanted = False
            self.kill(*self.workers)
        until(lambda: all(worker.is_dead() for worker in self.workers))
        yield
        self._workers_wanted = True

    def wait_for_requests(self, more, patience):
        enough, deadline = len(self.requests) + more, time.monotonic() + patience
        while len(self.requests) < enough and time.monotonic() < deadline:
            time.sleep(0.02)
        return len(self.requests) >= enough

    def expect_requests(self, complaint):
        """From the workers that there are now, of a job that cannot have been claimed before."""
        path = f"/job/sign-of-life-{next(self._names)}"
        self.ledger.enqueue(self.server.url(path), body=path)
        deadline = time.monotonic() + 30
        while not self._asked[path] and time.monotonic() < deadline:
            time.sleep(0.05)
        self.stalls += [complaint] * (not self._asked[path])

    def tell(self, command, *words):
        """Have the enqueuer carry out a command, and wait until it has."""
        name, told = f"{command}-{next(self._names)}", set()

        def done():
            with self._supervising:
                if self.enqueuer not in told:
                    told.add(self.enqueuer)
                    self._send(command, name, *words)
                return name in self._printed

        with self._telling:
            until(done, 300)

    # Keeping it going

    def acknowledged(self):
        return {word for word in self._printed if word.startswith("/")} | self.promised

    def missing(self):
        return list(self._unacknowledged)

    def supervise(self, at_least=0, *, top_up=False):
        """Restart whatever has died, and have more jobs enqueued."""
        with self._supervising:
            # A read can catch a line half written, where it crosses a page of the file.
            lines, _, self._half_line = (self._half_line + self._acks.read()).rpartition("\n")
            for word in lines.split():
                self._printed.add(word)
                self._unacknowledged.pop(word, None)
            for slot, worker in enumerate(self.workers if self._workers_wanted else ()):
                if worker is None or worker.is_dead():
                    self.workers[slot] = self.parent.start("worker", self._worker_arguments)
            if self.enqueuer is None or self.enqueuer.is_dead():
                self.enqueuer = self.parent.start("enqueuer", self._enqueuer_arguments)
                self._ask(self.missing())
            if top_up and len(self._unsent) < _WAITING:
                at_least = max(at_least, self.released + 1)
            paths = [path_of(number) for number in range(self.released, at_least)]
            self.released += len(paths)
            self._unacknowledged |= dict.fromkeys(paths)
            self._unsent.update(path for path in paths if not path.startswith("/line/"))
            self._ask(paths)

    def _worker_arguments(self, number):
        """Each worker signs its requests with its number."""
        path = self.folder / f"worker-{number}.toml"
        path.write_text(f"{self._config}\n[kinds.default]\nheaders = {{x-worker = '{number}'}}\n")
        return ["work", "--config", path, "--concurrency", 16, "--log-level", "warning"]

    def _enqueuer_arguments(self, number):
        os.mkfifo(path := self.folder / f"commands-{number}")
        if self._pipe:
            os.close(self._pipe)
        self._pipe = os.open(path, os.O_RDWR)
        return [self.server.url(""), path]

    def _ask(self, paths):
        for start in range(0, len(paths), 10):
            self._send("enqueue", *paths[start : start + 10])

    def _send(self, *words):
        os.write(self._pipe, f"{' '.join(words)}\n".encode())

    def strike(self, faults, jobs):
        """Inject the faults while this many jobs, at least, are enqueued."""

        def in_turn(group):
            chance = random.Random(f"{self._seed} {done_before} {next(iter(group)).__name__}")
            for fault in (fault for fault in faults if fault in group):
                self.wait_for_requests(2, 0.5)
                time.sleep(chance.uniform(0, 0.05))
                began = time.time()
                fault(self, chance)
                self.timeline.append((began, time.time(), fault.__name__))
                self.injected[fault.__name__] += 1

        released_before, done_before = self.released, self.injected.total()
        self.supervise()
        groups = [_in_background(in_turn, group) for group in chaos_faults.GROUPS]
        for tick in count():
            share = (self.injected.total() - done_before) / len(faults)
            self.supervise(released_before + int(jobs * share), top_up=True)
            if tick % 40 == 0:
                self._send("press")
            done, going = wait(groups, 0.05)
            for group in done:
                group.result()
            if not going:
                return

    def _holds(self):
        """What holds each job that has not ended, counted apart for the hot ones."""
        # In one query, or a job that moved between two states could pass for ended.
        sql = "SELECT url_key, hold FROM rl_jobs WHERE state NOT IN ('succeeded', 'failed')"
        self.ledger.counts()  # it takes in what the application's transactions have committed
        rows = self.store.read(lambda transaction: transaction.session.execute(sql))
        return Counter(("/hot/" in url, hold) for url, hold in rows)

    def _budget_is_reached(self):
        """Ask for the hot jobs again. True once the budget holds them all, or has let one by."""
        self._send("press")
        sent = [self._asked[f"/hot/{number}"] for number in range(HOT_JOBS)]
        return self._holds()[True, "budget"] == HOT_JOBS or max(sent) > BUDGET

    def settle(self, jobs):
        for is_done in (
            lambda: not self.missing(),
            self._budget_is_reached,
            lambda: all(hold == "budget" for _, hold in self._holds()),
        ):
            deadline = time.monotonic() + 90
            self.supervise(jobs)
            while not is_done() and time.monotonic() < deadline:
                time.sleep(0.1)
                self.supervise()
        self.parent.close()


def _in_background(function, *arguments):
    """Unlike a pool's, this thread does not keep a run that has failed from ending."""
    future = Future()

    def call():
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future


def _rounds(mix, faults, chance):
    """The first round has every sort of fault, and each has them in proportion."""
    usual = [fault for fault, number in mix.items() for _ in range(number)]
    chance.shuffle(usual)
    plan = [*mix, *usual * (faults // len(usual) + 1)][:faults]
    for start in range(0, faults, _ROUND):
        some = plan[start : start + _ROUND]
        yield chance.sample(some, len(some))


def chaos(store, *, jobs=0, faults=100, seed=1, sabotage=None, config=CONFIG):
    """The processes obey `config`, but the run is always judged by CONFIG.

    `faults` is how many to inject, or a list of them. `sabotage` is as for `Parent`.
    """
    began = time.monotonic()
    with ExitStack() as stack:
        folder, disk = (Path(stack.enter_context(tempfile.TemporaryDirectory())) for _ in range(2))
        if not (small_disk := stack.enter_context(chaos_faults.small_disk(disk))):
            print("Mounting a small disk takes root, so no disk will fill up.", file=sys.stderr)
            disk.chmod(0o755)
        postgres = None
        if store == "postgres":
            postgres = stack.enter_context(closing(Postgres("max_wal_size=64MB", under=disk)))
        run = Run(stack, folder, disk, postgres, seed, config, sabotage or {})
        rounds = [faults]
        if isinstance(faults, int):
            mix = chaos_faults.possible(run, small_disk=small_disk)
            rounds = list(_rounds(mix, faults, random.Random(seed)))
        for number, some in enumerate(rounds, 1):
            run.strike(some, max(0, jobs * number // len(rounds) - run.released))
            if len(rounds) > 1:
                took = time.monotonic() - began
                print(f"{store}: {run.injected.total()} faults in {took:.0f} s", file=sys.stderr)
        run.settle(jobs)
        (folder / "promised.toml").write_text(CONFIG)
        with Ledger(run.db, config=folder / "promised.toml") as ledger:
            return judge(run, ledger) | {"seconds": round(time.monotonic() - began)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", choices=["sqlite", "postgres"], action="append")
    parser.add_argument("--jobs", type=int, default=0, help="at least this many")
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    logging.disable(logging.ERROR)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # so that it tidies up
    passed = True
    for store in args.store or ["sqlite", "postgres"]:
        report = chaos(store, jobs=args.jobs, faults=args.faults, seed=args.seed)
        passed &= not report["violations"]
        print(store, json.dumps(report, indent=2), flush=True)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
