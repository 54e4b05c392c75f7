"""PostgreSQL as others have set it up: its settings, its refusals, and a pooler before it."""

import os
import shutil
import socket
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import httpx
import psycopg
import pytest
from processes import until
from servers import free_port
from store_fixtures import stored_ledger

from retryledger import Ledger, NotFound, StoreError, StoreUnavailable
from retryledger.adapters.store.backends import postgres_connection
from retryledger.projections.read_models import KINDS
from retryledger.testing import Harness

A = "https://api.example/a"


def with_settings(db, *settings):
    return f"{db}&options=" + "%20".join(f"-c{setting.replace('=', '%3D')}" for setting in settings)


def test_a_servers_own_settings_change_nothing(postgres_db, tmp_path):
    db = with_settings(
        postgres_db,
        *("DateStyle=German", "TimeZone=Asia/Tehran", "IntervalStyle=sql_standard"),
        *("bytea_output=escape", "default_transaction_isolation=serializable", "search_path=none"),
    )
    with Ledger(db) as ledger:
        stored = ledger.enqueue(A, body=b"\x00\\\xff").job.updated_at
        assert abs(stored - datetime.now(UTC)) < timedelta(minutes=1)
    with Harness(db=db) as h:
        h.run()
        assert [request.content for _, request in h.requests] == [b"\x00\\\xff"]
        assert (h.ledger.export(tmp_path / "all").events, h.ledger.verify()) == (3, {})


@pytest.mark.parametrize(
    ("settings", "work", "cause"),
    [
        (
            ["default_transaction_read_only=on"],
            lambda t: t.session.upsert(KINDS, [("a", 1, 0)]),
            "read-only",
        ),
        ([], lambda t: t.session.upsert(KINDS, [(os.urandom(3000).hex(), 1, 0)]), "index row"),
        (["role=pg_monitor"], lambda t: None, "the role may not use the schema"),
    ],
    ids=["read-only", "index row too large", "no rights"],
)
def test_a_permanent_error_comes_at_once_with_its_cause(postgres_db, caplog, settings, work, cause):
    Ledger(postgres_db).close()
    db = with_settings(postgres_db, *settings) if settings else postgres_db
    with pytest.raises(StoreError, match=cause) as refused, Ledger(db) as ledger:
        ledger._store.write(work)
    assert not isinstance(refused.value, StoreUnavailable)
    assert "decision=retry" not in caplog.text


def test_a_running_worker_holds_its_reply_through_a_failover(postgres, postgres_db, caplog):
    role = f"r{uuid.uuid4().hex}"
    drop = f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = '{role}'"

    def set_read_only(value):
        admin.execute(f"ALTER ROLE {role} SET default_transaction_read_only = {value}")
        admin.execute(drop)

    def fail_over(request):
        set_read_only("on")
        pool.submit(lambda: until(lambda: "read-only" in caplog.text) and set_read_only("off"))
        return httpx.Response(200)

    with psycopg.connect(postgres.url(), autocommit=True) as admin, ThreadPoolExecutor(1) as pool:
        admin.execute(f"CREATE ROLE {role} SUPERUSER LOGIN PASSWORD '{postgres.PASSWORD}'")
        with Harness([fail_over], db=postgres_db.replace("//ledger:", f"//{role}:")) as h:
            h.ledger.enqueue(A)
            h.run("1h")
            assert (len(h.requests), h.ledger.job(A).state) == (1, "succeeded")


def accepts(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True


@pytest.fixture
def pooler(postgres, needs):
    """The port of a PgBouncer that gives each transaction the next of two connections."""
    program = needs(shutil.which("pgbouncer", path=f"{os.defpath}:/usr/sbin"), "PgBouncer")
    port, settings = free_port(), postgres.folder / "pgbouncer.ini"
    settings.write_text(
        f"[databases]\npostgres = host=127.0.0.1 port={postgres.port} user=ledger "
        f"password={postgres.PASSWORD}\n[pgbouncer]\nlisten_addr = 127.0.0.1\n"
        f"listen_port = {port}\nunix_socket_dir =\nauth_type = any\npool_mode = transaction\n"
        "default_pool_size = 2\nserver_round_robin = 1\n"
    )
    as_user = ["--user", "postgres"] if os.geteuid() == 0 else []
    with subprocess.Popen([program, "--quiet", *as_user, settings]) as process:
        try:
            until(lambda: accepts(port))
            yield port
        finally:
            process.kill()


def test_everything_works_through_a_transaction_pooler(postgres, pooler, tmp_path, caplog):
    dbs = [postgres.url(f"test_{uuid.uuid4().hex}", port=pooler) for _ in range(2)]

    def use(db):
        with Harness([500, 200], db=db) as h:
            for number in range(10):
                h.ledger.enqueue(f"{A}/{number}")
            h.run("1h")
            with pytest.raises(NotFound):
                h.ledger.job(A)
            h.ledger.export(tmp_path / db[-8:])
            return h.ledger.counts()["succeeded"], h.ledger.rebuild() > 0, h.ledger.verify()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(use, dbs)) == [(10, True, {})] * 2
    assert "component=store" not in caplog.text
    with psycopg.connect(postgres.url(port=pooler), autocommit=True) as next_client:
        for _ in range(2):
            assert next_client.execute("SHOW search_path").fetchone() == ('"$user", public',)


