"""examples/bare_domain.py, against a real server."""

import runpy
from datetime import timedelta
from pathlib import Path

import httpx
from driving import START
from sending import answering, in_turn, redirecting

EXAMPLE = Path(__file__).parents[2] / "examples" / "bare_domain.py"


def test_it_sends_the_real_url_obeys_the_server_and_polls_what_was_accepted(server):
    example = runpy.run_path(str(EXAMPLE))
    slow_down = answering(429, headers={"Retry-After": "600"})
    server.routes["a"] = in_turn(slow_down, redirecting(202, "/status?token=hunter3"))
    server.routes["status"] = in_turn(answering(503), answering(202), answering())
    id = example["enqueue"](server.url("/a?token=hunter2"), START)
    with httpx.Client(trust_env=False) as client:
        done = {n: example["work"](id, client, START + timedelta(minutes=n)) for n in range(20)}
    assert {minute: status for minute, status in done.items() if status} == {
        0: "deferred",
        10: "accepted",
        11: "polling",
        12: "polling",
        13: "succeeded",
    }
    assert [(seen.method, seen.path) for seen in server.seen] == [
        *[("POST", "/a?token=hunter2")] * 2,
        *[("GET", "/status?token=hunter3")] * 3,
    ]
    assert "hunter" not in repr(example["db"].execute("SELECT * FROM events").fetchall())
