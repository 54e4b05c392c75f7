"""A seeded, bounded fault run: `make chaos`.

The seed fixes the order of the faults and the server's replies. Timing is the machine's.
"""

import argparse
import asyncio
import json
import logging
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import chaos_faults
from aiohttp import web
from chaos_checks import Seen, judge
from processes import COMMAND, Cli, until
from servers import Postgres, Server

from retryledger import Ledger

BUDGET, HOT_JOBS = 8, 5
CONFIG = f"""
[policy]
base_delay = 0.2
request_timeout = 1.5
claim_timeout = {chaos_faults.CLAIM_TIMEOUT}
retry_after_min = 0.1
budget = {BUDGET}
"""
WORKERS = 4
ENQUEUER = [sys.executable, Path(__file__).with_name("chaos_enqueuer.py")]
REPLIES = {200: 66, 500: 14, 404: 2, "put off": 8, "hang": 3, "hang up": 7}


class Run:
    def __init__(self, folder, disk, postgres, server, seed, worker, enqueuer, config):
        self.disk, self.postgres, self.server = disk, postgres, server
        self.chance, self._seed = random.Random(seed), seed
        self.db = postgres.url() if postgres else str(disk / "ledger.db")
        self.cli = Cli(folder, self.db)
        self.cli.configure(config)
        self._worker = [*worker, "work", "--concurrency", "16", "--log-level", "warning"]
        self._acks = folder / "acknowledged"
        self._acks.touch()
        self._enqueuer = [*enqueuer, server.url(""), str(HOT_JOBS)]
        self.requests, self._asked, self._released = [], Counter(), 0
        self.injected, self.closing_until = Counter(), 0
        self.promised, self.forbidden = set(), set()
        """Paths that a fault has enqueued, and paths that it purged before they were due."""
        self.damaged = {}
        """By job and part, the statement that undoes the damage."""
        self.workers, self.enqueuer = [None] * WORKERS, None
        server.routes |= dict.fromkeys(("job", "order", "hot", "never", "leaver"), self._answer)
        with Ledger(self.db) as ledger:
            orders = "CREATE TABLE orders (path text PRIMARY KEY)"
            ledger._store.write(lambda transaction: transaction.session.execute(orders))

    async def _answer(self, request):
        self._asked[request.path] += 1
        count = self._asked[request.path]
        chance = random.Random(f"{self._seed} {request.path} {count}")
        (reply,) = chance.choices(list(REPLIES), list(REPLIES.values()))
        if request.path.endswith("77") or (reply == "put off" and count > 2):
            reply = 500
        key, body = request.headers["idempotency-key"], await request.text()
        self.requests.append(Seen(request.path, key, body, reply == "put off"))
        await asyncio.sleep(2 if reply == "hang" else chance.uniform(0.05, 0.9))
        if reply == "put off":
            return web.Response(status=429, headers={"retry-after": "1"})
        if reply == "hang up" and request.transport:
            request.transport.close()
        elif time.monotonic() < self.closing_until and request.transport:
            asyncio.get_running_loop().call_later(chance.uniform(0, 0.02), request.transport.close)
        return web.Response(status=reply if isinstance(reply, int) else 200)

    def _printed(self):
        return set(self._acks.read_text().split())

    def acknowledged(self):
        return {word for word in self._printed() if word.startswith("/")} | self.promised

    def missing(self, release):
        return sorted(set(map(path_of, range(release))) - self._printed())

    def supervise(self, release):
        """Restart whatever has died, and have jobs enqueued up to number `release`."""
        for slot, worker in enumerate(self.workers):
            if worker is None or worker.poll() is not None:
                self.workers[slot] = self.cli.spawn(self._worker)
        self._revive_enqueuer()
        self._ask([path_of(number) for number in range(self._released, release)])
        self._released = release

    def _revive_enqueuer(self):
        if self.enqueuer is None or self.enqueuer.poll() is not None:
            if self.enqueuer:
                self.enqueuer.stdin.close()
            with self._acks.open("ab") as acks:
                self.enqueuer = self.cli.spawn(
                    self._enqueuer, stdin=subprocess.PIPE, stdout=acks, bufsize=0
                )
            self._ask(self.missing(self._released))

    def _ask(self, paths):
        for start in range(0, len(paths), 10):
            self._send("enqueue", *paths[start : start + 10])

    def _send(self, *words):
        with suppress(BrokenPipeError):  # killed just now; its successor starts from the acks
            self.enqueuer.stdin.write(f"{' '.join(words)}\n".encode())

    def tell(self, command, *words):
        """Have the enqueuer carry out a command, and wait until it has."""
        name, told = f"{command}-{self.injected.total()}", []

        def done():
            self._revive_enqueuer()
            if self.enqueuer not in told:
                told.append(self.enqueuer)
                self._send(command, name, *words)
            time.sleep(0.05)
            return name in self._printed()

        until(done, 300)

    def _holds(self):
        """What holds each job that has not ended, counted apart for the hot ones."""
        with Ledger(self.db) as ledger:
            # In one query, or a job that moved between two states could pass for ended.
            sql = "SELECT url_key, hold FROM rl_jobs WHERE state NOT IN ('succeeded', 'failed')"
            rows = ledger._store.read(lambda transaction: transaction.session.execute(sql))
        return Counter(("/hot/" in url, hold) for url, hold in rows)

    def press_on_budget(self):
        """Ask for the hot jobs again. True once the budget holds them all, or has let one by."""
        self._send("enqueue")
        sent = [self._asked[f"/hot/{number}"] for number in range(HOT_JOBS)]
        return self._holds()[True, "budget"] == HOT_JOBS or max(sent) > BUDGET

    def is_settled(self):
        return all(hold == "budget" for _, hold in self._holds())

    def wait_for(self, condition, release, patience):
        deadline = time.monotonic() + patience
        self.supervise(release)
        while not condition() and time.monotonic() < deadline:
            self.supervise(release)
            time.sleep(0.1)


