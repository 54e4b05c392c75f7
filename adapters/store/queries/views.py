"""The SQL views that users build on. docs/reference/sql.md promises their names and columns.

The tables beneath them may change in any release. A view may gain columns, but only at its end.
"""

from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.queries.audit import one_of, past
from retryledger.adapters.store.queries.submissions import COLUMNS, FLAGS
from retryledger.domain.outcomes import FAILURES
from retryledger.projections.audit.questions import DAY

_SQLITE = {
    "time": "strftime('%Y-%m-%d %H:%M:%S', ({0}) / 1000000, 'unixepoch') "
    "|| '.' || substr(1000000 + ({0}) % 1000000, 2)",
    "date": "date(({0}) / 1000000, 'unixepoch')",
    "flag": "{0}",
    "count": "{0}",
    "text": "{0}",
    "copies": "json_each('[' || substr(replace(hex(zeroblob({0})), '00', ',0'), 2) || ']')",
}
_POSTGRES = {
    "time": "timestamptz 'epoch' + ({0}) * interval '1 microsecond'",
    "date": "date '1970-01-01' + (({0}) / 86400000000)::int",
    "flag": "({0}) = 1",
    "count": "({0})::bigint",
    "text": '{0} COLLATE "default"',  # a view that is replaced must keep its columns' collations
    "copies": "generate_series(1, {0})",
}


def exist(session: Session) -> bool:
    """Replacing a view shuts its readers out until the commit, so it is not done needlessly."""
    names = list(_definitions(_SQLITE))
    if session.DIALECT == "sqlite":
        return session.tables().issuperset(names)
    return all(session.value("SELECT to_regclass(?) IS NOT NULL", name) for name in names)


def create(session: Session) -> None:
    postgres = session.DIALECT == "postgres"
    for name, query in _definitions(_POSTGRES if postgres else _SQLITE).items():
        if not postgres:
            session.execute(f"DROP VIEW IF EXISTS {name}")
        session.execute(f"CREATE {'OR REPLACE ' * postgres}VIEW {name} AS {query}")


def detach(session: Session) -> None:
    """Empty the views, so that the tables beneath them can be dropped.

    Dropping the views instead would take users' grants and their own views with them. SQLite
    does not mind a view without its table.
    """
    for name in _definitions(_POSTGRES) if session.DIALECT == "postgres" else ():
        columns = session.value(
            "SELECT string_agg(concat('NULL::', format_type(atttypid, atttypmod), ' COLLATE ' || "
            "nullif(attcollation, 0)::regcollation, ' AS ', quote_ident(attname)), ', ' "
            "ORDER BY attnum) FROM pg_attribute WHERE attrelid = to_regclass(?) AND attnum > 0",
            name,
        )
        if columns:
            session.execute(f"CREATE OR REPLACE VIEW {name} AS SELECT {columns} WHERE false")


def _definitions(dialect: dict[str, str]) -> dict[str, str]:
    time, date, flag, count, text, copies = (form.format for form in dialect.values())
    # PostgreSQL would take a bare `user` for the name of the current role.
    submissions = [
        f"{flag(sql) if name in FLAGS else sql} AS {name.replace('user', 'user_name')}"
        for name, sql in COLUMNS.items()
    ]
    submissions.insert(list(COLUMNS).index("line") + 1, "at AS at_micros")
    jobs = {
        "job_id": "id",
        "url": text("coalesce(long_url, url_key)"),
        "kind": "kind",
        "key": text("key"),
        "tag": "tag",
        "state": "state",
        "hold": "hold",
        "reason": text("reason"),
        "submissions": "submissions",
        "last_outcome": text("last_outcome"),
        "last_status": "last_status",
        "updated_at": time("updated_at"),
        "send_at": time("send_at"),
    }
    return {
        "rl_view_submissions": (
            f"SELECT {time('at')} AS at, {', '.join(submissions)} "
            f"FROM rl_submissions CROSS JOIN {copies('calls')} AS copies"
        ),
        "rl_view_daily": (
            f"SELECT {date('day')} AS day, url, host, kind, tag, outcome, "
            f"{count('sum(n)')} AS submissions, "
            f"{count(f'sum(CASE WHEN {one_of(FAILURES)} THEN n ELSE 0 END)')} AS failures, "
            f"{count('sum(n * purged)')} AS purged FROM ("
            f"SELECT at - {past('at', DAY)} AS day, url, host, kind, tag, outcome, calls AS n, "
            "0 AS purged FROM rl_submissions WHERE calls > 0 UNION ALL "
            "SELECT day, url, host, kind, tag, outcome, submissions, 1 FROM rl_daily"
            ") d GROUP BY 1, url, host, kind, tag, outcome"
        ),
        "rl_view_jobs": (
            f"SELECT {', '.join(f'{sql} AS {name}' for name, sql in jobs.items())} FROM rl_jobs"
        ),
    }
