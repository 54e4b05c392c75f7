"""One request is one submission however often it is logged, and two are never one."""

import json

import pytest
from logs_samples import AT, URL, access_line, json_lines, read, rows, write

from retryledger.adapters import text as decoding
from retryledger.adapters.logs.formats.catalogue import built_in
from retryledger.adapters.logs.options import ReadOptions
from retryledger.adapters.logs.reader import read_logs

DAY = "2025-03-14"


def django(clock, status=500):
    return f'{DAY} {clock} basehttp "GET /a?page=2 HTTP/1.1" {status} 12\n'


def warning(clock):
    return f"{DAY} {clock} log Internal Server Error: /a\n"


def httpx(clock, status, prefix=""):
    return f'[{DAY} {clock}{prefix}] HTTP Request: POST {URL} "HTTP/1.1 {status} X"\n'


def task(clock, ending, worker=1):
    return f"[{DAY} {clock}: INFO/ForkPoolWorker-{worker}] Task app.push[a1] {ending}\n"


@pytest.mark.parametrize(
    ("text", "count"),
    [
        (django("10:00:00,100") * 3, 3),
        (warning("10:00:00,100") + django("10:00:00,104"), 1),
        (warning("10:00:00,100") * 3 + django("10:00:00,104") * 2, 3),
        (warning("10:00:00,100") + django("10:00:00,900"), 2),
        (warning("10:00:00,100") + django("10:00:00,104", status=200), 2),
        (httpx("10:00:00,100", 503) + f'INFO:httpx:HTTP Request: POST {URL} "HTTP/1.1 503 X"', 1),
    ],
    ids=["one logger", "two", "a burst", "apart in time", "another status", "two handlers"],
)
def test_two_loggers_are_merged_only_where_they_report_the_same_moment(tmp_path, text, count):
    assert read(tmp_path, text).frame.height == count


def test_a_bare_warning_that_two_handlers_print_is_still_one_request(tmp_path):
    bare = "Internal Server Error: /a\n"
    text = "".join(bare * 2 + django(f"10:00:0{second},000") for second in (0, 0, 1, 5, 9))
    assert read(tmp_path, text).frame.height == 5


@pytest.mark.parametrize(
    "message",
    [
        f"{DAY} 10:00:00 INFO wrote id, url, status, created_at",
        "ERROR: INSERT INTO pages (id, url, created_at, name) failed",
        "fields: ['headers', 'status', 'url', 'meta']",
    ],
)
def test_a_message_that_lists_column_names_does_not_make_a_log_a_table(tmp_path, message):
    text = f"{message}\n{httpx('10:00:01,100', 503)}{httpx('10:00:02,100', 200)}"
    assert read(tmp_path, text).frame["status"].to_list() == [503, 200]


def test_retries_that_share_a_request_id_stay_separate(tmp_path):
    record = {"time": f"{DAY}T10:00:00Z", "url": URL, "request_id": "r1"}
    failed, proxy = record | {"msg": "handled", "status": 503}, {"msg": "proxied"}
    text = json_lines(record | {"msg": "saving"}, failed, failed | proxy, failed, failed | proxy)
    assert [row.line for row in rows(tmp_path, text)] == [2, 4]


def test_an_error_log_gives_causes_to_the_access_log_beside_it(tmp_path):
    error = (
        "2025/03/14 13:00:07 [error] 9#9: *1 no live upstreams, client: 203.0.113.7, server: _, "
        'request: "POST /jobs HTTP/1.1", host: "app.example"\n'
    )
    access = "\n".join([access_line(status=200), access_line(status=502), access_line(9)])
    paths = [write(tmp_path, access), write(tmp_path, error, "error.log")]
    assert read_logs(paths, ReadOptions()).frame.select("status", "cause").rows() == [
        (200, None),
        (502, "no live upstreams"),
        (503, None),
    ]


def test_a_mixed_file_counts_each_kind(tmp_path):
    text = django("10:00:00,100") + httpx("10:00:01,100", 200) + task("10:00:02,100", "ignored")
    log = read(tmp_path, text)
    assert log.frame["kind"].to_list() == ["default", "httpx", "celery"]
    assert any("mixes" in note for note in log.notes)


@pytest.mark.parametrize(
    ("status", "worker", "kinds"),
    [(503, 1, ["default"]), (200, 1, ["default", "celery"]), (503, 2, ["default", "celery"])],
    ids=["the request failed too", "only the run failed", "another process sent it"],
)
def test_a_run_is_left_out_only_if_its_requests_show_the_same(tmp_path, status, worker, kinds):
    text = httpx("10:00:01,100", status, ": INFO/ForkPoolWorker-1")
    text += task("10:00:01,200", "retry: Retry in 1s: Error()", worker)
    assert [row.kind for row in rows(tmp_path, text)] == kinds


def test_a_cause_and_a_referer_are_masked_and_printable(tmp_path):
    record = {"time": f"{DAY}T10:00:00Z", "url": URL, "referer": f"{URL}?token=hunter2"}
    (row,) = rows(tmp_path, json_lines(record | {"error": f"\x07no {URL}?key=hunter2\nat line 3"}))
    assert row.cause.startswith(rf"\x07no {URL}?key=***")
    assert "hunter2" not in str(row)
    assert "line 3" not in row.cause


@pytest.mark.parametrize("name", ["rails", "docker", "cri", "sidekiq", "urllib3", "w3c", "openai"])
def test_a_request_may_span_blocks(tmp_path, monkeypatch, name):
    text = next(each for each in built_in() if each.name == name).sample[0].text
    whole = rows(tmp_path, text)
    monkeypatch.setattr(decoding, "CHUNK_BYTES", 200)
    assert rows(tmp_path, text) == whole


def test_a_field_that_few_records_have_is_still_found(tmp_path):
    records = [{"time": f"{DAY}T10:00:00Z", "url": URL}] * 1000
    records[503] = records[0] | {"error": "ReadTimeout"}
    frame = read(tmp_path, "\n".join(map(json.dumps, records))).frame
    assert frame.filter(outcome="timeout")["line"].to_list() == [504]


def test_a_port_is_not_taken_for_a_status(tmp_path):
    log = read(
        tmp_path, f"{DAY} 10:00:00 GET /a 502\n{DAY} 10:00:01 POST /a - 443 192.0.2.5 503 15"
    )
    assert (log.frame["status"].to_list(), log.unreadable) == ([502], 1)


def test_middlewares_with_their_own_clocks_and_paths_log_one_request(tmp_path):
    def records(second):
        local = {"timestamp": f"2025-03-14 14:00:{7 + second:02}", "method": "GET"}
        yield local | {"message": "Request started", "url": "/api/me"}
        yield {
            "timestamp": local["timestamp"],
            "message": access_line(second, "/api/me", 401, "GET"),
        }
        yield local | {"message": "GET /me 401 1ms", "url": "/me", "statusCode": 401}
        yield local | {"message": "Client error", "url": "/me", "statusCode": 401}

    found = rows(tmp_path, json_lines(*records(0), *records(2)))
    assert [(row.at, row.url) for row in found] == [(AT, "/api/me"), (AT + 2 * 10**6, "/api/me")]


def test_a_second_loggers_vague_zone_is_no_reason_to_refuse(tmp_path):
    log = read(
        tmp_path,
        "192.0.2.10 - [Fri, 14 Mar 2025 13:00:07 CST] GET /pods HTTP/2.0 200 8.4ms\n"
        '[GIN] 2025/03/14 - 13:00:07 | 200 | 8.7ms | 192.0.2.10 | GET "/pods"\n',
    )
    assert log.frame.height == 1
