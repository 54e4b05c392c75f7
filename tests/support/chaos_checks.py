"""What must hold after a fault run, judged by the server's own count against the stored events."""

from collections import Counter, defaultdict
from itertools import pairwise
from typing import NamedTuple
from urllib.parse import urlsplit

from retryledger.adapters.store.rebuild import examine
from retryledger.domain.evolve import evolve


class Seen(NamedTuple):
    """A request as the server saw it. Each was enqueued with its path as its body."""

    at: float
    worker: int
    path: str
    key: str
    body: str
    answer: int | str


_LOST_ON_THE_WAY = ("timeout", "connection")


def judge(run, ledger):
    """The run's figures, and under `violations` the cases that fail each check."""
    found = _of_damage(ledger, run.damaged)
    jobs = {urlsplit(job.url).path: job for job in ledger.jobs(limit=10**9)}
    tally = ledger._store.read(lambda transaction: _tally(transaction, jobs.values()))
    orders = ledger._store.read(lambda t: t.session.execute("SELECT path FROM orders"))
    logs = (run.folder / "processes.log").read_text()
    found |= _of_jobs(run, jobs, {path for (path,) in orders}, ledger.config.policy_for())
    found |= _of_requests(run, jobs, tally, ledger.config.policy_for())
    found |= _of_sequence(run, tally["replies"])
    found |= {
        "a worker hung": run.stalls,
        "an enqueue never returned": run.missing(),
        "the projections differ from a rebuild": list(ledger.verify()),
        "a worker stopped on an error": [
            line for line in logs.splitlines() if "decision=stopped" in line
        ],
    }
    return {
        "acknowledged": len(run.acknowledged()),
        "states": ledger.counts(),
        "claims": tally["claims"].total(),
        "requests": sum(not seen.path.startswith("/leaver/") for seen in run.requests),
        "expired_claims": tally["expired"].total(),
        "successes_taken_after_their_claim_expired": tally["reclaimed"].total(),
        "claims_on_a_closed_connection": tally["stale"].total(),
        "claims_without_a_descriptor": tally["local"].total(),
        "store_retries_logged": logs.count("stage=contention"),
        "of_those_for_a_full_disk": logs.count("disk is full") + logs.count("No space left"),
        "processes": run.parent.started,
        "faults": dict(run.injected),
        "violations": {name: sorted(cases)[:20] for name, cases in found.items() if cases},
    }


def _of_damage(ledger, damaged):
    """Check what `verify` names. Then undo the damage, so that it cannot excuse anything else."""
    findings = ledger._store.read(lambda transaction: examine(transaction.session))
    named = {(damage.id, damage.part) for damage in findings.damaged}
    ledger._store.write(lambda t: [t.session.execute(*undo) for undo in damaged.values()])
    return {
        # A worker mends a snapshot as it loads it.
        "verify missed a damaged row": [
            row for row in damaged.keys() - named if row[1] != "snapshot"
        ],
        "verify named a sound row": named - damaged.keys(),
    }


def _tally(transaction, jobs):
    """Counts by idempotency key, from the events themselves and not from any projection.

    Under "replies" are each path's claims: the time of each, and the outcomes stored for it.
    """
    tally = defaultdict(Counter, replies=defaultdict(dict))
    for found in jobs:
        job, token = None, None
        for event in transaction.events(found.id):
            job = evolve(job, event)
            key, reply = job.idempotency_key, getattr(event, "reply", None)
            tally["claims"][key] += event.type == "claimed"
            tally["reclaimed"][key] += event.type == "reclaimed"
            claims = tally["replies"][urlsplit(job.url).path]
            if event.type == "claimed":
                token = event.token
                claims[token] = [event.at.timestamp()]
            elif reply:
                claims.get(getattr(event, "token", token), []).append(reply.outcome.value)
            if reply and event.type != "late_reply":
                used = event.type == "failed" or getattr(event, "counted", False)
                tally["expired"][key] += reply.outcome == "claim_expired"
                tally[reply.unsent][key] += not used
                tally["charged"][key] += used and "too many open files" in reply.detail.lower()
    return tally


