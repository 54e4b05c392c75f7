"""Real worker processes against a server that keeps its own count, on both shared stores."""

import asyncio
import json
import signal
import time
from itertools import pairwise
from pathlib import Path

import pytest
from processes import finish, until

from retryledger import Ledger

pytestmark = pytest.mark.slow

INCIDENT = Path(__file__).parents[2] / "examples/incident/incident.log"
QUICK = "[policy]\nbase_delay = 0.02\n"


def test_seven_urls_that_always_fail_get_21_requests(any_cli, server):
    server.routes["dead"] = 500
    any_cli.configure(QUICK)
    any_cli("enqueue", *(server.url(f"/dead/{n}") for n in range(7)))
    assert any_cli.json("work", "--drain")["failed"] == 7
    assert list(server.counts().values()) == [3] * 7


def test_four_workers_send_300_jobs_once_each_and_the_audit_equals_the_servers_count(
    any_cli, server
):
    workers = [any_cli.start("work", "--concurrency", 4) for _ in range(4)]  # on an empty database
    until(lambda: all("decision=started" in worker.log.read_text() for worker in workers))
    any_cli("enqueue", *(server.url(f"/{n}") for n in range(300)))
    until(lambda: len(server.seen) >= 300)
    for worker in workers:
        worker.terminate()
    finish(*workers)
    audit = any_cli.json("audit", "--top", 300)
    assert list(server.counts().values()) == [1] * 300
    assert {top["url"]: top["submissions"] for top in audit["top"]} == {
        server.url(path): count for path, count in server.counts().items()
    }
    assert [job["state"] for job in any_cli.json("jobs")["jobs"]] == ["succeeded"] * 300
    any_cli("verify")


def test_imported_history_is_never_sent(any_cli, server):
    log = any_cli.folder / "app.jsonl"
    line = {"time": "2030-01-01T00:00:00Z", "method": "GET", "url": server.url(), "status": 500}
    log.write_text(f"{json.dumps(line)}\n" * 10)
    any_cli("replay", log, "--db", any_cli.db)
    any_cli("retry", "--all")
    any_cli("work", "--drain")
    assert (any_cli.json("audit")["submissions"], server.seen) == (10, [])


def test_the_audit_agrees_with_the_replay_of_the_incident_however_often_it_is_imported(any_cli):
    for _ in range(2):
        replayed = any_cli.json("replay", INCIDENT, "--db", any_cli.db)
    audit = any_cli.json("audit", "--loops")
    assert (audit["submissions"], len(audit["loops"]), audit["what_if"]["simulated"]) == (
        1475,
        7,
        21,
    )
    for field in ("submissions", "urls", "repeat_share", "what_if"):
        assert audit[field] == replayed[field]
    fields = ("url", "submissions", "failures")
    assert [[t[f] for f in fields] for t in audit["top"]] == [
        [t[f] for f in fields] for t in replayed["top"]
    ]
    assert (
        len(any_cli.json("history", audit["top"][0]["url"])["events"])
        == audit["top"][0]["submissions"]
    )
    any_cli("audit", "--fail-on-loop", expect=1)


def test_an_audit_simulates_each_kind_under_its_own_policy(cli):
    cli("replay", INCIDENT, "--db", cli.db)
    cli.configure("[kinds.default]\npolicy = { max_attempts = 2 }\n")
    assert cli.json("audit", "--loops")["what_if"]["simulated"] == 7 * 2
    assert cli.json("audit", "--loops", "--policy", "default")["what_if"]["simulated"] == 7 * 3


def test_a_job_whose_worker_dies_after_every_send_fails_after_three(any_cli, server):
    async def kill_the_worker(request):
        workers[-1].kill()
        await asyncio.sleep(30)

    server.routes["poison"], workers = kill_the_worker, []
    brief = "base_delay = 0.02\nrequest_timeout = 1\nclaim_timeout = 1\n"
    any_cli.configure(f"[kinds.brief.policy]\n{brief}")
    any_cli("enqueue", server.url("/poison"), "--kind", "brief")
    any_cli("enqueue", server.url("/fine"))
    while not workers or workers[-1].wait(60):
        workers.append(any_cli.start("work", "--drain", "--concurrency", 1))
    assert server.counts() == {"/poison": 3, "/fine": 1}
    history = any_cli.json("history", server.url("/poison"))
    assert (history["state"], history["job"]["last_outcome"]) == ("failed", "claim_expired")


