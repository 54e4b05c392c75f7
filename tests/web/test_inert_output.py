import csv
import re

import pytest
import web_stores
from audit_command import audit
from web_stores import SECRET_URLS, SECRETS

FORMULAS = ['=HYPERLINK("x")', "+1+1", "-1+1", "@SUM(1)", " =1+1", "\t=1+1"]


@pytest.mark.parametrize("form", [[], ["--json"]], ids=["text", "json"])
def test_the_terminal_gets_no_control_code_and_no_secret(quick_cli, form):
    with web_stores.hostile(quick_cli.db) as harness:
        keyed = next(job for job in harness.ledger.jobs() if job.key)
    log = web_stores.hostile_log(quick_cli.folder / "a.log")
    printed = ""
    for command in (
        ("replay", log, "--db", quick_cli.db),
        ("audit", "--loops", "--by", "job"),
        ("jobs",),
        ("history", keyed.id),
        ("history", SECRET_URLS[0]),
    ):
        done = quick_cli(*command, *form)
        printed += done.stdout + done.stderr
    assert "\\x1b[2J" in printed
    assert not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]", printed)
    assert not [secret for secret in SECRETS if secret in printed]


def test_no_csv_cell_is_a_formula(quick_cli):
    jobs = [{"url": f"/{n}", "kind": text} for n, text in enumerate(FORMULAS)]
    web_stores.import_log(web_stores.write_loops(quick_cli.folder / "a.log", jobs), quick_cli.db)
    rows = list(csv.reader(audit(quick_cli.db, "--csv --by job").stdout.splitlines()))
    assert len(rows) == len(FORMULAS) + 1
    assert "'" + FORMULAS[0] in [row[1] for row in rows]
    assert not [cell for row in rows for cell in row if re.match(r"\s*[=+@-]", cell)]
