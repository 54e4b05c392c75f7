"""What must hold after a chaos run, judged by the server's own count against the stored events."""

from collections import Counter

from retryledger.domain.evolve import evolve


def stored_claims(ledger, jobs):
    """By idempotency key, from the events themselves and not from any projection."""

    def read(transaction):
        claims = Counter()
        for found in jobs:
            job = None
            for event in transaction.events(found.id):
                job = evolve(job, event)
                claims[job.idempotency_key] += event.type == "claimed"
        return claims

    return ledger._store.read(read)


def violations(ledger, jobs, acknowledged, requests):
    """`requests` are the server's: a path, an idempotency key and whether it was put off."""
    policy = ledger.config.policy_for()
    urls, claims = {job.url for job in jobs}, stored_claims(ledger, jobs)
    by_key = Counter(key for _, key, _ in requests)
    counted = Counter(key for _, key, put_off in requests if not put_off)
    by_path = Counter(path for path, _, _ in requests)
    found = {
        "an acknowledged enqueue was lost": sorted(acknowledged - urls),
        "a job did not end": [job.url for job in jobs if not has_ended(job)],
        "a job succeeded without a request": [
            job.url for job in jobs if job.state == "succeeded" and not by_key[job.idempotency_key]
        ],
        "a request had no stored claim": [key for key, n in by_key.items() if n > claims[key]],
        "a job passed its cap": [key for key, n in counted.items() if n > policy.max_attempts],
        "a job passed its budget": [path for path, n in by_path.items() if n > policy.budget],
        "the projections differ from a rebuild": list(ledger.verify()),
    }
    return {name: cases for name, cases in found.items() if cases}


def has_ended(job):
    """The jobs that are asked for without end can only come to rest against their budget."""
    return job.hold == "budget" if "/hot/" in job.url else job.state in ("succeeded", "failed")
