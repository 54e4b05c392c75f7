"""Deleting whole histories: by age, which keeps the counts, and by subject, which keeps nothing."""

import asyncio
import random
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
import pytest
from processes import until
from prometheus_client import generate_latest

from retryledger import AsyncLedger, InvalidInput, Kind, Ledger, NotFound, Request, Select, Worker
from retryledger.adapters.store import erasing
from retryledger.handlers import publish
from retryledger.metrics import collector
from retryledger.services.upkeep import purge as purging

URL = "https://api.example/hook"
THEIRS = "https://zebra.example/hook"
INCIDENT = Path(__file__).parents[2] / "examples/incident/incident.log"


@pytest.fixture
def db(shared_db):
    return shared_db


def totals(ledger):
    """Every answer that has to outlast a purge by age."""
    found = {}
    for by in ("url", "kind", "host", "tag,day,outcome"):
        audit = ledger.audit(by=by, top=100)
        rows = [(g.url, g.kind, g.host, g.tag, g.day, g.outcome, g.submissions) for g in audit.top]
        found[by] = audit.submissions, audit.urls, rows
    return found


def counters(ledger):
    lines = generate_latest(collector(ledger)).decode().splitlines()
    return {line for line in lines if "_total{" in line and not line.endswith(" 0.0")}


def everything(ledger):
    """All that the store holds, as text."""

    def dump(transaction):
        names = transaction.session.tables()
        tables = [name for name in names if not name[-1].isdigit() and name.startswith("rl_")]
        rows = [row for t in tables for row in transaction.session.execute(f"SELECT * FROM {t}")]
        return repr([[bytes(v) if isinstance(v, memoryview) else v for v in row] for row in rows])

    return ledger._context().store.read(dump)


def test_by_age_the_jobs_go_and_the_totals_and_metrics_stay(harness):
    replies = {f"{URL}/0": [500, 200], f"{URL}/1": [404], "*": [200]}
    h = harness(replies, kinds={"hook": Kind(once=True, handlers=[lambda done: None])})
    for day in range(3):
        for number in range(5):
            h.ledger.enqueue(f"{URL}/{number % 3}", kind="hook", tag=["a", None][number % 2])
        h.run("5h" if day == 0 else "2d")
    before, metrics = totals(h.ledger), counters(h.ledger)
    planned = h.ledger.purge(older_than="3d", dry_run=True)
    assert (planned.jobs, sum(h.ledger.counts().values())) == (10, 15)
    assert h.ledger.purge(Select(tag="a"), older_than="3d").jobs == 6
    assert h.ledger.verify() == {}
    assert h.ledger.purge(older_than="3d").jobs == 4  # it adds to the same days' counts
    assert (sum(h.ledger.counts().values()), totals(h.ledger)) == (5, before)
    assert h.ledger.purge(older_than="1d").jobs == 5
    h.ledger.rebuild()
    assert (h.ledger.jobs(), totals(h.ledger), counters(h.ledger)) == ([], before, metrics)
    assert {item.type for item in h.ledger.events()} == {"day_purged", "purged"}


def test_by_age_it_spares_what_is_live_or_still_limited(harness):
    put_off = httpx.Response(401, headers={"retry-after": "80000"})
    kinds = {
        "feed": Kind(every="20d"),
        "free": Kind(policy={"budget": None, "retry_after_statuses": []}),
        "slow": Kind(policy={"budget": None, "handler_delay": "9d"}, handlers=[lambda done: 1 / 0]),
    }
    h = harness({f"{URL}/put-off": [put_off], "*": [200]}, kinds=kinds)
    h.ledger.enqueue(f"{URL}/later", delay="30d")
    h.ledger.pause(h.ledger.enqueue(f"{URL}/paused").job)
    h.ledger.enqueue(f"{URL}/recurs", kind="feed")
    h.ledger.enqueue(f"{URL}/handled", kind="slow")
    h.ledger.enqueue(f"{URL}/budgeted")
    h.ledger.enqueue(f"{URL}/unlimited", kind="free")
    h.run("1h")

    def purged():
        before = {job.url for job in h.ledger.jobs()}
        report = h.ledger.purge(older_than=0)
        gone = before - {job.url for job in h.ledger.jobs()}
        assert (report.jobs, report.cancelled) == (len(gone), 0)
        return [url.rpartition("/")[2] for url in gone], report.spared

    assert purged() == (["unlimited"], 5)
    h.run("23h")
    assert purged() == (["budgeted"], 4)


