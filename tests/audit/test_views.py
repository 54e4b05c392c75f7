"""The SQL views, read as a user reads them: through a connection of their own."""

import re
from datetime import UTC, date, datetime
from pathlib import Path

import pytest
import web_stores
from web_stores import GONE, INCIDENT, LOOPING, connected

from retryledger import Ledger
from retryledger.adapters.store import rebuild

COLUMNS = {
    "rl_view_submissions": "at job_id url host endpoint kind tag method outcome status failed "
    "imported forced client agent cause attempt duration retry_after polls redirects source line "
    "at_micros route user_name site resends unreached span",
    "rl_view_daily": "day url host kind tag outcome submissions failures purged",
    "rl_view_jobs": "job_id url kind key tag state hold reason submissions last_outcome "
    "last_status updated_at send_at",
}


def as_time(value):
    return datetime.fromisoformat(f"{value}Z") if isinstance(value, str) else value


def test_the_views_keep_their_columns_and_agree_with_the_audit_and_the_frame(shared_db):
    web_stores.import_log(INCIDENT, shared_db)
    with web_stores.busy(shared_db) as harness, connected(shared_db) as sql:
        ledger = harness.ledger
        for view, names in COLUMNS.items():
            found = sql.execute(f"SELECT * FROM {view}").description
            assert [column[0] for column in found] == names.split()

        frame = ledger.submissions()
        shared = COLUMNS["rl_view_submissions"].replace(" at_micros", "").split()
        assert frame.columns == [name.removesuffix("_name") for name in shared]
        rows = sql.execute(
            f"SELECT {', '.join(shared)} FROM rl_view_submissions ORDER BY at_micros, job_id"
        )
        assert [(as_time(at), *rest) for at, *rest in rows] == frame.rows()

        daily = sql.execute(
            "SELECT day, url, sum(submissions), sum(failures) FROM rl_view_daily GROUP BY 1, 2"
        )
        assert {(date.fromisoformat(str(day)), *rest) for day, *rest in daily} == {
            (g.day, g.url, g.submissions, g.failures) for g in ledger.audit(by="day,url").top
        }

        jobs = sql.execute(
            "SELECT url, state, hold, submissions, last_outcome, last_status, send_at "
            "FROM rl_view_jobs"
        )
        found = {url: (*rest, as_time(due)) for url, *rest, due in jobs}
        assert found[GONE] == ("failed", None, 1, "http_4xx", 404, None)
        due = ledger.job(LOOPING).run_at
        assert found[LOOPING] == ("deferred", "budget", 24, "http_5xx", 500, due)


@pytest.mark.parametrize("recreate", [False, True], ids=["rebuild", "upgrade"])
def test_a_users_own_view_outlives_a_rebuild_and_an_upgrade(shared_db, recreate):
    with web_stores.busy(shared_db) as harness, connected(shared_db) as sql:
        sql.execute("CREATE VIEW mine AS SELECT url, at FROM rl_view_submissions WHERE failed")
        harness.ledger._store.write(lambda t: rebuild.rebuild(t.session, recreate=recreate))
        count, first = sql.execute("SELECT count(*), min(at) FROM mine").fetchone()
        assert (count, as_time(first)) == (31, datetime(2030, 1, 1, tzinfo=UTC))


def test_a_rebuild_brings_back_a_dropped_view(shared_db):
    with Ledger(shared_db) as ledger, connected(shared_db) as sql:
        sql.execute("DROP VIEW rl_view_daily")
        ledger.rebuild()
        assert sql.execute("SELECT * FROM rl_view_daily").fetchall() == []


def test_the_manuals_grafana_query_runs(postgres_db):
    manual = (Path(__file__).parents[2] / "docs/reference/sql.md").read_text()
    query = re.findall(r"```sql\n(.*?)```", manual, re.S)[-1]
    with web_stores.outage(postgres_db), connected(postgres_db) as sql:
        # The ledger's virtual clock is in 2030.
        rows = sql.execute(query.replace("now()", "timestamptz '2030-01-02Z'")).fetchall()
    assert {host: n for _, host, n in rows} == {"api.example": 12, "partner.example": 3}
