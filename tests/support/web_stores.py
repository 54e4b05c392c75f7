"""Ledgers and logs with something to show."""

import json
import sqlite3
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
import psycopg

from retryledger import Config, Policy
from retryledger.adapters.logs.options import ReadOptions
from retryledger.services.logs import log_import
from retryledger.services.logs.log_replay import investigate
from retryledger.testing import Harness

INCIDENT = Path(__file__).parents[2] / "examples/incident/incident.log"

MARKUP = "<script>alert(1)</script><img src=x onerror=alert(2)>\"'><b id=planted>{{7*7}}"
CONTROLS = "\x1b[2J\x1b]0;title\x07\x9b31m\u202e"
HOSTILE = MARKUP + CONTROLS
SECRETS = ("hunter2pass", "tok-1a2b3c", "tok-9z8y7x", "payload-marker", "reply-marker")
SECRET_URLS = [f"https://ops:{SECRETS[0]}@api.example/hook?token={t}" for t in SECRETS[1:3]]

LOOPING = "https://api.example/v1/optimize"
HEALTHY = "https://shop.example/feed.xml"
LIMITED = "https://api.example/v1/quota"
BROKEN = "https://shop.example/reports/daily"
GONE = "https://shop.example/gone"
DOWN = "https://down.example/ping"
PAGE = "https://shop.example/корзина"
HOOK = "https://partner.example/hook"


def busy(db=":memory:"):
    """Two hours in: a loop that has spent its budget, two open circuits, and every other fate."""
    config = Config(
        kinds={
            "eager": {"policy": {"max_attempts": 100, "multiplier": 1, "jitter": 0}},
            "feed": {"policy": {"circuit": "6h"}},
        },
        hosts={"down.example": {"circuit_failures": 2, "circuit_open": "12h"}},
    )
    replies = {
        LOOPING: [500],
        LIMITED: [httpx.Response(429, headers={"Retry-After": "86400"})],
        BROKEN: [httpx.ReadTimeout("timed out")],
        GONE: [404],
        DOWN: [503],
        "*": [200],
    }
    harness = Harness(replies, config=config, db=db)
    harness.ledger.enqueue(LOOPING, kind="eager", json={"page": 1})
    harness.ledger.enqueue(BROKEN, kind="feed")
    harness.ledger.enqueue(HEALTHY, key="nightly")
    harness.ledger.enqueue_many([LIMITED, GONE, DOWN])
    harness.run("2h")
    return harness


def hostile(db=":memory:"):
    """Loops whose URL, key and error are hostile, and whose URLs and bodies hold secrets."""

    def reply(request):
        if "hook" in request.url.path:
            return httpx.Response(500, text=SECRETS[4])
        raise httpx.ConnectError(f"{HOSTILE} {SECRET_URLS[0]}")

    policy = {"max_attempts": 10, "multiplier": 1, "circuit": "6h"}
    harness = Harness([reply], config=Config(policy=policy), db=db)
    harness.ledger.enqueue("https://api.example/" + MARKUP, key=HOSTILE)
    for url in SECRET_URLS:
        harness.ledger.enqueue(url, body=SECRETS[3])
    harness.run("1h")
    return harness


def outage(db=":memory:"):
    """A kind's endpoint has failed for an hour, after an hour in which it worked."""
    policy = {"max_attempts": 100, "multiplier": 1, "jitter": 0, "budget": 12}
    config = Config(
        kinds={
            "optimize": {"endpoint": "https://api.example/v1?page={url}", "policy": policy},
            "hook": {"once": True},
        }
    )
    down = httpx.Response(503, json={"error": f"Overloaded {HOSTILE}", "token": SECRETS[1]})
    harness = Harness(
        [lambda request: httpx.Response(404) if "hook" in request.url.path else replies[0]],
        config=config,
        db=db,
    )
    replies = [httpx.Response(200)]
    harness.ledger.enqueue("https://shop.example/about", kind="optimize")
    harness.run("1h")
    replies[0] = down
    harness.ledger.enqueue(PAGE, kind="optimize")
    for order in range(3):
        harness.ledger.enqueue(HOOK, kind="hook", json={"order": order}, tag=MARKUP)
    harness.run("1h")
    return harness


def write_loops(path, jobs, times=10, start=datetime(2030, 1, 1, tzinfo=UTC), statuses=(500,)):
    """A JSON log in which each job, a dict of its fields, is sent once a minute."""
    with path.open("w") as log:
        for minute in range(times):
            at = (start + timedelta(minutes=minute)).isoformat()
            line = {"time": at, "method": "POST", "status": statuses[minute % len(statuses)]}
            log.writelines(json.dumps(line | job) + "\n" for job in jobs)
    return path


def hostile_log(path):
    jobs = [{"url": "/" + HOSTILE, "client": HOSTILE, "kind": HOSTILE}]
    return write_loops(path, jobs + [{"url": url} for url in SECRET_URLS])


def import_log(log, db, **options):
    found = investigate([str(log)], ReadOptions(), Policy())
    log_import.import_log(str(db), found.log, found.analysis, [str(log)], **options)


@contextmanager
def connected(db):
    if db.startswith("postgresql"):
        address, _, schema = db.partition("?schema=")
        made = psycopg.connect(address, autocommit=True, options=f"-c search_path={schema}")
    else:
        made = sqlite3.connect(db, isolation_level=None)
    with closing(made):
        yield made