def test_by_tag_nothing_of_the_subject_remains(harness, db, tmp_path):
    theirs = "https://zebra-corp.example/zebra-hook"
    kinds = {"hook": Kind(once=True, handlers=[lambda done: None])}
    replies = {theirs: [httpx.Response(500, text="zebra says no"), 200], "*": [200]}
    h = harness(replies, kinds=kinds, hosts={"*": {"rate": "100/1h"}})

    def send(**more):
        options = {"tag": "zebra-7", "body": "zebra body", "headers": {"x-a": "zebra"}}
        return h.ledger.enqueue(theirs, kind="hook", **options, **more).job

    h.ledger.enqueue(URL, kind="hook", tag="other")
    ids = [send().id]
    h.run("3d")
    assert h.ledger.purge(older_than="1d").jobs == 2
    ids += [send(key="zebra-key").id, send(delay="9d").id]
    kept = h.ledger.enqueue(URL, tag="other").job
    h.run("1m")
    h.ledger.pause(Select(tag="zebra-7"))
    metrics = counters(h.ledger)
    assert "zebra" in everything(h.ledger)

    report = h.ledger.purge(Select(tag="zebra-7"))
    assert (report.jobs, report.cancelled, report.spared) == (2, 1, 0)
    h.ledger.export(tmp_path / "export.jsonl")
    files = [path.read_bytes().decode("latin-1") for path in tmp_path.iterdir()]
    for text in (everything(h.ledger), *files):
        assert [word for word in ("zebra", *ids) if word in text] == []
    assert [job.id for job in h.ledger.jobs(Select(host="api.example"))] == [kept.id]
    assert (h.ledger.audit().submissions, h.ledger.audit().urls) == (2, 1)
    assert counters(h.ledger) == metrics
    sent = len(h.requests)
    h.run("10d")
    assert len(h.requests) == sent


def test_a_url_takes_the_jobs_that_have_moved_away_from_it(harness):
    h = harness()
    for key in ("sent", "unsent"):
        h.ledger.enqueue(THEIRS, key=key)
        if key == "sent":
            h.run("2h")
        h.ledger.enqueue(f"{URL}/{key}", key=key)
    kept = h.ledger.enqueue(f"{URL}/sent", key="never moved").job
    h.run("2h")
    with pytest.raises(InvalidInput, match="several jobs have had that URL"):
        h.ledger.purge(THEIRS)
    assert h.ledger.purge(Select(url=THEIRS, kind="other")).jobs == 0
    assert h.ledger.purge(Select(url=THEIRS)).jobs == 2
    assert "zebra" not in everything(h.ledger)
    assert [job.id for job in h.ledger.jobs()] == [kept.id]


def test_a_job_takes_the_events_that_were_published_about_it(harness):
    h = harness(kinds={"watched": Kind(handlers=[publish(URL)])})
    job, _ = (h.ledger.enqueue(url, kind="watched").job for url in (THEIRS, f"{URL}/other"))
    h.run("1h")
    assert (h.ledger.purge(job).jobs, len(h.ledger.jobs())) == (2, 2)
    assert "zebra" not in everything(h.ledger)


def test_a_tag_takes_what_its_job_sent_before_it_had_the_tag(harness):
    h = harness(hosts={"*": {"rate": "9/30d"}})
    for tag in (None, "late"):
        h.ledger.enqueue(THEIRS, key="stock", tag=tag)
        h.run("2d")
    assert h.ledger.purge(older_than="1d").jobs == 1
    h.ledger.purge(Select(tag="late"))
    assert "zebra" not in everything(h.ledger)


def test_a_tag_takes_a_follow_up_that_is_made_during_the_purge(harness, monkeypatch):
    h = harness(kinds={"page": Kind(handlers=[lambda done: done.enqueue(f"{THEIRS}/image")])})
    h.ledger.enqueue(THEIRS, kind="page", tag="zebra")
    purge_batch = purging._purge_batch

    def after_a_worker(*arguments):
        h.run()
        return purge_batch(*arguments)

    monkeypatch.setattr(purging, "_purge_batch", after_a_worker)
    assert h.ledger.purge(Select(tag="zebra")).jobs == 2
    assert "zebra" not in everything(h.ledger)


