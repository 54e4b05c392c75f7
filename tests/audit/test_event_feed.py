import asyncio
import runpy
import sqlite3
import threading
from collections import defaultdict
from contextlib import aclosing, closing
from itertools import islice
from pathlib import Path

import pytest

from retryledger import AsyncLedger, Config, InvalidInput, Ledger, Select
from retryledger.testing import Harness

A, B = "https://api.example/a", "https://api.example/b"


def test_the_feed_has_every_event_once_and_resumes_from_any_position(db):
    config = Config(kinds={"default": {"handlers": [lambda completion: None]}})
    with Harness([500, 200], config=config, db=db) as harness:
        ledger = harness.ledger
        id = ledger.enqueue(A).job.id
        harness.run("1h")
        events = list(ledger.events())
        assert len(events) == ledger.rebuild()
        assert {event.job_id for event in events} == {id}
        own = [(e.type, e.version, e.data) for e in events if e.stream == id]
        assert own == [(e.type, e.version, e.data) for e in ledger.history(id).events if e.version]
        for number, event in enumerate(events, 1):
            assert list(ledger.events(after=event.position)) == events[number:]
        assert list(ledger.events(after=10**30)) == []
        many = [receipt.job.id for receipt in ledger.enqueue_many(f"{B}/{n}" for n in range(300))]
        assert [event.job_id for event in ledger.events(events[-1].position)] == many


def test_a_follower_misses_nothing_while_others_write_at_once(shared_db):
    def write(name):
        with Ledger(shared_db) as writer:
            for number in range(15):
                writer.pause(writer.enqueue(f"{A}/{name}/{number}").job)

    with Ledger(shared_db) as ledger, closing(ledger.events(follow=True)) as feed:
        writers = [threading.Thread(target=write, args=[name]) for name in range(3)]
        for writer in writers:
            writer.start()
        seen = list(islice(feed, 90))
        for writer in writers:
            writer.join()
        assert seen == list(ledger.events())
    stories = defaultdict(list)
    for event in seen:
        stories[event.job_id].append(event.type)
    assert list(stories.values()) == [["created", "paused"]] * 45


def test_a_purge_of_the_latest_events_hides_no_later_one(db):
    with Harness(db=db) as harness:
        ledger = harness.ledger
        ledger.enqueue(A, tag="leaving")
        harness.run()
        position = list(ledger.events())[-1].position
        ledger.purge(Select(tag="leaving"))
        id = ledger.enqueue(B).job.id
        found = [(e.type, e.job_id) for e in ledger.events(after=position)]
    assert found[-2:] == [("purged", None), ("created", id)]


def test_an_async_follower_wakes_for_a_new_event(tmp_path):
    async def follow():
        async with AsyncLedger(tmp_path / "l.db") as ledger:
            await ledger.enqueue(A)
            async with aclosing(ledger.events(follow=True)) as feed:
                first, waiting = await anext(feed), asyncio.ensure_future(anext(feed))
                await ledger.enqueue(B)
                assert [first, await waiting] == [event async for event in ledger.events()]
            return first.data["url"]

    assert asyncio.run(follow()) == A


@pytest.mark.parametrize("after", [-1, "7", None])
def test_a_bad_position_is_refused_at_the_call(after):
    with Ledger(":memory:") as ledger, pytest.raises(InvalidInput, match="position"):
        ledger.events(after=after)


def test_the_example_projection_counts_each_event_once_though_it_is_interrupted():
    example = runpy.run_path(Path(__file__).parents[2] / "examples/own_projection.py")
    config = Config(policy={"jitter": 0})
    with (
        Harness([500, 200], config=config) as harness,
        closing(sqlite3.connect(":memory:")) as report,
    ):
        harness.ledger.enqueue(A, tag="shop")
        harness.run("1h")
        report.executescript(example["TABLES"])
        report.execute(
            "CREATE TRIGGER crash BEFORE DELETE ON waiting BEGIN SELECT raise(FAIL, 'crash'); END"
        )
        with pytest.raises(sqlite3.IntegrityError):
            example["project"](harness.ledger, report)
        report.execute("DROP TRIGGER crash")
        for _ in range(2):
            example["project"](harness.ledger, report)
        assert report.execute("SELECT * FROM delivered").fetchall() == [
            ("shop", pytest.approx(120))
        ]