def path_of(number):
    """Every tenth job is enqueued in the application's own transaction."""
    return f"/order/{number}" if number % 10 == 3 else f"/job/{number}"


def chaos(
    store, *, jobs=5000, faults=100, seed=1, worker=COMMAND, enqueuer=ENQUEUER, config=CONFIG
):
    """The processes obey `config`, but the run is always judged by CONFIG.

    `faults` is how many to inject, or a list of them.
    """
    began = time.monotonic()
    with ExitStack() as stack:
        folder, disk = (Path(stack.enter_context(tempfile.TemporaryDirectory())) for _ in range(2))
        mix = dict(chaos_faults.MIX)
        if not stack.enter_context(chaos_faults.small_disk(disk)):
            print("Mounting a small disk takes root, so no disk will fill up.", file=sys.stderr)
            del mix[chaos_faults.fill_disk]
            disk.chmod(0o755)
        postgres = None
        if store == "postgres":
            postgres = stack.enter_context(closing(Postgres("max_wal_size=64MB", under=disk)))
        server = stack.enter_context(closing(Server()))
        run = Run(folder, disk, postgres, server, seed, worker, enqueuer, config)
        stack.callback(run.cli.close)

        plan = faults
        if isinstance(faults, int):  # every sort at least once, and then in proportion
            plan = [*mix, *[fault for fault, count in mix.items() for _ in range(count)] * faults]
            plan = plan[:faults]
            run.chance.shuffle(plan)
        for number, fault in enumerate(plan, 1):
            # Strike only once requests flow again, so that each fault has something to hit.
            enough = len(run.requests) + max(1, jobs // len(plan) // 2)
            run.wait_for(lambda n=enough: len(run.requests) >= n, jobs * number // len(plan), 20)
            time.sleep(run.chance.uniform(0, 0.3))
            fault(run)
            run.injected[fault.__name__] += 1
            if number % 100 == 0:
                print(f"{store}: {number} faults of {len(plan)}", file=sys.stderr)
        run.wait_for(lambda: not run.missing(jobs), jobs, 120)
        run.wait_for(run.press_on_budget, jobs, 120)
        run.wait_for(run.is_settled, jobs, 120)
        run.cli.close()
        (folder / "promised.toml").write_text(CONFIG)
        with Ledger(run.db, config=folder / "promised.toml") as ledger:
            report = judge(run, ledger, jobs)
        return report | {"seconds": round(time.monotonic() - began)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", choices=["sqlite", "postgres"], action="append")
    parser.add_argument("--jobs", type=int, default=5000)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    logging.disable(logging.ERROR)
    passed = True
    for store in args.store or ["sqlite", "postgres"]:
        report = chaos(store, jobs=args.jobs, faults=args.faults, seed=args.seed)
        passed &= not report["violations"]
        print(store, json.dumps(report, indent=2), flush=True)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
