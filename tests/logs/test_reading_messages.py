"""What the reader passes on of the lines that are no requests."""

import json

import pytest
from logs_samples import AT, access_log, json_lines, read

from retryledger.adapters import text as decoding

SAID = "ERROR Cannot connect to redis"
ISO = "2025-03-14T13:00:07Z"
CLOCK = AT % (86_400 * 10**6)


def messages(tmp_path, text, *columns, **options):
    return read(tmp_path, text, **options).messages.select(columns or "message").rows()


@pytest.mark.parametrize(
    "layout",
    [
        "2025-03-14 13:00:07,000 - {}",
        "[2025-03-14 14:00:07 +0100] {}",
        "[2025-03-14][13:00:07] {}",
        "2025/03/14 13:00:07 {}",
        "2025-03-14_13-00-07 {}",
        "2025年3月14日 13:00:07 {}",
        "\x1b[32m2025-03-14T13:00:07.000Z\x1b[0m {}",
        "worker-1  | 2025-03-14 13:00:07 {}",
        "0|bot      | 2025-03-14T13:00:07: {}",
        "[Nest] 41  - 03/14/2025, 1:00:07 PM   {}",
        "[14-Mar-2025 13:00:07 UTC] {}",
        "[Fri Mar 14 13:00:07.000000 2025] {}",
        "1:M 14 Mar 2025 13:00:07.000 # {}",
        "[E 250314 13:00:07 client:41] {}",
        "2025-Mar-14 13:00:07.000 {}",
        "E0314 13:00:07.000000       1 client.go:41] {}",
        "Mar 14 13:00:07 host bot[41]: {}",
        "03-14 13:00:07.000  41  41 {}",
        "[1741957207] {}",
        't=2025-03-14T13:00:07+0000 lvl=eror msg="{}"',
        "{} at 2025-03-14 13:00:07",
        "2025-03-14 13:00:07 {}, next try at 2025-03-14 14:00:00",
        '{{"time": 1741957207000, "level": 50, "msg": "{}"}}',
        '{{"@t": "2025-03-14T13:00:07Z", "@m": "{}"}}',
        '{{"t": {{"$date": "2025-03-14T13:00:07Z"}}, "s": "E", "msg": "{}"}}',
        '{{"__REALTIME_TIMESTAMP": "1741957207000000", "MESSAGE": "{}"}}',
        '{{"logged": "2025-03-14 13:00:07", "words": "{}"}}',
        '{{"log": "{}\\n", "stream": "stderr", "time": "2025-03-14T13:00:07Z"}}',
        'bot-1  | {{"time": "2025-03-14T13:00:07Z", "message": "{}"}}',
        "2025-03-14T13:00:07Z stderr F {}",
        "time,level,message\n2025-03-14 13:00:07,error,{}",
    ],
)
def test_a_message_is_read_in_any_usual_layout(tmp_path, layout):
    log = read(tmp_path, layout.format(SAID) + "\n", year=2025)
    ((at, message),) = log.messages.select("at", "message").rows()
    assert (at, log.end, log.frame.height) == (AT, AT, 0)
    assert SAID in message


@pytest.mark.parametrize("layout", ["1:00:07 PM {}", "[13:00:07] {}", "bot | 13:00:07.000 {}"])
def test_a_clock_alone_is_a_time(tmp_path, layout):
    assert messages(tmp_path, layout.format(SAID), "at") == [(CLOCK,)]


def test_the_end_is_the_time_of_the_last_line_even_if_all_is_well(tmp_path):
    log = read(tmp_path, f"{ISO} INFO Started\n2025-03-14T13:00:09Z INFO Ready\n")
    assert (log.messages.height, log.end, log.lines) == (0, AT + 2 * 10**6, 2)


TRACEBACK = """Traceback (most recent call last):
  File "bot.py", line 9, in poll
    raise ConnectionError(reason)
ConnectionError: refused
"""


def test_a_traceback_belongs_to_the_line_before_it_without_its_frames(tmp_path):
    text = f"{ISO} INFO Ready\n{ISO} Polling stopped\n{TRACEBACK}{ISO} INFO Ready\n"
    assert messages(tmp_path, text, "line", "message", "continuation") == [
        (2, "Polling stopped", "Traceback (most recent call last):\nConnectionError: refused")
    ]


