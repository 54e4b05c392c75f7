"""One damaged row costs at most its own job, and is named."""

import json

import pytest
from typer.testing import CliRunner

from retryledger import Config, Kind, Ledger, Select, StoreError, domain
from retryledger.cli import application
from retryledger.testing import Harness

URLS = [f"https://api.example/{n}" for n in range(4)]
BAD = URLS[1]
ID = domain.job_id(BAD)

SNAPSHOT = "UPDATE rl_jobs SET snapshot = {} WHERE id = ?"
EVENT = "UPDATE rl_events SET {} WHERE originator_id = ? AND originator_version = {}"
SNAPSHOTS = {
    "cut short": SNAPSHOT.format("substr(snapshot, 1, 30)"),
    "null": SNAPSHOT.format("NULL"),
    "another job's": SNAPSHOT.format(
        "(SELECT max(snapshot) FROM rl_jobs j WHERE j.id <> rl_jobs.id)"
    ),
    "behind its events": SNAPSHOT.format("""replace(snapshot, '"version":3', '"version":2')"""),
}
EVENTS = {
    "the first is garbage": EVENT.format("state = 'garbage'", 1),
    "one has no known topic": EVENT.format("topic = 'hix'", 2),
    "the last is empty": EVENT.format("state = ''", 3),
    "one is missing": "DELETE FROM rl_events WHERE originator_id = ? AND originator_version = 2",
}


def spoil(ledger, sql, *params):
    ledger._store.write(lambda t: t.session.execute(sql, *(params or [ID])))


def sent(h):
    return sorted(str(request.url) for _, request in h.requests)


@pytest.fixture
def h(shared_db):
    """Four jobs that are due. The one that will be damaged has three events."""
    with Harness(db=shared_db) as made:
        made.ledger.enqueue_many(URLS)
        made.ledger.hit(BAD)
        made.ledger.hit(BAD)
        yield made


def verified(db):
    done = CliRunner().invoke(application(), ["verify", "--db", db, "--json"])
    found = json.loads(done.stdout)
    assert done.exit_code == (not found["ok"])
    return {(damage["id"], damage["part"]) for damage in found["damaged"]}


@pytest.mark.parametrize("damage", SNAPSHOTS)
def test_a_damaged_snapshot_is_made_again_from_the_events(h, shared_db, damage, caplog):
    spoil(h.ledger, SNAPSHOTS[damage])
    assert verified(shared_db) == {(ID, "snapshot")}
    assert sorted(job.url for job in h.ledger.jobs()) == URLS
    h.run("1h")
    assert (sent(h), h.ledger.job(BAD).hits, h.ledger.verify()) == (URLS, 2, {})
    assert f"job={ID} decision=damaged" in caplog.text


def test_a_job_whose_row_is_gone_comes_back_when_it_is_asked_for(h):
    spoil(h.ledger, "DELETE FROM rl_jobs WHERE id = ?")
    assert h.ledger.enqueue(BAD).job.hits == 2
    h.run("1h")
    assert sent(h) == URLS


def test_text_that_is_not_utf8_spoils_only_its_row(tmp_path):
    with Harness(db=tmp_path / "ledger.db") as h:
        h.ledger.enqueue_many(URLS)
        spoil(h.ledger, SNAPSHOT.format("CAST(x'7bff' AS TEXT)"))
        spoil(h.ledger, EVENT.format("topic = CAST(x'ff' AS TEXT)", 1), domain.job_id(URLS[2]))
        h.run("1h")
        assert sent(h) == [url for url in URLS if url != URLS[2]]
        assert h.ledger.verify() == {"damaged_events": 1}


@pytest.mark.parametrize("damage", ["state = 'garbage'", "topic = 'hix'"])
@pytest.mark.parametrize("then", ["run", "rebuild"])
def test_a_new_job_whose_one_event_is_damaged_fails_under_its_own_names(shared_db, damage, then):
    with Harness(config=Config(kinds={"hook": Kind()}), db=shared_db) as h:
        job = h.ledger.enqueue(BAD, kind="hook", key="7", tag="shop").job
        spoil(h.ledger, EVENT.format(damage, 1), job.id)
        assert verified(shared_db) == {(job.id, "event")}
        h.run() if then == "run" else h.ledger.rebuild()
        [failed] = h.ledger.jobs(Select(tag="shop", state="failed"))
        assert (failed.url, failed.kind, failed.key, h.requests) == (BAD, "hook", "7", [])
        h.ledger.rebuild()
        assert h.ledger.verify() == {"damaged_events": 1}
        h.ledger.enqueue(BAD, kind="hook", key="7", trigger="explicit")
        h.run("1h")
        assert sent(h) == [BAD]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_job_that_succeeded_at_once_stays_so_whichever_event_is_damaged(shared_db, version):
    with Harness(db=shared_db) as h:
        h.ledger.enqueue(BAD)
        h.run()
        spoil(h.ledger, EVENT.format("state = ''", version))
        assert h.ledger.job(BAD).state == "succeeded"
        h.ledger.rebuild()
        h.run("1h")
        assert (h.ledger.counts()["succeeded"], len(h.requests)) == (1, 1)
        assert h.ledger.verify() == {"damaged_events": 1}


def test_a_damaged_snapshot_does_not_spoil_the_view_of_jobs(h):
    spoil(h.ledger, SNAPSHOTS["cut short"])
    rows = h.ledger._store.read(lambda t: t.session.execute("SELECT url FROM rl_view_jobs"))
    assert sorted(url for (url,) in rows) == URLS


