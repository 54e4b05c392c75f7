"""What choosing the next jobs costs behind each kind of backlog, against a much smaller one."""

import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

from measuring import medians, show
from servers import Postgres

from retryledger import Config, Ledger, Request
from retryledger.adapters.http.sender import Sender
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.testing import Harness
from retryledger.worker.scheduler import Capacity, Planner
from retryledger.worker.setup import set_up

SMALL = 10_000
REPEATS = 51
API = "https://api.example"
SHUT = Config(hosts={"*.shut.example": {"rate": "1/1h"}})

# The job of each number. Each tag or host has ten, which makes 10,000 in 100,000 jobs.
BACKLOGS: dict[str, Callable[[int], Request]] = {
    "due jobs": lambda n: Request(f"{API}/{n}"),
    "jobs that are not yet due": lambda n: Request(f"{API}/{n}", tag=str(n // 10), delay="1d"),
    "tags": lambda n: Request(f"{API}/{n}", tag=str(n // 10)),
    "hosts": lambda n: Request(f"https://h{n // 10}.example/{n}"),
    "jobs on one blocked key": lambda n: Request(
        f"{API}/{n}", ordering_key="k", delay=0 if n else "1d"
    ),
    "jobs for a host that must wait": lambda n: Request(f"https://one.shut.example/{n}"),
}


def _planner(ledger: Ledger) -> Callable[[], float]:
    setup, planner = set_up(ledger.config, Sender(ledger.config)), Planner()

    def plan(transaction: Transaction) -> float:
        began = time.perf_counter()
        made = planner.start(transaction, setup.limiter(transaction), Capacity(64, 20))()
        assert len(made.picks) == 20
        return time.perf_counter() - began

    return partial(ledger._store.write, plan)


def compare(what: str, most: int, store: str, db: Callable[[int], str | Path]) -> None:
    with Harness(config=SHUT, db=db(0)) as small, Harness(config=SHUT, db=db(1)) as large:
        for size, harness in zip((SMALL, most), (small, large), strict=True):
            harness.ledger.enqueue("https://one.shut.example/")
            harness.run()
            harness.ledger.enqueue_many(map(BACKLOGS[what], range(size)))
            harness.ledger.enqueue_many(f"https://new.example/{n}" for n in range(20))
        few, many = medians({h: _planner(h.ledger) for h in (small, large)}, REPEATS).values()
    detail = f"{many * 1000:.2f} ms against {few * 1000:.2f} ms; target at most 1.3x"
    name = f"{store}: choosing behind {what}, {most:,} against {SMALL:,}"
    show(name, f"{many / few:.2f}x", detail, many <= 1.3 * few)


def planning(folder: Path) -> None:
    for number, what in enumerate(BACKLOGS):
        compare(what, 100_000, "SQLite", lambda size, n=number: folder / f"{n}-{size}.db")
    with closing(Postgres("fsync=off")) as server:
        for number, what in enumerate(("tags", "jobs on one blocked key")):
            compare(what, 100_000, "PostgreSQL", lambda size, n=number: server.url(f"s{n}_{size}"))


def million(folder: Path) -> None:
    compare("due jobs", 1_000_000, "SQLite", lambda size: folder / f"{size}.db")
