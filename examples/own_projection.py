"""A projection of your own: how long each tag's jobs took to succeed, kept in another database.

Run it as `python own_projection.py LEDGER REPORT.db`, with `--follow` to keep it up to date. The
position is stored in the same transaction as the rows, so it can be stopped at any moment and
started again, and still counts each event once.
"""

import sqlite3
import sys
from contextlib import closing

from retryledger import FeedEvent, Ledger

TABLES = """
CREATE TABLE IF NOT EXISTS progress (position INTEGER NOT NULL);
CREATE TABLE IF NOT EXISTS waiting (job_id TEXT PRIMARY KEY, tag TEXT, since REAL);
CREATE TABLE IF NOT EXISTS delivered (tag TEXT, seconds REAL);
INSERT INTO progress SELECT 0 WHERE NOT EXISTS (SELECT 1 FROM progress);
"""


def apply(report: sqlite3.Connection, event: FeedEvent) -> None:
    job, at = event.job_id, event.at.timestamp()
    if event.type == "created":
        report.execute("REPLACE INTO waiting VALUES (?, ?, ?)", (job, event.data["tag"], at))
    elif event.type == "succeeded":
        report.execute(
            "INSERT INTO delivered SELECT tag, ? - since FROM waiting WHERE job_id = ?", (at, job)
        )
        report.execute("DELETE FROM waiting WHERE job_id = ?", (job,))


def project(ledger: Ledger, report: sqlite3.Connection, follow: bool = False) -> None:
    report.executescript(TABLES)
    (position,) = report.execute("SELECT position FROM progress").fetchone()
    for event in ledger.events(after=position, follow=follow):
        with report:
            apply(report, event)
            report.execute("UPDATE progress SET position = ?", (event.position,))


if __name__ == "__main__":
    with (
        Ledger(sys.argv[1], create=False) as ledger,
        closing(sqlite3.connect(sys.argv[2])) as report,
    ):
        project(ledger, report, follow="--follow" in sys.argv[3:])
        summary = "SELECT tag, count(*), max(seconds) FROM delivered GROUP BY tag ORDER BY tag"
        for tag, count, slowest in report.execute(summary):
            print(f"{tag or 'no tag'}: {count} delivered, the slowest in {slowest:.0f} s")