@pytest.mark.parametrize("damage", EVENTS)
def test_a_job_with_a_damaged_event_goes_on_from_its_snapshot(h, shared_db, damage):
    spoil(h.ledger, EVENTS[damage])
    assert verified(shared_db) == {(ID, "event")}
    key = h.ledger.job(BAD).idempotency_key
    h.run("1h")
    h.ledger.rebuild()
    h.run("1h")
    assert (sent(h), h.ledger.counts()["succeeded"]) == (URLS, 4)
    assert (h.ledger.job(BAD).idempotency_key, h.ledger.verify()) == (key, {"damaged_events": 1})


def test_reading_a_damaged_history_names_the_job_and_the_feed_goes_past_it(h, caplog):
    spoil(h.ledger, EVENTS["the last is empty"])
    with pytest.raises(StoreError, match=f"{ID} is damaged: event 3"):
        h.ledger.history(BAD)
    h.ledger.hit(URLS[0])
    assert [event.type for event in h.ledger.events()] == ["created"] * 4 + ["hit"] * 2
    assert f"job={ID} decision=damaged" in caplog.text


@pytest.mark.parametrize("damage", EVENTS)
def test_with_both_damaged_the_job_fails_and_can_be_sent_again(h, damage):
    spoil(h.ledger, EVENTS[damage])
    spoil(h.ledger, SNAPSHOTS["null"])
    h.run("1h")
    job = h.ledger.job(ID)
    assert (job.state, "history is damaged" in job.reason) == ("failed", True)
    assert (sent(h), h.ledger.counts()["failed"]) == ([u for u in URLS if u != BAD], 1)
    h.ledger.enqueue(BAD, trigger="explicit")
    h.run("1h")
    assert sent(h) == URLS


@pytest.mark.parametrize("damage", EVENTS)
def test_a_backup_survives_a_damaged_event_and_never_resends_its_job(h, tmp_path, damage):
    h.run("1h")
    spoil(h.ledger, EVENTS[damage])
    h.ledger.export(tmp_path / "backup.jsonl")
    with Harness() as restored:
        restored.ledger.restore(tmp_path / "backup.jsonl")
        restored.run("1h")
        counts = restored.ledger.counts()
        assert (counts["succeeded"], counts["failed"], restored.requests) == (3, 1, [])
        assert restored.ledger.verify() == {"damaged_events": 1}


@pytest.mark.parametrize("damage", EVENTS)
def test_a_damaged_job_can_be_purged(h, damage):
    h.run("1h")
    spoil(h.ledger, EVENTS[damage])
    assert h.ledger.purge(ID).jobs == 1
    assert (h.ledger.verify(), h.ledger.audit().submissions) == ({}, 3)


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE rl_blobs SET data = 'garbage' WHERE job_id = ?",
        "UPDATE rl_blobs SET data = NULL WHERE job_id = ?",
        "UPDATE rl_blobs SET data = (SELECT data FROM rl_blobs b WHERE b.job_id <> rl_blobs.job_id "
        "LIMIT 1) WHERE job_id = ?",
        "DELETE FROM rl_blobs WHERE job_id = ?",
    ],
    ids=["garbage", "null", "another job's", "missing"],
)
def test_a_damaged_payload_fails_its_job_until_it_is_enqueued_again(h, shared_db, damage):
    spoil(h.ledger, damage)
    assert verified(shared_db) == {(ID, "payload")}
    h.run("1h")
    job = h.ledger.job(BAD)
    assert (job.state, "payload" in job.reason) == ("failed", True)
    assert sent(h) == [url for url in URLS if url != BAD]
    h.ledger.enqueue(BAD, trigger="explicit")
    h.run("1h")
    assert (sent(h), h.ledger.verify()) == (URLS, {})


def test_a_damaged_result_is_named(h, shared_db):
    h.run("1h")
    spoil(h.ledger, "UPDATE rl_blobs SET data = '[]' WHERE job_id = ? AND role = 'result'")
    with pytest.raises(StoreError, match=f"{ID} is damaged"):
        h.ledger.result(BAD)
    done = CliRunner().invoke(application(), ["verify", "--db", shared_db])
    assert (done.exit_code, f"{ID}  its stored result is damaged" in done.stdout) == (1, True)


@pytest.mark.parametrize("events_too", [False, True])
def test_a_damaged_handler_run_spares_the_others(shared_db, events_too):
    calls = []

    def handler(completion):
        calls.append(completion.url)
        assert calls.count(completion.url) > 1

    config = Config(kinds={"default": Kind(handlers=[handler])})
    with Harness(config=config, db=shared_db) as h:
        h.ledger.enqueue_many(URLS)
        h.run()
        spoil(h.ledger, "UPDATE rl_handler_runs SET snapshot = '{' WHERE job_id = ?")
        if events_too:
            of_run = "originator_id IN (SELECT id FROM rl_handler_runs WHERE job_id = ?)"
            spoil(h.ledger, f"UPDATE rl_events SET state = '' WHERE {of_run}")
        h.run("1h")
        assert [calls.count(url) for url in URLS] == [2, 2 - events_too, 2, 2]
        assert h.ledger.history(BAD).state == "succeeded"


def test_a_ledger_with_a_damaged_event_can_still_be_upgraded(h, shared_db):
    spoil(h.ledger, EVENTS["the first is garbage"])
    spoil(h.ledger, "UPDATE rl_meta SET value = 1 WHERE name = ?", "projections")
    with Ledger(shared_db) as upgraded:
        assert (upgraded.job(BAD).hits, upgraded.counts()["queued"]) == (2, 4)
