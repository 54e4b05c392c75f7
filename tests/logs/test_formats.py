import json

import pytest
from logs_formats import HTTPX, ISO, RECORD, SAMPLES
from logs_samples import AT, URL, access_line, json_lines, read, rows, write

from retryledger.adapters import logger
from retryledger.adapters.logs.formats.catalogue import built_in, differences
from retryledger.adapters.logs.options import ReadOptions
from retryledger.adapters.logs.reader import read_logs
from retryledger.domain.errors import InvalidInput
from retryledger.projections.loops.frames import rows_of

IN_FILES = {
    f"{format.name} {number}": (format, sample)
    for format in built_in()
    for number, sample in enumerate(format.sample, 1)
}


@pytest.mark.parametrize(("format", "sample"), IN_FILES.values(), ids=IN_FILES)
def test_a_formats_sample_is_read_as_it_expects_with_or_without_its_name(tmp_path, format, sample):
    found = read(tmp_path, sample.text).frame
    assert list(differences(sample, found)) == []
    assert read(tmp_path, sample.text, format=format.name).frame.equals(found)


@pytest.mark.parametrize(("text", "extra"), SAMPLES.values(), ids=SAMPLES)
def test_each_format_is_detected_and_gives_the_same_submission(tmp_path, text, extra):
    expected = {
        "at": AT,
        "url": URL,
        "method": "POST",
        "status": 503,
        "outcome": "http_5xx",
    } | extra
    (row,) = rows(tmp_path, text)
    assert {name: getattr(row, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("name", "sample"),
    [
        *((name, name) for name in ("combined", "common", "alb", "traefik", "caddy", "har")),
        *((name, name) for name in ("httpx", "urllib3", "csv")),
        ("combined", "docker"),
        ("app", "httpx"),
        ("jsonl", "json lines"),
        ("json", "json array"),
        ("nginx-json", "nginx JSON"),
    ],
)
def test_naming_the_format_reads_what_detection_does(tmp_path, name, sample):
    text = SAMPLES[sample][0]
    assert rows(tmp_path, text, format=name) == rows(tmp_path, text)


@pytest.mark.parametrize(
    ("reply", "outcome"),
    [
        ({"status": 302}, "ok"),
        ({"status": 499}, "timeout"),
        ({"status": 0}, "unknown"),
        ({}, "unknown"),
        ({"status": "429 Too Many Requests"}, "http_429"),
        ({"status": 403.0}, "authentication"),
        ({"status": "FAILED"}, "unexpected"),
        ({"status": 503, "success": False}, "http_5xx"),
        ({"status": 200, "success": False}, "unexpected"),
        ({"status": 200, "result": "connected"}, "ok"),
        ({"status": 200, "outcome": "blocked"}, "blocked"),
        ({"status": None, "error": "ReadTimeout"}, "timeout"),
        ({"error": "ECONNREFUSED"}, "connection"),
        ({"status": 200, "error": False}, "ok"),
    ],
)
def test_a_reply_is_classified_from_whatever_the_log_says(tmp_path, reply, outcome):
    (row,) = rows(tmp_path, json_lines({"time": ISO, "url": URL} | reply))
    assert row.outcome == outcome


@pytest.mark.parametrize(
    ("cell", "seconds"),
    [("1200.5", 1.2005), ("1,200.5", 1.2005), ("1.200,5", 1.2005), ("1.2E+3", 1.2), ("2 s", 2)],
)
def test_a_duration_is_read_however_it_is_spelled(tmp_path, cell, seconds):
    assert rows(tmp_path, f"time;url;duration_ms\n{ISO};/a;{cell}")[0].duration == seconds


def test_an_ambiguous_duration_is_left_out_with_a_warning(tmp_path):
    log = read(tmp_path, f"time;url;duration_ms\n{ISO};/a;1,200")
    assert log.frame["duration"].to_list() == [None]
    assert "durations" in log.warnings[0]


@pytest.mark.parametrize("tail", ["- 512 bytes", "503 ms", "completed in 250 ms", "404 kB"])
def test_a_size_or_a_duration_is_not_taken_for_a_status(tmp_path, tail):
    log = read(tmp_path, f"{ISO} GET /a (try 2) 502 Bad Gateway\n{ISO} GET /a {tail}\n")
    assert (log.frame["status"].to_list(), log.unreadable) == ([502], 1)


def test_a_urllib3_retry_is_a_failure_of_the_host_it_was_connecting_to(tmp_path):
    text = (
        f"{ISO} Starting new HTTPS connection (1): api.example:443\n"
        f"{ISO} Retrying (Retry(total=2, connect=None)) after connection broken by "
        "'ProtocolError('Connection aborted.')': /jobs\n"
        f"{ISO} Retrying (Retry(total=1, connect=None)) after connection broken by "
        "'ReadTimeoutError(\"HTTPSConnectionPool(host='b.example', port=443): x\")': /jobs\n"
    )
    assert [(row.url, row.outcome) for row in rows(tmp_path, text)] == [
        (URL, "connection"),
        ("https://b.example/jobs", "timeout"),
    ]


def test_a_clients_log_leaves_out_the_requests_that_it_served_and_says_so(tmp_path):
    log = read(tmp_path, f'{ISO} {HTTPX}\nINFO: 10.0.0.1:1 - "GET / HTTP/1.1" 200 OK\n' * 3)
    assert (log.frame.height, log.unreadable) == (3, 0)
    assert "--format app" in log.notes[0]


def test_rapidload_submissions_are_inferred_and_the_report_says_so(tmp_path):
    def entry(message):
        return json.dumps({"log": message, "url": URL, "time": AT // 10**6, "type": "general"})

    log = read(
        tmp_path,
        f"{entry('requeue-> cpcss job processing failed in queue (attempt 2)')},\n"
        f"{entry('giving up-> unexpected response from api')},\n"
        f"{entry('submit failed, requeued')},\n"
        f"{entry('requeue-> uucss requeue due to warnings')},\n"
        f"{entry('requeue-> uucss requeue manually')},\n"
        '{"log":"requeue-> unexp',
    )
    assert [(row.line, row.kind, row.outcome) for row in rows_of(log.frame)] == [
        (1, "cpcss", "remote_failed"),
        (2, "default", "unexpected"),
        (3, "default", "unexpected"),
        (4, "uucss", "degraded"),
    ]
    assert "inferred" in log.warnings[0]
    assert "line 6" in log.warnings[1]


def test_source_monitor_rows_go_by_source_and_error_class(tmp_path):
    found = rows(
        tmp_path,
        "id,source_id,success,started_at,duration_ms,http_status,error_class,error_backtrace\n"
        '1,7,f,2025-03-14 13:00:07,1500,,SourceMonitor::Fetching::TimeoutError,"a.rb:1\nb.rb:2"\n'
        "2,7,f,2025-03-14 13:00:08,1,200,SourceMonitor::Fetching::BlockedError,\n"
        "3,7,f,2025-03-14 13:00:09,1,502,SourceMonitor::Fetching::HTTPError,\n"
        "4,7,f,2025-03-14 13:00:09,,,SourceMonitor::AutoPause,\n"
        "5,8,t,2025-03-14 13:00:10,1,304,,\n",
    )
    assert [(row.line, row.url, row.outcome) for row in found] == [
        (2, "7", "timeout"),
        (4, "7", "blocked"),
        (5, "7", "http_5xx"),
        (7, "8", "ok"),
    ]


def test_a_workers_claim_takes_its_last_result_from_any_file(tmp_path):
    def line(stage, claim, time=ISO, **fields):
        return {"time": time, "logger": "retryledger", "stage": stage, "job": "j1"} | {
            "claim": claim,
            **fields,
        }

    claim = {"url": URL, "kind": "feed", "method": "GET"}
    first = json_lines(
        line("start", None),
        line("claim", "a", **claim),
        line("result", "a", "2025-03-14T13:00:09.5Z", outcome="ok", status=200, duration=1.5),
        line("claim", "b", **claim),
    )
    second = json_lines(line("result", "a", "2025-03-14T13:00:09Z", outcome="claim_expired"))
    log = read_logs([write(tmp_path, first), write(tmp_path, second, "b.log")], ReadOptions())
    assert [(r.job, r.url, r.kind, r.outcome, r.duration) for r in rows_of(log.frame)] == [
        ("j1", URL, "feed", "ok", 1.5),
        ("j1", URL, "feed", "unknown", None),
    ]
    assert (log.lines, log.warnings) == (5, [])


def test_a_record_with_no_time_does_not_take_the_time_from_its_request(tmp_path):
    claim = {"logger": "retryledger", "stage": "claim", "job": "j1", "claim": "a", "url": URL}
    (row,) = rows(tmp_path, json_lines(claim | {"time": ISO}, claim))
    assert (row.line, row.at) == (1, AT)


@pytest.mark.parametrize("as_json", [True, False])
def test_what_the_workers_formatter_writes_is_read_back(tmp_path, caplog, as_json):
    common = {"job": "j1", "claim": "a", "reason": 'said "stage=claim"'}
    with caplog.at_level("INFO", "retryledger"):
        logger.log("info", "worker", "claim", decision="send", url=URL, method="GET", **common)
        logger.log("info", "worker", "result", decision="retry", outcome="timeout", **common)
    text = "\n".join(map(logger.LogFormatter(json=as_json).format, caplog.records))
    (row,) = rows(tmp_path, text)
    assert (row.job, row.url, row.method, row.outcome) == ("j1", URL, "GET", "timeout")


def test_a_pattern_reads_a_job_log_that_has_ids_and_no_urls(tmp_path):
    (row,) = rows(
        tmp_path,
        f"{ISO} pid=1 tid=x class=HookJob jid=ab12 INFO: start\n"
        f"{ISO} pid=1 tid=x class=HookJob jid=ab12 elapsed=1.5 INFO: fail\n",
        pattern=r"class=(?P<kind>\S+) jid=(?P<id>\w+) elapsed=(?P<duration>\S+) "
        r"INFO: (?P<outcome>done|fail)",
    )
    assert (row.at, row.url, row.job, row.kind) == (AT, "ab12", "ab12", "HookJob")
    assert (row.outcome, row.duration, row.line) == ("unexpected", 1.5, 2)


@pytest.mark.parametrize("pattern", ["(?P<url>", r"(?P<time>\S+)", "plain", r"(?<=x)(?P<url>.)"])
def test_a_pattern_that_cannot_work_is_refused(tmp_path, pattern):
    with pytest.raises(InvalidInput, match="--pattern"):
        read(tmp_path, access_line(), pattern=pattern)


def test_columns_can_be_mapped_by_name(tmp_path):
    text = f"Wann,Ziel,Antwort\n{ISO},{URL},503\n"
    (row,) = rows(tmp_path, text, columns={"time": "wann", "url": "Ziel", "status": "Antwort"})
    assert (row.at, row.url, row.status) == (AT, URL, 503)


def test_mapping_a_column_that_a_table_lacks_is_refused(tmp_path):
    with pytest.raises(InvalidInput, match="--column status=nope"):
        read(tmp_path, f"time,url\n{ISO},/a\n", columns={"status": "nope"})


def test_mapping_a_field_that_no_record_has_gets_a_warning(tmp_path):
    log = read(tmp_path, json_lines(RECORD, RECORD), columns={"status": "nope"})
    assert "--column status=nope" in log.warnings[0]


def test_a_mapped_column_can_reach_into_a_payload(tmp_path):
    text = json_lines(*[{"time": ISO, "args": [json.dumps({"page": URL})]}] * 2)
    assert [row.url for row in rows(tmp_path, text, columns={"url": "args.0.page"})] == [URL, URL]


def test_botocores_last_attempt_is_no_failure_if_it_succeeded(tmp_path):
    lines = [
        f"Sending http request: <AWSPreparedRequest stream_output=False, method=GET, url={URL}, >",
        'https://api.example:443 "GET /jobs HTTP/1.1" 200 0',
        "Response headers: {}",
        "botocore.retries.standard Max attempts of 1 reached.",
    ]
    log = read(tmp_path, "".join(f"{ISO} {line}\n" for line in lines))
    assert (log.frame["outcome"].to_list(), log.messages.height) == (["ok"], 0)


def test_journalds_time_is_that_of_the_line_it_holds(tmp_path):
    line = 'INFO:     192.0.2.5:5001 - "POST /jobs HTTP/1.1" 503 Service Unavailable'
    (row,) = rows(tmp_path, json_lines({"__REALTIME_TIMESTAMP": str(AT), "MESSAGE": line}))
    assert (row.at, row.status) == (AT, 503)


def test_a_servers_span_keeps_its_address(tmp_path):
    attributes = {"url.scheme": "https", "server.address": "api.example", "url.path": "/jobs"}
    attributes |= {"server.port": 443, "http.request.method": "POST"}
    span = {"kind": 2, "startTimeUnixNano": AT * 1000, "attributes": attributes}
    (row,) = rows(tmp_path, json_lines({"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]}))
    assert row.url == URL


def test_the_authenticated_user_is_read_and_may_stand_for_the_client(tmp_path):
    text = f"{access_line().replace(' - - ', ' - acme ')}\n{access_line()}\n"
    assert [row.user for row in rows(tmp_path, text)] == ["acme", None]
    assert rows(tmp_path, text, columns={"client": "remote_user"})[0].client == "acme"
    assert "has no tenant" in read(tmp_path, text, columns={"client": "tenant"}).warnings[0]
