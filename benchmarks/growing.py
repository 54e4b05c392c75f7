"""What a long history costs: the same operations on a ledger ten times the size."""

import time
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path

from measuring import medians, show

from retryledger import Ledger, Request, domain
from retryledger.adapters.http.sender import Sender
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.services.enqueueing import enqueue
from retryledger.worker.batch import Batch, InHand, Writer
from retryledger.worker.scheduler import Capacity, Planner
from retryledger.worker.setup import set_up

SIZES = (100_000, 1_000_000)
REPEATS = 201
OK = domain.Reply(outcome=domain.Outcome.OK, status=200)


def url(number: int) -> str:
    return f"https://host-{number % 50}.example/{number}"


def fill(ledger: Ledger, events: int) -> None:
    """Nine jobs in ten have succeeded, with three events each. The tenth is still queued."""

    def add(transaction: Transaction, numbers: range) -> None:
        now, policy = transaction.now, ledger.config.policy_for()
        batch = [enqueue.check(Request(url(number)), ledger.config) for number in numbers]
        for receipt in enqueue.enqueue(transaction, ledger.config, batch)[len(batch) // 10 :]:
            job = transaction.append(domain.claim(receipt.job, now, policy)).job
            transaction.append(domain.record(job, job.claim.token, OK, now, policy))

    jobs = round(events / 2.8)
    for start in range(0, jobs, 5000):
        ledger._store.write(partial(add, numbers=range(start, min(jobs, start + 5000))))


def operations(ledger: Ledger) -> dict[str, Callable[[], object]]:
    setup = set_up(ledger.config, Sender(ledger.config))
    planner, fresh, old = Planner(), count(10**7), count(0, 97)

    def claim_one(transaction: Transaction) -> Batch:
        writer = Writer(transaction, setup, InHand([], [], ()))
        plan = planner.start(transaction, writer.limiter, Capacity(1, 1))()
        writer.carry_out(plan, may_expire=True)
        return writer.finish()

    def claim() -> None:
        assert ledger._store.write(claim_one).orders

    return {
        "claim": claim,
        "enqueue": lambda: ledger.enqueue(url(next(fresh))),
        "history": lambda: ledger.history(url(next(old))),
        "audit": lambda: ledger.audit(top=20),
    }


def timed(operation: Callable[[], object]) -> float:
    began = time.perf_counter()
    operation()
    return time.perf_counter() - began


def compare(what: str, small: Callable[[], object], large: Callable[[], object]) -> None:
    a, b = medians({n: partial(timed, op) for n, op in enumerate((small, large))}, REPEATS).values()
    detail = f"{b * 1000:.2f} ms against {a * 1000:.2f} ms; target at most 1.5x"
    show(what, f"{b / a:.2f}x", detail, b <= 1.5 * a)


def scale(folder: Path) -> None:
    for size in SIZES:
        with Ledger(folder / f"scale-{size}.db") as ledger:
            fill(ledger, size)
    with (
        Ledger(folder / f"scale-{SIZES[0]}.db") as small,
        Ledger(folder / f"scale-{SIZES[1]}.db") as large,
    ):
        on_small, on_large = operations(small), operations(large)
        for name in on_small:
            compare(f"{name} at 1M events against 100,000", on_small[name], on_large[name])

        def use(transaction: Transaction, job: domain.Job, events: int) -> None:
            while job.version < events:
                job = transaction.append(domain.hit(job, transaction.now)).job

        young, old = small.job(url(1)), small.job(url(2))
        small._store.write(partial(use, job=young, events=100))
        small._store.write(partial(use, job=old, events=100_000))
        compare(
            "loading a job of 100,000 events against 100",
            partial(small.job, young),
            partial(small.job, old),
        )
