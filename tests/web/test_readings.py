import queue

import pytest
import web_stores
from processes import until
from web_client import fetch, words

from retryledger import StoreUnavailable
from retryledger.testing import Harness
from retryledger.web import dashboard, diagnoses
from retryledger.web import readings as watching


class Readings:
    """Each reading lasts until the test hands it a result."""

    def __init__(self):
        self.results, self.started = queue.Queue(), 0

    def __call__(self):
        self.started += 1
        if isinstance(result := self.results.get(timeout=60), Exception):
            raise result
        return result


def test_a_quick_reading_is_made_afresh_for_each_page():
    watch = watching.BackgroundReading(iter(["first", "second"]).__next__)
    assert [watch.look(), watch.look()] == [("first", False), ("second", False)]


def test_a_slow_reading_is_shared_and_no_page_waits_for_it(monkeypatch):
    now, readings = [0.0], Readings()
    monkeypatch.setattr(watching, "monotonic", lambda: now[0])
    monkeypatch.setattr(watching, "_PATIENCE", 0)
    watch = watching.BackgroundReading(readings)
    assert watch.look() == watch.look() == (None, True)
    until(lambda: readings.started)
    now[0] = 2
    readings.results.put("first")
    until(lambda: watch.look() == ("first", False))
    assert readings.started == 1

    now[0] = 23
    assert watch.look() == ("first", True)
    readings.results.put("second")
    until(lambda: watch.look()[0] == "second")
    readings.results.put("third")


def test_each_page_shows_what_it_has_and_reloads_while_its_readings_are_under_way(
    busy, monkeypatch
):
    monkeypatch.setattr(watching.BackgroundReading, "look", lambda _: (None, True))
    app, job = dashboard(busy.ledger), busy.ledger.job(web_stores.LOOPING)
    for path in ("/", "/hosts", "/hosts?host=down.example", "/kinds", "/loops", f"/jobs/{job.id}"):
        page = fetch(app, path).text
        assert 'http-equiv="refresh"' in page
        assert ("24 of 24" if job.id in path else "Still reading") in words(page), path


def test_a_failed_reading_is_raised_and_then_tried_again():
    readings = Readings()
    watch = watching.BackgroundReading(readings)
    readings.results.put(StoreUnavailable("locked"))
    readings.results.put("well again")
    with pytest.raises(StoreUnavailable):
        watch.look()
    assert watch.look() == ("well again", False)


@pytest.fixture
def logged(shared_db, tmp_path):
    """Imports jobs sent once a minute, and gives the text of the loops page."""

    def loops_page(jobs, **options):
        log = web_stores.write_loops(tmp_path / "a.log", jobs, **options)
        web_stores.import_log(log, shared_db)
        with Harness(db=shared_db) as harness:
            harness.clock.advance("2h")
            return words(fetch(dashboard(harness.ledger), "/loops").text)

    return loops_page


@pytest.mark.parametrize(
    ("method", "status", "times", "loops"),
    [
        ("GET", 500, 7, False),
        ("GET", 500, 8, True),
        ("POST", 200, 24, False),
        ("POST", 200, 25, True),
        ("GET", 200, 60, False),
    ],
)
def test_a_current_loop_has_the_usual_thresholds(logged, method, status, times, loops):
    text = logged(
        [{"url": "/a?page=https://shop.example/", "method": method}], times=times, statuses=[status]
    )
    assert ("1 loop in" if loops else "No loops") in text


def test_what_was_not_read_is_admitted(logged, monkeypatch):
    monkeypatch.setattr(diagnoses, "_MOST_ROWS", 15)
    text = logged([{"url": f"/{n}"} for n in range(5)])
    assert "2 loops in" in text
    assert "3 repeating jobs went unread" in text
