"""Filling a ledger and emptying it: bulk loads, growth under daily purges, and erasing."""

import sys
import threading
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import psycopg
from measuring import CLI, Usage, medians, run, show
from servers import Postgres

from retryledger import Config, Kind, Ledger, Request
from retryledger.testing import Harness

JOBS_A_DAY, CUSTOMERS, DAYS, KEPT = 3000, 30, 18, 3
ROWS = 100_000
BARE_INSERT = """
import csv, hashlib, sqlite3, sys
db = sqlite3.connect(sys.argv[3])
db.execute("PRAGMA journal_mode = WAL")
db.execute("CREATE TABLE jobs (id text PRIMARY KEY, url text, key text)")
with open(sys.argv[1], newline="") as file, db:
    rows = csv.reader(file)
    next(rows)
    named = ((hashlib.sha256(key.encode()).hexdigest()[:32], url, key) for url, key in rows)
    stored = db.executemany("INSERT INTO jobs VALUES (?, ?, ?)", named).rowcount
print(f"{stored:,} imported")
"""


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


def _job_list(folder: Path, rows: int) -> Path:
    path = folder / f"jobs-{rows}.csv"
    with path.open("w") as file:
        file.write("url,key\n")
        file.writelines(f"https://host-{n % 50}.example/{n},key-{n}\n" for n in range(rows))
    return path


def _load(command: list[object], path: Path, rows: int) -> Usage:
    with TemporaryDirectory(dir=path.parent) as folder:
        used = run([*command, path, "--db", Path(folder) / "jobs.db"])
    if f"{rows:,} imported" not in used.output:
        raise SystemExit(f"not every row was stored: {used.output[-200:]}")
    return used


def job_list(folder: Path) -> None:
    """Whole commands, against a script that gives each row an id and inserts it."""
    path, ours = _job_list(folder, ROWS), [*CLI, "enqueue", "--from"]
    contestants = {
        "ours": lambda: _load(ours, path, ROWS).seconds,
        "bare": lambda: _load([sys.executable, "-c", BARE_INSERT], path, ROWS).seconds,
    }
    took = medians(contestants)
    ratio, detail = (
        took["ours"] / took["bare"],
        f"{took['ours']:.2f} s against {took['bare']:.2f} s",
    )
    show(
        f"enqueue --from, {ROWS:,} rows, in bare inserts' time",
        f"{ratio:.1f}x",
        detail,
        ratio <= 15,
    )
    used = _load(ours, _job_list(folder, 10 * ROWS), 10 * ROWS)
    growth, detail = used.seconds / 10 / took["ours"], f"{used.seconds:.0f} s in all"
    show("time for each row at ten times as many", f"{growth:.2f}x", detail, growth <= 1.3)
    show("memory at that size", f"{used.megabytes:.0f} MB", "", used.megabytes < 400)


def erasing(folder: Path) -> None:
    """How long a purge holds up other writers on SQLite, while it clears the file of copies."""
    path, waits, done = folder / "erased.db", [], threading.Event()
    run([*CLI, "enqueue", "--from", _job_list(folder, ROWS), "--data", "x" * 200, "--db", path])

    def go_on_enqueueing() -> None:
        while not done.wait(0.02):
            began = time.perf_counter()
            ledger.enqueue(f"https://other.example/{began}")
            waits.append(time.perf_counter() - began)

    with Ledger(path) as ledger:
        (caller := threading.Thread(target=go_on_enqueueing)).start()
        used = run([*CLI, "purge", "--key", "key-7", "--db", path])
        done.set()
        caller.join()
    what = f"purge of one job from a SQLite file of {path.stat().st_size / 1e6:.0f} MB"
    show(what, f"{used.seconds:.1f} s", f"another writer waited at most {max(waits):.1f} s")