def _of_jobs(run, jobs, orders, policy):
    def has_ended(path, job):
        """The jobs that are asked for without end can only come to rest against their budget."""
        held = job.hold == "budget" and job.submissions >= policy.budget
        return held or (job.state in ("succeeded", "failed") and not path.startswith("/hot/"))

    ordered = {path for path in jobs if path.startswith(("/order/", "/never/"))}
    return {
        "an acknowledged enqueue was lost": run.acknowledged() - jobs.keys(),
        "an order and its job did not commit together": orders ^ ordered,
        "a purged job remains": [path for path in jobs if path.startswith("/leaver/")],
        "a job did not end": [path for path, job in jobs.items() if not has_ended(path, job)],
        "a job failed for another's damage": [
            path
            for path, job in jobs.items()
            if "damaged" in job.reason and (job.id, "payload") not in run.damaged
        ],
    }


def _of_requests(run, jobs, tally, policy):
    kept = [seen for seen in run.requests if not seen.path.startswith("/leaver/")]
    by_key, by_path = Counter(seen.key for seen in kept), Counter(seen.path for seen in kept)
    counted = Counter(seen.key for seen in kept if seen.answer != "put off")
    pairs = {(seen.key, seen.path) for seen in run.requests}
    paths_of, keys_of = Counter(key for key, _ in pairs), Counter(path for _, path in pairs)

    def cap(key):
        """A request that met a closed connection is sent again for free, but only so often."""
        return policy.max_attempts + min(
            tally["stale"][key], policy.free_resends * policy.max_attempts
        )

    return {
        "a job succeeded without a request": [
            path
            for path, job in jobs.items()
            if job.state == "succeeded" and not by_key[job.idempotency_key]
        ],
        "a request had no stored claim": [k for k, n in by_key.items() if n > tally["claims"][k]],
        "a job passed its cap": [key for key, n in counted.items() if n > cap(key)],
        "a job passed its budget": [path for path, n in by_path.items() if n > policy.budget],
        "a job was started again unasked": [
            path for path, n in keys_of.items() if n > 1 and not path.startswith("/hot/")
        ],
        "two jobs shared an idempotency key": [key for key, n in paths_of.items() if n > 1],
        "a job that was never committed was sent": [p for p in by_path if p.startswith("/never/")],
        "a purged job was sent": run.forbidden & keys_of.keys(),
        "a damaged payload was sent": {seen.path for seen in kept if seen.body != seen.path},
        "a lack of descriptors used an attempt": list(+tally["charged"]),
    }


def _of_sequence(run, claims):
    """The checks on which request came after which."""
    by_key, lines = defaultdict(list), defaultdict(list)
    for seen in run.requests:
        if not seen.path.startswith("/leaver/"):
            by_key[seen.key].append(seen)

    def was_away(seen, start, end):
        return any(left <= end and back >= start for left, back in run.away[seen.worker])

    def claim_of(first, again):
        """A busy server may get to a request only after its job has been claimed once more."""
        made = sorted(claim for claim in claims[first.path].values() if claim[0] <= again.at)
        return max((claim for claim in made[:-1] if claim[0] <= first.at), default=[0])

    def is_excused(first, again):
        """Its worker died or stalled, or itself reported that the reply never reached it."""
        lost = any(outcome in _LOST_ON_THE_WAY for outcome in claim_of(first, again)[1:])
        # A request that leaves late, from a worker that was frozen, may come after the success.
        return lost or was_away(first, first.at - 1, again.at) or is_late(again)

    def faults_between(first, again):
        return ", ".join(
            f"{name} from {began - first.at:.1f} to {ended - first.at:.1f}"
            for began, ended, name in run.timeline
            if began < again.at and ended > first.at and ended - began > 0.25
        )

    def is_late(seen):
        return was_away(seen, seen.at - 1, seen.at)

    for seen in run.requests:
        if seen.path.startswith("/line/") and not is_late(seen):
            line, _, number = seen.path.rpartition("/")
            lines[line].append(int(number))
    return {
        "a job was delivered twice, though no process died and no reply was lost": [
            f"{first.path}: worker {first.worker}, then {again.worker} after "
            f"{again.at - first.at:.1f} s; stored {claim_of(first, again)[1:]}; "
            f"{faults_between(first, again)}"
            for requests in by_key.values()
            for first, again in pairwise(requests)
            if first.answer == 200 and not is_excused(first, again)
        ],
        "jobs with an ordering key went out of order": [
            f"{line}: {numbers}" for line, numbers in lines.items() if numbers != sorted(numbers)
        ],
    }
