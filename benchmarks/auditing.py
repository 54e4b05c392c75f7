"""`audit` over a million submissions, as whole commands, on both stores.

The yardstick is the database's own count of the same rows by URL, with no program around it.
"""

import json
import random
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import psycopg
from measuring import CLI, medians, run, show
from servers import Postgres

from retryledger.adapters.store.store import Store
from retryledger.projections.submission import Submission
from retryledger.services.logs.log_import import import_submissions

URLS, EACH, HOSTS = 20_000, 50, 200
START, DAY = 1_767_225_600 * 10**6, 86_400 * 10**6  # 2026-01-01
FILTERED, FULL = 1.0, 5.0  # the targets, in seconds

# The arguments, the target, and how many submissions the answer must have, if that is plain.
QUESTIONS = (
    ("--url https://shop7.example/page/7 --by day", FILTERED, EACH),
    ("--host shop7.example --by status", FILTERED, URLS * EACH // HOSTS),
    ("--since 2026-01-30 --by host", FILTERED, None),
    ("--prefix /page/1 --status 5xx --by route", FILTERED, None),
    ("--route /page/{id} --client 10.0.1.1 --by day --timezone Europe/Paris", FILTERED, None),
    ("--since 2026-01-03 --until 2026-01-13 --by day --timezone Europe/Paris", FILTERED, None),
    ("--by host,status", FULL, URLS * EACH),
    ("--by hour", FULL, URLS * EACH),
    ("--quota 24/24h", FULL, URLS * EACH),
    ("--compare 2026-01-16", FULL, URLS * EACH),
)


def submissions() -> Iterator[Submission]:
    """Thirty days. Each URL is sent often enough that the quota check has to look at it."""
    pick = random.Random(1)
    for number in range(URLS):
        url = f"https://shop{number % HOSTS}.example/page/{number}"
        client = f"10.0.{number % 7}.{number % 250}"
        for at in sorted(START + pick.randrange(30 * DAY) for _ in range(EACH)):
            outcome, status = ("http_5xx", 503) if pick.random() < 0.1 else ("ok", 200)
            yield Submission(at, url, url, "default", "POST", outcome, status, client, 0.12)


def audit(folder: Path) -> None:
    db = str(folder / "audit.db")
    import_submissions(db, submissions())
    measure("SQLite", db)
    with closing(Postgres()) as server:
        copy_to_postgres(db, server.url())
        measure("PostgreSQL", server.url())


def copy_to_postgres(db: str, url: str) -> None:
    """Only the tables that an audit reads. Importing again would take most of the run."""
    Store(url).close()
    with closing(sqlite3.connect(db)) as source, psycopg.connect(url, autocommit=True) as target:
        for table in ("rl_submissions", "rl_observed", "rl_url_counts", "rl_counters"):
            with target.cursor().copy(f"COPY {table} FROM STDIN") as copy:
                for row in source.execute(f"SELECT * FROM {table}"):
                    copy.write_row(row)
        target.execute("VACUUM ANALYZE")  # as autovacuum would have by now


def measure(name: str, db: str) -> None:
    with closing(Store(db)) as store:

        def own_count() -> float:
            began = time.perf_counter()
            sql = "SELECT url, count(*) FROM rl_submissions GROUP BY url ORDER BY 2 DESC LIMIT 20"
            store.read(lambda t: t.session.execute(sql))
            return time.perf_counter() - began

        base = medians({"count": own_count, "start": partial(command, db, "", URLS * EACH)}, 3)
    show(f"{name}: its own count by URL", f"{base['count']:.2f} s", "the yardstick")
    show(f"{name}: audit", f"{base['start']:.2f} s", "running totals, so nearly all is start-up")
    for arguments, target, total in QUESTIONS:
        took = command(db, arguments, total)
        detail = f"{took:.2f} s, of which {max(0, took - base['start']):.2f} s is the query"
        show(f"{name}: audit {arguments}", f"{took / base['count']:.1f}x", detail, took < target)
    rows = run([*CLI, "audit", "--db", db, "--prefix", "/page/11", "--rows"])
    count = len(rows.output.splitlines()) - 1
    show(f"{name}: audit --rows", f"{rows.seconds / base['count']:.1f}x", f"{count:,} rows")


def command(db: str, arguments: str, total: int | None) -> float:
    usage = run([*CLI, "audit", "--db", db, "--json", *arguments.split()])
    found = json.loads(usage.output)["submissions"]
    if not found or total not in (None, found):
        raise SystemExit(f"audit {arguments} counted {found:,} submissions")
    return usage.seconds
