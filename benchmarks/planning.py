"""What a long [hosts] table costs a worker in choosing its next requests."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from measuring import medians, show

from retryledger import Config, Ledger
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.testing import Harness
from retryledger.worker.scheduler import Capacity, Planner
from retryledger.worker.setup import set_up

SIZES = (100, 1000)
REPEATS = 101


def _planner(ledger: Ledger, picks: int) -> Callable[[], float]:
    setup, planner = set_up(ledger.config, None), Planner()

    def plan(transaction: Transaction) -> float:
        began = time.process_time()
        made = planner.plan(transaction, setup.hosts(transaction), Capacity(free=64, handlers=8))
        assert len(made.picks) == picks
        return time.process_time() - began

    return partial(ledger._store.read, plan)


def _compare(what: str, harnesses: dict[int, Harness], picks: int) -> None:
    planners = {size: _planner(harness.ledger, picks) for size, harness in harnesses.items()}
    few, many = medians(planners, REPEATS).values()
    detail = f"{many * 1000:.2f} ms against {few * 1000:.2f} ms; target at most 2x"
    show(
        f"planning, 1,000 hosts against 100: {what}", f"{many / few:.2f}x", detail, many <= 2 * few
    )


def planning(folder: Path) -> None:
    """Every entry's host has been sent to once, and has more jobs due."""
    harnesses = {}
    for size in SIZES:
        hosts = {f"host-{n}.example": {"min_interval": "1m"} for n in range(size)}
        harness = Harness(config=Config(hosts=hosts), db=folder / f"planning-{size}.db")
        harness.ledger.enqueue_many(f"https://{host}/{n}" for host in hosts for n in range(3))
        harness.run()
        harnesses[size] = harness
    _compare("all must wait", harnesses, 0)
    for harness in harnesses.values():
        harness.clock.advance("1m")
    _compare("all have room", harnesses, 64)
    for harness in harnesses.values():
        harness.ledger.close()