@pytest.mark.parametrize("host", ["api.example", "*.example", "*"])
def test_purging_a_hosts_last_job_does_not_lift_its_rate(harness, host):
    h = harness(hosts={host: {"rate": "1/1h"}})
    for _ in range(3):
        h.ledger.enqueue(URL, key="order")
        h.run("1m")
        h.ledger.purge(Select(key="order"))
    assert len(h.requests) == 1


def test_a_url_takes_its_guarded_calls_and_their_circuit(harness):
    ledger, url = harness().ledger, "https://zebra.example/services/T1/B1/abcdefghijklmnopq"
    client = ledger.guard(httpx.Client(transport=httpx.MockTransport(lambda _: replies.pop())))
    replies = [httpx.Response(500), httpx.Response(500), httpx.Response(200)]
    for body in "abc":
        client.post(url, content=body)
    report = ledger.purge(Select(url=url))
    assert (report.jobs, report.imported) == (2, 1)
    assert "zebra" not in everything(ledger)


def two_customers(ledger):
    """Enough rows, of enough sizes, for SQLite to split pages and leave copies behind."""
    names = random.Random(1).choices(["zebra", "horse"], k=400)
    for start in range(0, len(names), 100):
        ledger.enqueue_many(
            Request(f"https://{name}.example/{n}", tag=name, body=name.upper() * (1 + n % 90))
            for n, name in enumerate(names[start : start + 100], start)
        )


def leave_a_copy(path):
    """A page that is split leaves one only now and then. This leaves one for certain."""
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.executescript(
            "PRAGMA secure_delete = OFF;"
            "INSERT INTO rl_blobs VALUES ('copy', 'a', 'payload', 0, 'ZEBRA');"
            "DELETE FROM rl_blobs WHERE job_id = 'copy'"
        )


def on_disk(folder):
    return b"".join(path.read_bytes() for path in folder.iterdir())


@pytest.mark.parametrize("how", ["purge", "forget", "prune", "age"])
def test_every_eraser_leaves_no_copy_in_a_shared_file_and_renumbers_no_row(tmp_path, how):
    with closing(sqlite3.connect(tmp_path / "shop.db", isolation_level=None)) as shop:
        shop.executescript("CREATE TABLE orders (x); INSERT INTO orders (rowid) VALUES (7), (90)")
        with Ledger(f"{tmp_path}/shop.db?shared=true") as ledger:
            two_customers(ledger)
            theirs = [receipt.job for receipt in ledger.cancel(Select(tag="zebra"))]
            kept = ledger.jobs(Select(tag="horse"), limit=9999)
            leave_a_copy(tmp_path / "shop.db")
            {
                "purge": lambda: ledger.purge(Select(tag="zebra")),
                "forget": lambda: ledger.forget(theirs),
                "prune": lambda: ledger.prune(older_than=0, finished=True),
                "age": lambda: ledger.purge(older_than=0),
            }[how]()
            assert (ledger.jobs(Select(tag="horse"), limit=9999), ledger.verify()) == (kept, {})
            left = on_disk(tmp_path)
        assert shop.execute("SELECT rowid FROM orders").fetchall() == [(7,), (90,)]
    assert (b"ZEBRA" in left, b"zebra" in left) == (False, how in ("forget", "prune"))


