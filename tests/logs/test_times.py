import pytest
from logs_samples import AT, URL, read, rows

from retryledger.domain.errors import InvalidInput
from retryledger.projections.submission import UNDATED_BEFORE

HOUR = 3600 * 10**6
WRITTEN = [
    "2025-03-14T13:00:07Z",
    "2025-03-14 13:00:07",
    "2025-03-14 13:00:07,000",
    "2025-03-14T18:30:07.000000000+05:30",
    "2025-03-14 08:00:07-05",
    "2025-03-14 14:00:07 +0100 CET",
    "2025-03-14 06:00:07 PDT",
    "2025/3/14 13:00:07",
    "14/Mar/2025:14:00:07 +0100",
    "14-MAR-25 13:00:07",
    "Fri, 14 Mar 2025 13:00:07 GMT",
    "Fri Mar 14 13:00:07 UTC 2025",
    "Fri Mar 14 2025 14:00:07 GMT+0100 (Central European Time)",
    "March 14th, 2025 at 1:00:07 PM",
    "Mar 14, 2025 @ 13:00:07.000",
    "3/14/2025 1:00:07\N{NARROW NO-BREAK SPACE}pm",
    "14.03.2025 13:00:07",
    "1741957207",
    "1741957207.000",
    "1741957207000",
]


def times(tmp_path, *texts, **options):
    table = "time\turl\n" + "".join(f"{text}\t/a\n" for text in texts)
    return [row.at for row in rows(tmp_path, table, **options)]


@pytest.mark.parametrize("text", [*WRITTEN, "20250314T130007Z", "1741957207000000000"])
def test_each_usual_spelling_gives_the_same_instant(tmp_path, text):
    assert times(tmp_path, text) == [AT]


@pytest.mark.parametrize("text", WRITTEN)
def test_a_time_is_found_within_a_line(tmp_path, text):
    (row,) = rows(tmp_path, f'{text} INFO HTTP Request: GET {URL} "HTTP/1.1 200 OK"')
    assert row.at == AT


def test_a_date_in_the_url_is_not_taken_for_the_lines_time(tmp_path):
    line = f'Mar 14 13:00:07 app: HTTP Request: GET {URL}?since=2020-01-01T00:00Z "HTTP/1.1 200 OK"'
    assert rows(tmp_path, line, year=2025)[0].at == AT


def test_spellings_may_be_mixed_and_fractions_are_kept(tmp_path):
    found = times(tmp_path, "1741957207.25", "2025-03-14 13:00:07.5", "14 Mar 2025 12:00:07 AM")
    assert found == [AT + 250_000, AT + 500_000, AT - 13 * HOUR]


@pytest.mark.parametrize("zone", ["Europe/Paris", "+01:00"])
def test_the_timezone_applies_only_to_times_without_one(tmp_path, zone):
    assert times(tmp_path, "2025-03-14 14:00:07", WRITTEN[0], timezone=zone) == [AT, AT]


def test_reading_a_zoneless_time_as_utc_is_said(tmp_path):
    assert "--timezone" in read(tmp_path, "time,url\n2025-03-14 13:00:07,/a").notes[0]


def test_the_hour_that_repeats_in_autumn_gets_a_warning(tmp_path):
    log = read(tmp_path, "time,url\n2025-10-26 02:30:00,/a", timezone="Europe/Paris")
    assert "clocks go back" in log.warnings[0]


@pytest.mark.parametrize(
    ("texts", "advice"),
    [
        (["01/02/2025 13:00"], "--date-order dmy or mdy"),
        (["14/03/25 13:00"], "--date-order dmy or ymd"),
        (["13/02/2025 13:00", "02/13/2025 13:00"], "--date-order"),
        (["2025-03-14 13:00:07 IST"], "--timezone"),
        (["45730.5417"], "spreadsheet"),
    ],
)
def test_an_ambiguous_time_gets_a_message_where_times_must_be_true(tmp_path, texts, advice):
    with pytest.raises(InvalidInput, match=f"line 2.*{advice}"):
        times(tmp_path, *texts, true_times=True)


def test_one_plain_date_settles_the_order_for_the_file(tmp_path):
    assert times(tmp_path, "04/03/2025 13:00:07", "14/03/2025 13:00:07") == [AT - 240 * HOUR, AT]


def test_the_user_can_settle_the_order(tmp_path):
    assert times(tmp_path, "03/04/2025 13:00:07", date_order="mdy") == [AT - 240 * HOUR]


def test_a_log_without_years_runs_on_past_new_year(tmp_path):
    assert times(tmp_path, "Dec 31 23:59:59", "Mar 14 13:00:07", year=2024)[1] == AT


def test_an_unknown_timezone_is_refused(tmp_path):
    with pytest.raises(InvalidInput, match="Mars/Olympus"):
        times(tmp_path, WRITTEN[0], timezone="Mars/Olympus")


def test_times_with_no_date_run_on_past_midnight_from_the_day_that_the_user_names(tmp_path):
    text = "time,url\n23:59:58,/a\n23:59:57,/a\n13:00:07,/a\n"
    undated = read(tmp_path, text)
    assert (undated.frame["at"] // 10**6).to_list() == [86_398, 86_397, 86_400 + 46_807]
    assert (undated.dateless, "--date" in undated.notes[0]) == (True, True)
    dated = read(tmp_path, text, date="2025-03-13", timezone="+01:00")
    assert (dated.frame["at"][-1], dated.dateless) == (AT - HOUR, False)


@pytest.mark.parametrize("texts", [["Dec 31 23:59:59", "Feb 29 00:00:00"], ["Feb 29 10:00:00"]])
def test_times_with_no_year_keep_their_order_and_are_marked(tmp_path, texts):
    log = read(tmp_path, "time,url\n" + "".join(f"{text},/a\n" for text in texts))
    assert (log.frame.height, log.frame["at"].is_sorted(), log.dateless) == (len(texts), True, True)
    assert log.frame["at"].max() < UNDATED_BEFORE


def test_a_log_with_no_times_is_counted_with_a_note(tmp_path):
    log = read(tmp_path, f'INFO:httpx:HTTP Request: GET {URL} "HTTP/1.1 200 OK"\n' * 2)
    assert (log.frame["at"].to_list(), log.timeless) == ([0, 0], 2)
    assert "no time" in log.notes[0]


def test_the_zone_may_change_within_a_file(tmp_path):
    assert times(tmp_path, "14/Mar/2025:14:00:07 +0100", "14/Mar/2025:15:00:07 +0200") == [AT, AT]
