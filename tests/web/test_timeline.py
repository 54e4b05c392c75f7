from datetime import UTC, datetime
from xml.etree.ElementTree import fromstring

import pytest
from hypothesis import given
from hypothesis import strategies as st

from retryledger.adapters.html.plots import plot
from retryledger.adapters.html.timeline import HOUR, SHADES, Bins, Timeline, shade
from retryledger.domain.outcomes import FAILURES, Outcome
from retryledger.domain.time import to_micros

START, END = (to_micros(datetime(year, 1, 1, tzinfo=UTC)) for year in (1900, 9000))
DAY = Bins.covering(0, 24 * HOUR - 1)


def heights(timeline, **options):
    svg = fromstring(plot(timeline, "Sent", 100, **options))
    return [
        (rect.get("class"), float(rect.get("height"))) for rect in svg.iterfind(".//rect[@class]")
    ]


@given(st.integers(0, 10**16), st.integers(0, 15).flatmap(lambda n: st.integers(0, 10**n)))
def test_the_labels_that_a_phone_keeps_have_a_date(first, span):
    kept = list(Bins.covering(first, first + span).ticks().values())[::2]
    assert any(letter.isalpha() for label in kept for letter in label)


@given(st.integers(START, END), st.integers(0, 18).flatmap(lambda n: st.integers(0, 10**n)))
def test_any_period_fits_a_hundred_intervals_and_has_a_few_labels(first, length):
    last = min(END, first + length)
    bins = Bins.covering(first, last)
    assert 0 == bins.index(first) <= bins.index(last) < bins.count <= 100
    assert 2 <= len(bins.ticks()) <= 9
    assert len(heights(Timeline(bins, [(bins.index(last), "ok", 1)]))) == 1


def test_labels_fall_on_round_times_and_midnight_names_the_day():
    bins = Bins.covering(20 * HOUR + 7, 27 * HOUR)
    assert list(bins.ticks().values())[:6] == ["20:00", "21:00", "22:00", "23:00", "2 Jan", "01:00"]


@pytest.mark.parametrize("outcome", Outcome)
def test_no_failure_is_coloured_as_a_success_or_the_reverse(outcome):
    assert shade(outcome) in SHADES
    assert (shade(outcome) not in ("ok", "unknown")) == (outcome in FAILURES)


def test_a_column_stacks_its_outcomes_in_proportion():
    timeline = Timeline(DAY, [(3, "ok", 6), (3, "timeout", 1), (3, "connection", 3)])
    assert heights(timeline) == [("ok", 100), ("silent", 40)]


def test_plots_given_one_peak_share_a_scale():
    assert heights(Timeline(DAY, [(0, "ok", 5)]), peak=20) == [("ok", 25)]


def test_one_submission_beside_a_million_still_shows():
    assert heights(Timeline(DAY, [(0, "ok", 10**6), (1, "ok", 1)])) == [("ok", 100), ("ok", 3)]
