"""Ledgers as earlier releases stored them."""

import shutil
from pathlib import Path

import psycopg

FIXTURES = Path(__file__).parent.parent / "fixtures"


def stored_ledger(number, db):
    """Put the ledger of that format at `db`, untouched by today's code."""
    if not db.startswith("postgres"):
        shutil.copy(FIXTURES / f"format-{number}.db", db)
        return db
    url, _, schema = db.partition("?schema=")
    dump = (FIXTURES / f"format-{number}.sql").read_text()
    with psycopg.connect(url) as connection:
        connection.execute(dump.replace("ledger_fixture", schema).encode())
    return db
