"""The domain with storage and HTTP of your own: two tables, and no retryledger store or worker."""

import sqlite3
from datetime import UTC, datetime, timedelta

import httpx

from retryledger import domain

POLICY = domain.Policy.of("default", jitter=0)

db = sqlite3.connect(":memory:")
# The primary key is what makes a claim atomic: of two workers, the second insert fails.
db.execute("CREATE TABLE events (job, version, topic, data, PRIMARY KEY (job, version))")
# Events hold only masked URLs and references, so the real URLs are kept beside them.
db.execute("CREATE TABLE urls (ref PRIMARY KEY, url)")


def save(step: domain.Step) -> domain.Step:
    rows = [(step.job.id, event.version, *domain.dump_event(event)) for event in step.events]
    with db:
        db.executemany("INSERT INTO events VALUES (?, ?, ?, ?)", rows)
    return step


def load(job_id: str) -> domain.Job:
    rows = db.execute("SELECT topic, data FROM events WHERE job = ? ORDER BY version", [job_id])
    return domain.fold(domain.load_event(topic, data) for topic, data in rows)


def keep(url: str) -> str:
    """Store a URL, and return the reference to it. The next `save` commits both."""
    ref = domain.job_id(url)
    db.execute("INSERT OR IGNORE INTO urls VALUES (?, ?)", [ref, url])
    return ref


def enqueue(url: str, now: datetime) -> str:
    return save(domain.create(url, now, payload=keep(url))).job.id


def send(job: domain.Job, claim: domain.Claim, client: httpx.Client, now: datetime) -> domain.Reply:
    """The one request that the claim allows: a poll if the server has given a ticket."""
    polling = claim.ticket is not None
    (url,) = db.execute(
        "SELECT url FROM urls WHERE ref = ?", [claim.ticket or claim.payload]
    ).fetchone()
    method, headers = ("GET", {}) if polling else ("POST", {"Idempotency-Key": job.idempotency_key})
    try:
        response = client.request(method, url, headers=headers, timeout=POLICY.request_timeout)
    except httpx.TimeoutException:
        return domain.Reply(outcome=domain.Outcome.TIMEOUT)
    except httpx.TransportError:
        return domain.Reply(outcome=domain.Outcome.CONNECTION)
    location = response.headers.get("location")
    asked = domain.Asked(method, polling=polling, polls_location=location is not None)
    reply = domain.reply_to(response.status_code, response.headers, now, POLICY, asked)
    if reply.outcome == domain.Outcome.PENDING and location and not polling:
        return reply.model_copy(update={"result": keep(str(response.url.join(location)))})
    return reply


def work(job_id: str, client: httpx.Client, now: datetime) -> str | None:
    """Make the job's request if one is due, and say what came of it."""
    step = save(domain.claim(load(job_id), now, POLICY, method="POST"))
    claim = step.job.claim
    if step.status not in ("claimed", "polling") or not (claim and claim.token):
        return None
    reply = send(step.job, claim, client, now)
    return save(domain.record(load(job_id), claim.token, reply, now, POLICY)).status


def main() -> None:
    # This server fails once, then accepts the work, and has done it by the second poll.
    replies = iter([(500, {}), (202, {"Location": "/reports/7"}), (202, {}), (200, {})])

    def server(request: httpx.Request) -> httpx.Response:
        status, headers = next(replies)
        print(f"{request.method} {request.url} {status}")
        return httpx.Response(status, headers=headers)

    client = httpx.Client(transport=httpx.MockTransport(server))
    now = start = datetime(2030, 1, 1, tzinfo=UTC)
    job_id = enqueue("https://api.example/reports?token=made-up", start)
    for minute in range(60):  # a cron job, every minute for an hour
        now = start + timedelta(minutes=minute)
        if status := work(job_id, client, now):
            print(f"  {now:%H:%M} {status}")
    print(domain.explain(load(job_id), now))


if __name__ == "__main__":
    main()