def test_frames_are_no_messages_where_every_line_is_given_a_time(tmp_path):
    text = f"{ISO}: {SAID}\n{ISO}:     at Socket.onError (net.js:1:2)\n"
    assert messages(tmp_path, text) == [(SAID,)]


def test_a_record_gives_its_level_its_error_and_its_stack(tmp_path):
    error = {"message": "connect ECONNREFUSED", "stack": "Error: refused\n    at connect"}
    text = json_lines({"time": ISO, "level": 50, "msg": "Sync stopped", "err": error})
    assert messages(tmp_path, text, "level", "message", "continuation") == [
        ("ERROR", "Sync stopped err.message=connect ECONNREFUSED", "Error: refused")
    ]


def test_a_records_long_traceback_keeps_its_last_line(tmp_path):
    stack = TRACEBACK.replace("ConnectionError:", "OSError:") * 40 + TRACEBACK
    text = json_lines({"time": ISO, "message": "Polling stopped", "exc_info": stack})
    ((continuation,),) = messages(tmp_path, text, "continuation")
    assert continuation.splitlines()[5:] == ["ConnectionError: refused"]


def test_a_sentence_that_ends_in_a_servers_reply_stays_whole(tmp_path):
    sentence = f"ERROR Upload failed: {json.dumps({'message': 'Quota exceeded', 'code': 7})}"
    assert messages(tmp_path, f"{ISO} {sentence}\n") == [(sentence,)]


def test_prints_with_no_time_are_passed_on_as_such(tmp_path):
    found = messages(tmp_path, "starting\n" + "Error: connection refused\n" * 9, "at")
    assert found == [(0,)] * 9


def test_what_a_format_takes_or_owns_is_no_message(tmp_path):
    lines = [
        'HTTP Request: POST https://llm.example/v1/chat "HTTP/1.1 503 Service Unavailable"',
        "openai._base_client Retrying request to /chat in 0.4 seconds",
        "openai._base_client Encountered httpx.HTTPStatusError",
        *["POST https://shop.example/hook failed: connection refused"] * 3,
        SAID,
    ]
    log = read(tmp_path, "".join(f"{ISO} {line}\n" for line in lines))
    assert (log.frame.height, log.messages["message"].to_list()) == (4, [SAID])


def test_an_error_that_only_quotes_a_request_is_a_message(tmp_path):
    quoting = "POST https://shop.example/hook failed: connection refused"
    log = read(tmp_path, f"{access_log(3)}{ISO} {quoting}\n")
    assert (log.frame.height, log.messages["message"].to_list()) == (3, [quoting])


def test_a_date_that_could_be_in_two_orders_is_read_so_that_its_days_follow_each_other(tmp_path):
    for dates in (("03/04/2025", "04/04/2025"), ("04/03/2025", "04/04/2025")):
        log = read(tmp_path, "".join(f"{date} 10:00:00 {SAID}\n" for date in dates))
        assert log.messages["at"].diff()[1] == 86_400 * 10**6
        assert "--date-order" in log.warnings[0]


@pytest.mark.parametrize("size", [20, 50, 90])
def test_where_blocks_fall_makes_no_difference(tmp_path, monkeypatch, size):
    text = f"{ISO} ERROR Polling stopped\n{TRACEBACK}" * 3
    whole = read(tmp_path, text).messages
    monkeypatch.setattr(decoding, "CHUNK_BYTES", size)
    assert whole.height == 3
    assert read(tmp_path, text.rstrip()).messages.equals(whole)


@pytest.mark.parametrize(
    "record",
    [
        f"{{\n  level: 'error',\n  message: '{SAID}',\n  timestamp: '{ISO}'\n}}\n",
        json.dumps({"message": SAID, "timestamp": ISO}, indent=2) + "\n",
    ],
)
@pytest.mark.parametrize("start", ["", "> node server.js\n"])
def test_records_may_be_indented_and_the_last_may_be_cut_short(tmp_path, record, start):
    found = messages(tmp_path, start + record * 3 + record[:9], "at", "message")
    assert [(at, SAID in message) for at, message in found] == [(AT, True)] * 3


def test_a_complaint_that_names_a_url_and_no_reply_is_a_message(tmp_path):
    record = {"time": ISO, "message": "Failed to fetch the feed", "url": "https://a.example/"}
    assert (
        messages(tmp_path, json_lines(record, record))
        == [("Failed to fetch the feed url=https://a.example/",)] * 2
    )
