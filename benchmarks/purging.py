"""Whether a ledger under steady load and daily purges stops growing, and what a job weighs."""

import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import psycopg
from measuring import CLI, run, show
from servers import Postgres

from retryledger import Config, Kind, Request
from retryledger.testing import Harness

JOBS_A_DAY, CUSTOMERS, DAYS, KEPT = 3000, 30, 18, 3
ROWS = 1_000_000


def steady_load(name: str, db: str, size: Callable[[], int]) -> None:
    """Each job has a body of about 200 bytes, and succeeds at once. The clock is virtual."""
    sizes, purged, seconds = [], 0, 0.0
    config = Config(kinds={"webhook": Kind(policy="webhook", once=True)})
    with Harness(config=config, db=db) as harness:
        empty = size()
        for day in range(DAYS):
            harness.ledger.enqueue_many(
                Request(
                    f"https://customer-{n % CUSTOMERS}.example/hooks",
                    kind="webhook",
                    tag=f"customer-{n % CUSTOMERS}",
                    json={"day": day, "order": n, "note": "x" * 165},
                )
                for n in range(JOBS_A_DAY)
            )
            harness.run("24h")
            harness.requests.clear()
            began = time.perf_counter()
            purged += harness.ledger.purge(older_than=f"{KEPT}d").jobs
            seconds += time.perf_counter() - began
            sizes.append(size() - empty)
        if harness.ledger.audit().submissions != DAYS * JOBS_A_DAY or harness.ledger.verify():
            raise SystemExit("purging changed the audit, or the projections are wrong")
    each = sizes[KEPT - 2] / ((KEPT - 1) * JOBS_A_DAY)  # before the first job is purged
    show(f"bytes for each finished job on {name}", f"{each:,.0f}", "with its indexes")
    middle, last = sizes[DAYS // 2 - 1], sizes[-1]
    detail = f"{last / 1e6:.1f} MB against {middle / 1e6:.1f} MB; without purges it would be 2x"
    what = f"size on day {DAYS} against day {DAYS // 2} on {name}"
    show(what, f"{last / middle:.2f}x", detail, last <= 1.1 * middle)
    show(f"jobs purged each second on {name}", f"{purged / seconds:,.0f}", "")


def growth(folder: Path) -> None:
    path = folder / "purged.db"
    steady_load("SQLite", str(path), lambda: sum(p.stat().st_size for p in folder.glob("purged*")))
    with closing(Postgres()) as server, psycopg.connect(server.url(), autocommit=True) as admin:

        def size() -> int:
            admin.execute("VACUUM")  # autovacuum would have run, had the days been real
            sql = "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables"
            return int(admin.execute(sql).fetchall()[0][0])

        steady_load("PostgreSQL", server.url(), size)


def job_list(folder: Path) -> None:
    path = folder / "jobs.csv"
    with path.open("w") as file:
        file.write("url,key\n")
        file.writelines(f"https://host-{n % 50}.example/{n},key-{n}\n" for n in range(ROWS))
    used = run([*CLI, "enqueue", "--from", path, "--db", folder / "jobs.db"])
    if f"{ROWS:,} imported" not in used.output:
        raise SystemExit(f"not every row was stored: {used.output[-200:]}")
    detail = f"{used.seconds:.0f} s; target under 400 MB"
    what = "memory of enqueue --from, a million rows"
    show(what, f"{used.megabytes:.0f} MB", detail, used.megabytes < 400)
