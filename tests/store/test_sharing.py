"""A ledger in the same schema or file as an application's own tables."""

import sqlite3
from contextlib import closing

import psycopg
import pytest
from eventsourcing.persistence import StoredEvent
from eventsourcing.postgres import PostgresApplicationRecorder, PostgresDatastore
from store_fixtures import stored_ledger

from retryledger import InvalidInput, Ledger, StoreError, domain

A = "https://api.example/a"
OBJECTS = """
SELECT relname FROM pg_class WHERE relnamespace = %(schema)s::regnamespace
UNION SELECT proname FROM pg_proc WHERE pronamespace = %(schema)s::regnamespace
"""


@pytest.fixture
def schema(postgres_db):
    return postgres_db.partition("?schema=")[2]


@pytest.fixture
def sql(postgres, schema):
    with psycopg.connect(postgres.url(), autocommit=True) as connection:
        connection.execute(f"SET search_path = {schema}")
        yield connection.execute


@pytest.fixture
def start_application(postgres, schema):
    """Start another eventsourcing application. That returns a function that records an event."""
    datastore = PostgresDatastore(
        *("postgres", "127.0.0.1", postgres.port, "ledger", postgres.PASSWORD),
        schema=schema,
        originator_id_type="text",
        enable_db_functions=True,
    )

    def start():
        recorder = PostgresApplicationRecorder(datastore, events_table_name="shop_events")
        recorder.create_table()

        def record(version):
            recorder.insert_events([StoredEvent("order", version, "shop:Placed", b"{}")])
            return [event.topic for event in recorder.select_notifications(None, 10)]

        return record

    yield start
    datastore.close()


def foreign_names(sql, schema):
    return {name for (name,) in sql(OBJECTS, {"schema": schema}) if not name.startswith("rl_")}


@pytest.mark.parametrize("first", ["ledger", "application"])
def test_another_eventsourcing_application_keeps_its_events_and_we_ours(
    postgres_db, schema, sql, start_application, first
):
    sql(f"CREATE SCHEMA {schema}; CREATE TABLE rl_models (of_the_application int)")
    if first == "ledger":
        Ledger(postgres_db).close()
        assert foreign_names(sql, schema) == set()
    record = start_application()
    with Ledger(postgres_db) as ledger:
        ledger.enqueue(A)
        assert (record(1), ledger.rebuild(), len(ledger.jobs())) == (["shop:Placed"], 1, 1)


@pytest.mark.parametrize("format_1", [False, True])
def test_a_ledger_can_be_created_again_after_its_tables_were_dropped(
    postgres_db, schema, sql, format_1
):
    stored_ledger(1, postgres_db) if format_1 else Ledger(postgres_db).close()
    for (name,) in sql("SELECT tablename FROM pg_tables WHERE schemaname = %s", [schema]):
        sql(f"DROP TABLE {name} CASCADE")
    with Ledger(postgres_db) as ledger:
        assert (ledger.enqueue(A).status, ledger.rebuild()) == ("queued", 1)


def test_migration_leaves_only_our_names_and_a_table_that_gets_vacuumed(postgres_db, schema, sql):
    stored_ledger(1, postgres_db)
    assert foreign_names(sql, schema) == {"stored_event_text", "es_insert_events_text"}
    Ledger(postgres_db).close()
    (options,) = sql("SELECT reloptions FROM pg_class WHERE oid = 'rl_events'::regclass").fetchone()
    assert foreign_names(sql, schema) == set()
    assert not [option for option in options if "threshold" in option]


def test_migration_recovers_events_that_went_to_the_other_applications_table(
    postgres_db, sql, start_application, caplog
):
    stored_ledger(1, postgres_db)
    record = start_application()
    record(1)
    now = domain.load_event("hit.v1", b'{"version": 1, "at": "2030-01-01T00:00:00Z"}').at
    step = domain.create(A, now)
    # This is how format 1 appended, through a function that is now the other application's.
    sql(
        "SELECT es_insert_events_text(ARRAY[ROW(%s, 1, %s, %s)::stored_event_text])",
        [step.job.id, *domain.dump_event(step.events[0])],
    )
    with Ledger(postgres_db) as ledger:
        assert (ledger.job(A).state, len(ledger.jobs())) == ("queued", 11)
        ledger.hit(A)
    assert record(2) == ["shop:Placed", "created.v1", "shop:Placed"]
    assert "1 of the ledger's events were in another application's table" in caplog.text


def test_a_sqlite_file_is_shared_only_when_asked(tmp_path):
    path = tmp_path / "shop.db"
    with closing(sqlite3.connect(path, isolation_level=None)) as shop:
        shop.executescript("CREATE TABLE orders (id); INSERT INTO orders VALUES (7)")
        with pytest.raises(StoreError, match=r"add \?shared=true"):
            Ledger(path)
        with pytest.raises(StoreError, match="there is no ledger"):
            Ledger(f"{path}?shared=true", create=False)
        with Ledger(f"{path}?shared=true") as ledger:
            ledger.enqueue(A)
        shop.execute("VACUUM")
        with Ledger(path) as ledger:
            assert (ledger.rebuild(), ledger.verify()) == (1, {})
        names = {name for (name,) in shop.execute("SELECT tbl_name FROM sqlite_master")}
        assert {name for name in names if not name.startswith(("rl_", "sqlite_"))} == {"orders"}
        assert shop.execute("SELECT id FROM orders").fetchall() == [(7,)]


def test_closing_a_ledger_leaves_the_application_its_lock(tmp_path, cli):
    with closing(sqlite3.connect(cli.db, isolation_level=None)) as shop:
        shop.execute("CREATE TABLE orders (id)")
        with Ledger(f"{cli.db}?shared=true"):
            shop.execute("INSERT INTO orders VALUES (1)")
        cli("jobs")  # were it to think itself the last, it would delete the log
        assert (tmp_path / "ledger.db-wal").exists()


@pytest.mark.parametrize(
    "db",
    [
        *("host=x dbname=y", "dbname=y", "service=shop", "Server=x;Database=y", "password=hunter2"),
        *("postgres:/x/y", "mysql://x/y", "sqlite:shop.db", "shop.db?shared=1", "shop.db?shared"),
        *("shop.db?schema=jobs", "shop.db?share=true"),
    ],
)
def test_what_is_not_a_path_creates_no_file(db, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InvalidInput, match="SQLite path") as refused:
        Ledger(db)
    assert ("hunter2" in str(refused.value), list(tmp_path.iterdir())) == (False, [])
