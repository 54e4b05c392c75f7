"""The domain with storage of your own: one table, and no retryledger store or worker."""

import sqlite3
from datetime import UTC, datetime, timedelta

from retryledger import domain

POLICY = domain.Policy.of("default", jitter=0)

db = sqlite3.connect(":memory:")
# The primary key is what makes a claim atomic: of two workers, the second insert fails.
db.execute("CREATE TABLE job_events (job, version, topic, data, PRIMARY KEY (job, version))")


def save(step: domain.Step) -> domain.Step:
    rows = [(step.job.id, event.version, *domain.dump_event(event)) for event in step.events]
    with db:
        db.executemany("INSERT INTO job_events VALUES (?, ?, ?, ?)", rows)
    return step


def load(job_id: str) -> domain.Job:
    rows = db.execute("SELECT topic, data FROM job_events WHERE job = ? ORDER BY version", [job_id])
    return domain.fold(domain.load_event(topic, data) for topic, data in rows)


def send(url: str) -> domain.Reply:
    """Your own HTTP call goes here. This server is having a bad day."""
    return domain.Reply(outcome=domain.outcome_of(500), status=500)


start = datetime(2030, 1, 1, tzinfo=UTC)
job_id = save(domain.create("https://api.example/report", start)).job.id

for minute in range(24 * 60):  # a cron job, every minute for a day
    now = start + timedelta(minutes=minute)
    job = (step := save(domain.claim(load(job_id), now, POLICY))).job
    if step.status == "claimed" and job.claim and job.claim.token:
        reply = send(job.url)
        step = save(domain.record(load(job_id), job.claim.token, reply, now, POLICY))
        print(f"{now:%H:%M} {step.status}")

print(domain.explain(load(job_id), start + timedelta(days=1)))
