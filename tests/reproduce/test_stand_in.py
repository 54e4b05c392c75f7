import http.client
import time
from itertools import accumulate

import pytest
import requests

from retryledger import Scenario
from retryledger.adapters.stand_in import Arrival, StandIn
from retryledger.services.reproducing.reproduction import measure


def serving(**scenario):
    return StandIn(Scenario(**scenario), time.monotonic, 100)


@pytest.mark.parametrize(
    ("answer", "status"),
    [
        ({"outcome": "http_5xx"}, 503),
        ({"outcome": "timeout", "status": 504}, 504),
        ({"outcome": "unexpected"}, 500),
        ({"outcome": "unknown"}, 200),
        ({"outcome": "ok", "status": 302}, 200),
        ({"status": 302, "headers": {"Location": "/next"}}, 302),
        ({"status": 204}, 204),
        ({"status": "529"}, 529),
    ],
)
@pytest.mark.parametrize("method", ["GET", "HEAD", "POST"])
def test_the_status(answer, status, method):
    with serving(phases=[answer]) as server:
        assert requests.request(method, server.url, allow_redirects=False).status_code == status


def test_turns_come_in_order_on_one_connection_and_the_last_repeats():
    turns = [
        {"status": 429, "retry_after": 1.5, "headers": {"X-RateLimit-Remaining": 0}, "times": 2},
        {"outcome": "http_429", "status": 200, "body": "rate limited, später"},
        {"status": 200, "body": {"id": 7}},
    ]
    with serving(turns=turns) as server, requests.Session() as session:
        replies = [session.post(f"{server.url}a?token=s3cret", data=iter([b"x"])) for _ in range(5)]
    assert [reply.headers.get("Retry-After") for reply in replies] == ["2", "2", None, None, None]
    assert replies[0].headers["x-ratelimit-remaining"] == "0"
    assert (replies[2].text, replies[4].json()) == (turns[1]["body"], {"id": 7})
    assert [each.outcome for each in server.arrivals] == ["http_429"] * 3 + ["ok"] * 2
    assert "s3cret" not in server.arrivals[0].path


@pytest.mark.parametrize(
    ("answer", "error"),
    [
        ({"outcome": "connection"}, requests.ConnectionError),
        ({"outcome": "http_4xx", "status": 444}, requests.ConnectionError),
        ({"outcome": "timeout", "status": 499}, requests.ReadTimeout),
        ({"outcome": "parsing"}, requests.JSONDecodeError),
    ],
)
def test_a_reply_that_fails_the_client(answer, error):
    timeout = 0.05 if error is requests.ReadTimeout else 30
    with serving(phases=[answer]) as server, pytest.raises(error):
        requests.get(server.url, timeout=(30, timeout)).json()


def test_the_scenario_starts_with_the_first_request():
    clock = iter([5000, 5099, 5100])
    scenario = Scenario(phases=[{"at": 100, "status": 200}, {"status": 500}])
    with StandIn(scenario, lambda: next(clock), 10) as server:
        assert [requests.get(server.url).status_code for _ in range(3)] == [500, 500, 200]


def test_a_client_that_waits_to_send_its_body_is_told_to_continue():
    with serving(phases=[{"status": 500}]) as server:
        connection = http.client.HTTPConnection(*server.address, timeout=30)
        connection.request("PUT", "/", headers={"Expect": "100-continue", "Content-Length": "1"})
        assert connection.sock.recv(100).startswith(b"HTTP/1.1 100")
        connection.send(b"x")
        assert connection.getresponse().status == 500
        connection.close()


def test_a_busy_machine_s_delays_are_not_taken_for_a_backoff():
    times = accumulate([0.001 * 1.4**n for n in range(11)], initial=0)
    arrivals = [Arrival(at, "GET", "/", "http_5xx", 500, None, "", None) for at in times]
    assert measure(Scenario(phases=[{"status": 500}]), arrivals, "finished", 1).patterns == (
        "no_backoff",
    )


def test_a_reply_larger_than_a_socket_s_buffer_arrives_whole():
    with serving(phases=[{"status": 500, "body": "x" * 20_000_000}]) as server:
        assert len(requests.get(server.url).content) == 20_000_000