@pytest.mark.parametrize("pooled", [False, True])
def test_a_slow_query_is_told_from_silence(postgres, request, pooled, monkeypatch, caplog):
    served, is_being_served = [], postgres_connection.Connection._is_being_served

    def ask_once(connection):
        monkeypatch.setattr(postgres_connection, "QUIET", 600)
        served.append(is_being_served(connection))
        return served[-1]

    def slow(transaction):
        transaction.session.later("SET LOCAL lock_timeout = 0")
        return transaction.session.value("SELECT 7 FROM pg_advisory_xact_lock(7)")

    monkeypatch.setattr(postgres_connection, "QUIET", 600)
    monkeypatch.setattr(postgres_connection, "_PROBE", 60)
    monkeypatch.setattr(postgres_connection.Connection, "_is_being_served", ask_once)
    port = request.getfixturevalue("pooler") if pooled else None
    with (
        Ledger(postgres.url(f"test_{uuid.uuid4().hex}", port=port)) as ledger,
        ThreadPoolExecutor(1) as pool,
        psycopg.connect(postgres.url()) as holder,
    ):
        holder.execute("SELECT pg_advisory_xact_lock(7)")
        answer = pool.submit(ledger._store.read, slow)
        waiting = "SELECT 1 FROM pg_locks WHERE objid = 7 AND NOT granted"
        until(lambda: holder.execute(waiting).fetchone())
        monkeypatch.setattr(postgres_connection, "QUIET", 0)
        until(lambda: served)
        holder.rollback()
        assert (answer.result(), served, "component=store" in caplog.text) == (7, [True], False)


def test_a_role_that_may_only_read_the_tables_can_export(postgres, postgres_db, tmp_path):
    schema = postgres_db.partition("?schema=")[2]
    with Ledger(postgres_db) as ledger, psycopg.connect(postgres.url()) as admin:
        ledger.enqueue(A)
        admin.execute(
            f"CREATE ROLE {schema}; GRANT USAGE ON SCHEMA {schema} TO {schema}; "
            f"GRANT SELECT ON ALL TABLES IN SCHEMA {schema} TO {schema}"
        )
    with Ledger(with_settings(postgres_db, f"role={schema}")) as ledger:
        assert ledger.export(tmp_path / "backup").events == 1


@pytest.mark.parametrize("number", [1, 2])
def test_a_migration_keeps_each_roles_rights_and_extends_them_to_new_tables(
    postgres, postgres_db, number
):
    schema = stored_ledger(number, postgres_db).partition("?schema=")[2]
    app, reader, narrow, owner = (f"{name}_{schema}" for name in ("a", "r", "n", "o"))
    readable = (
        "SELECT relname FROM pg_class WHERE relnamespace = %s::regnamespace "
        "AND relkind IN ('r', 'v') AND has_any_column_privilege(%s, oid, 'SELECT')"
    )
    with psycopg.connect(postgres.url(), autocommit=True) as admin:
        for role in (app, reader, narrow, owner):
            admin.execute(f"CREATE ROLE {role}; GRANT USAGE ON SCHEMA {schema} TO {role}")
        for (name,) in admin.execute(readable, [schema, "ledger"]).fetchall():
            admin.execute(f"ALTER TABLE {schema}.{name} OWNER TO {owner}")
        admin.execute(
            f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {schema} TO {app}; "
            f"GRANT USAGE ON ALL SEQUENCES IN SCHEMA {schema} TO {app}; "
            f"GRANT SELECT ON ALL TABLES IN SCHEMA {schema} TO {reader}; "
            f"REVOKE SELECT ON {schema}.rl_blobs FROM {reader}; "
            f"GRANT SELECT (state) ON {schema}.rl_jobs TO {narrow}"
        )
        Ledger(postgres_db).close()
        rights = {
            role: {name for (name,) in admin.execute(readable, [schema, role])}
            for role in (app, reader, narrow, "ledger")
        }
        owners = admin.execute("SELECT tableowner FROM pg_tables WHERE schemaname = %s", [schema])
        assert set(owners) == {(owner,)}
    assert rights[app] == rights["ledger"] == rights[reader] | {"rl_blobs"}
    assert ("rl_blobs" in rights[reader], rights[narrow]) == (False, {"rl_jobs"})
    with Harness(db=with_settings(postgres_db, f"role={app}")) as h:
        h.ledger.enqueue(A, ordering_key="7")
        h.run()
        assert h.ledger.job(A).state == "succeeded"