def test_a_purge_that_was_interrupted_is_finished_by_the_next(tmp_path, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with Ledger(tmp_path / "ledger.db") as ledger:
        two_customers(ledger)
        monkeypatch.setattr(erasing, "_rewrite", interrupt)
        with pytest.raises(KeyboardInterrupt):
            ledger.purge(Select(tag="zebra"))
        monkeypatch.undo()
    leave_a_copy(tmp_path / "ledger.db")
    assert b"ZEBRA" in on_disk(tmp_path)
    with Ledger(tmp_path / "ledger.db") as ledger:
        assert ledger.purge(Select(tag="zebra")).jobs == 0
        assert b"zebra" not in on_disk(tmp_path).lower()


def test_what_an_open_transaction_keeps_in_the_log_is_reported(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(erasing, "_CHECKPOINT_TRIES", 1)
    with Ledger(tmp_path / "ledger.db") as ledger:
        ledger.enqueue(THEIRS, tag="zebra")
        with closing(sqlite3.connect(tmp_path / "ledger.db")) as reader:
            reader.execute("BEGIN")
            reader.execute("SELECT * FROM rl_view_jobs").fetchall()
            ledger.purge(Select(tag="zebra"))
    assert "stay in the -wal file" in caplog.text


@pytest.mark.parametrize("asking", [{"trigger": "auto"}, {"if_new": True}])
def test_by_age_a_cancel_stays_for_as_long_as_the_job_is_asked_for(harness, asking):
    h = harness()
    h.ledger.cancel([h.ledger.enqueue(url).job for url in (URL, THEIRS)])
    for _ in range(9):
        h.run("11h")
        h.ledger.enqueue(URL, **asking)
        h.ledger.purge(older_than="12h")
    assert ([job.url for job in h.ledger.jobs()], h.requests) == ([URL], [])
    h.run("2d")
    assert h.ledger.purge(older_than="12h").jobs == 1


def test_by_age_guarded_calls_keep_their_counts_and_lose_their_urls(harness):
    h = harness()
    answer = httpx.MockTransport(lambda request: httpx.Response(int(request.url.params["status"])))
    client = h.ledger.guard(httpx.Client(transport=answer))
    for status in (200, 200, 404, 500):
        client.get(f"https://api.example/users/zebra@mail.example?status={status}")
    before = h.ledger.audit(by="host,outcome").top
    h.run("3d")
    h.ledger.purge(older_than="1d")
    assert "zebra" not in everything(h.ledger)
    counted = h.ledger.audit(by="host,outcome").top
    assert [(g.host, g.outcome, g.submissions) for g in counted] == [
        (g.host, g.outcome, g.submissions) for g in before
    ]


def test_a_job_that_is_made_again_has_new_idempotency_keys_and_positions(harness):
    h = harness()
    for _ in range(3):
        last = max((item.position for item in h.ledger.events()), default=0)
        h.ledger.enqueue(URL, key="order-7")
        h.run()
        assert next(h.ledger.events(last)).type == "created"
        assert h.ledger.purge(Select(key="order-7")).jobs == 1
    assert len({sent.request.headers["idempotency-key"] for sent in h.requests}) == 3


def test_a_name_must_be_one_job_and_something_must_be_asked_for(harness):
    ledger = harness().ledger
    first, second = (ledger.enqueue(URL, body=body).job for body in "ab")
    for targets, error, cause in [
        (None, InvalidInput, "name a job"),
        (Select(), InvalidInput, "say what to purge"),
        (URL, InvalidInput, "several jobs match"),
        ([first, f"{URL}/typo"], NotFound, "no job matches"),
        ([7], InvalidInput, "name a job"),
    ]:
        with pytest.raises(error, match=cause):
            ledger.purge(targets)
    assert ledger.purge(Select(kind="default")).spared == 2
    assert ledger.purge(first.id).jobs == 1
    assert [job.id for job in ledger.jobs()] == [second.id]


def test_a_reply_for_a_job_purged_in_flight_is_dropped(shared_db, server):
    release = server.hold("slow")

    async def main():
        async with AsyncLedger(shared_db) as ledger:
            async with Worker(ledger):
                await ledger.enqueue(server.url("/slow"), tag="gone")
                await asyncio.to_thread(until, lambda: server.seen)
                assert (await ledger.purge(Select(tag="gone"))).cancelled == 1
                release()
                await ledger.enqueue(server.url("/next"))
                await asyncio.to_thread(until, lambda: len(server.seen) == 2)
            assert [(job.url, job.state) for job in await ledger.jobs()] == [
                (server.url("/next"), "succeeded")
            ]
            assert await ledger.verify() == {}

    asyncio.run(main())


def test_nor_is_it_stored_under_a_new_job_with_the_same_key(harness):
    def purge_and_ask_again(request):
        h.ledger.purge(Select(key="order"))
        h.ledger.enqueue(URL, key="order", delay="1h")
        return httpx.Response(200, text="zebra")

    h = harness([purge_and_ask_again], hosts={"*": {"min_interval": 60}})
    h.ledger.enqueue(THEIRS, key="order")
    h.run()
    assert "zebra" not in everything(h.ledger)


@pytest.fixture
def any_cli(quick_cli, shared_db):
    quick_cli.db = shared_db
    return quick_cli


def test_a_log_that_is_imported_again_after_a_purge_adds_only_what_is_new(any_cli, shared_db):
    line = '{} - - [14/Mar/2024:09:{:02}:00 +0000] "POST /jobs HTTP/1.1" 500 12 "-" "ua"\n'
    for client, minutes, total in [
        ("203.0.113.7", [10, 11, 11, 12], 4),
        ("203.0.113.7", [10, 11, 11, 12, 12, 13], 6),  # the log has grown
        ("203.0.113.8", [9, 11], 8),  # another machine's, of the same time
        ("203.0.113.7", [11, 12], 8),
    ]:
        (any_cli.folder / "a.log").write_text("".join(line.format(client, m) for m in minutes))
        any_cli("replay", "a.log", "--db", shared_db)
        any_cli("purge", "--older-than", "90d")
        assert any_cli.json("audit")["submissions"] == total


@pytest.mark.parametrize("flags", [[], ["--replace"]])
def test_by_age_a_url_that_is_still_busy_loses_its_old_requests(any_cli, monkeypatch, flags):
    def import_up_to(days, *more):
        times = [start + timedelta(days=day, seconds=n) for day in range(days) for n in range(300)]
        lines = (line.format(at.strftime("%d/%b/%Y:%H:%M:%S")) for at in times)
        (any_cli.folder / "a.log").write_text("".join(lines))
        any_cli("replay", "a.log", "--db", any_cli.db, *more)

    monkeypatch.setattr(purging, "_REQUESTS_PER_COMMIT", 250)
    line = '203.0.113.7 - - [{} +0000] "GET /jobs HTTP/1.1" 200 12 "-" "ua"\n'
    start = datetime.now(UTC) - timedelta(days=3, hours=1)
    import_up_to(2)
    import_up_to(2, *flags)
    import_up_to(3)
    planned = any_cli.json("purge", "--older-than", "36h", "--dry-run")
    assert any_cli.json("purge", "--older-than", "36h") == planned | {"dry_run": False}
    assert planned["imported"] == 600
    import_up_to(4)
    with Ledger(any_cli.db) as ledger:
        assert (ledger.audit().submissions, len(ledger.submissions())) == (1200, 600)
        assert ledger.verify() == {}
        assert ledger.purge(older_than=0).imported == 600
        assert (ledger.audit().submissions, ledger.verify()) == (1200, {})


def test_by_age_polls_stay_in_the_audit(harness):
    accepted = httpx.Response(202, headers={"location": URL})
    h = harness([accepted, accepted, 200], kinds={"report": Kind(poll="location")})
    h.ledger.enqueue(URL, kind="report", json={})
    h.run("3d")
    assert h.ledger.purge(older_than="1d").jobs == 1
    assert h.ledger.audit(by="day").polls == 2


def test_by_age_a_refused_connection_stays_out_of_the_requests(harness):
    h = harness([httpx.ConnectError("refused"), 200])
    for _ in range(2):
        h.ledger.enqueue(URL)
        h.run("2d")
        before = h.ledger.audit()
        h.ledger.purge(older_than="1d")
        assert h.ledger.audit().requests == before.requests == before.submissions - 1


def test_a_once_key_has_the_same_idempotency_key_after_a_purge(harness):
    h = harness(kinds={"hook": Kind(once=True)})
    for _ in range(2):
        h.ledger.enqueue(URL, kind="hook", key="order-42")
        h.run("3d")
        assert h.ledger.purge(older_than="1d").jobs == 1
    first, second = (sent.request.headers["idempotency-key"] for sent in h.requests)
    assert first == second


def test_purging_the_first_job_of_an_ordering_key_releases_the_next(harness):
    h = harness()
    first = h.ledger.enqueue(THEIRS, ordering_key="order-1", delay="9d").job
    h.ledger.enqueue(URL, ordering_key="order-1")
    h.run("1h")
    assert h.requests == []
    h.ledger.purge(first)
    h.run()
    assert len(h.requests) == 1


def test_the_command_purges_imported_history_by_name_and_by_age(any_cli, shared_db):
    any_cli("replay", INCIDENT, "--db", shared_db)
    with Ledger(shared_db) as ledger:
        busiest = ledger.audit().top[0]
        assert (
            "Would purge 0 jobs and 1,475 recorded requests"
            in any_cli("purge", "--older-than", "1d", "--dry-run").stdout
        )
        assert ledger.purge(older_than="36500d").imported == 0
        assert any_cli.json("purge", busiest.url)["imported"] == busiest.submissions
        before = totals(ledger)
        assert ledger.purge(older_than="1d").imported == 1475 - busiest.submissions
        assert (totals(ledger), ledger.verify()) == (before, {})
        assert repr(busiest.url) not in everything(ledger)