def test_eight_processes_that_enqueue_one_key_make_one_job_and_one_send(any_cli, server):
    finish(*[any_cli.start("enqueue", server.url(), "--key", "k") for _ in range(8)])
    any_cli("work", "--drain")
    assert (any_cli.json("jobs")["total"], len(server.seen)) == (1, 1)


def test_sigterm_stores_the_result_claims_nothing_more_and_exits_0(any_cli, server):
    release = server.hold("slow")
    any_cli("enqueue", *(server.url(f"/slow/{n}") for n in range(5)))
    worker = any_cli.start("work", "--concurrency", 1)
    until(lambda: server.seen)
    worker.send_signal(signal.SIGTERM)
    until(lambda: "decision=stop" in worker.log.read_text())
    release()
    finish(worker)
    jobs = sorted((job["state"], job["submissions"]) for job in any_cli.json("jobs")["jobs"])
    assert (jobs, len(server.seen)) == ([("queued", 0)] * 4 + [("succeeded", 1)], 1)


def test_a_second_signal_stops_at_once(cli, server):
    server.hold("slow")
    cli("enqueue", server.url("/slow"))
    worker = cli.start("work")
    until(lambda: server.seen)
    worker.send_signal(signal.SIGINT)
    until(lambda: "decision=stop" in worker.log.read_text())
    worker.send_signal(signal.SIGINT)
    assert worker.wait(60) == 130
    assert "Traceback" not in worker.log.read_text()
    assert "skipped" in cli("retry", server.url("/slow")).stdout


def test_an_exclusive_runner_keeps_others_out_until_it_ends(any_cli, server):
    release = server.hold("slow")
    any_cli("enqueue", server.url("/slow"))
    holder = any_cli.start("work", "--exclusive", "--concurrency", 1)
    until(lambda: server.seen)
    any_cli("enqueue", server.url("/next"))
    assert any_cli.json("work", "--once", "--exclusive")["lease_held_elsewhere"]
    holder.terminate()
    until(lambda: "decision=stop" in holder.log.read_text())
    release()
    finish(holder)
    assert any_cli.json("work", "--once", "--exclusive")["submissions"] == 1


def test_three_worker_processes_together_keep_to_one_hosts_interval(any_cli, server):
    any_cli.configure('[hosts."127.0.0.1"]\nmin_interval = 0.2\n')
    workers = [any_cli.start("work") for _ in range(3)]
    until(lambda: all("decision=started" in worker.log.read_text() for worker in workers))
    began = time.monotonic()
    any_cli("enqueue", *(server.url(f"/{n}") for n in range(15)))
    until(lambda: len(server.seen) == 15)
    with Ledger(any_cli.db) as ledger:
        claims = sorted(ledger.history(job).events[1].at for job in ledger.jobs())
    assert min((b - a).total_seconds() for a, b in pairwise(claims)) >= 0.2
    assert all(seen.at >= began + 0.2 * n for n, seen in enumerate(server.seen))


def test_replay_reads_the_workers_own_log_and_agrees_with_the_audit(cli, server):
    server.routes |= {"dead": 500, "gone": 404}
    cli.configure("[policy]\nbase_delay = 0\nmax_attempts = 9\n")
    cli("enqueue", *(server.url(path) for path in ("/dead?token=hunter2", "/gone", "/fine")))
    log = cli("work", "--drain", "--log-format", "json").stderr
    lines = [json.loads(line) for line in log.splitlines()]
    assert all({"component", "stage", "job", "decision", "reason"} <= line.keys() for line in lines)
    assert {(n["outcome"], n["level"]) for n in lines if n["stage"] == "result"} == {
        ("ok", "info"),
        ("http_5xx", "warning"),
        ("http_5xx", "error"),
        ("http_4xx", "error"),
    }
    assert "hunter2" not in log
    replayed, audit = cli.json("replay", "-", input=log), cli.json("audit", "--loops")
    for found in (replayed, audit):
        assert [(t["submissions"], t["failures"]) for t in found["top"]] == [(9, 9), (1, 0), (1, 1)]
        assert [loop["url"] for loop in found["loops"]] == [audit["top"][0]["url"]]
