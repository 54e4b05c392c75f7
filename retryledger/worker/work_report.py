"""What a worker says about its work: log lines as it goes, and a report at the end."""

import logging
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache, partial

from retryledger.adapters.logger import Level, LogLine, log, log_lines, logger
from retryledger.adapters.store.queries import due
from retryledger.adapters.store.unit_of_work import Appended, Transaction
from retryledger.domain import events as ev
from retryledger.domain.commands.step import status_of
from retryledger.domain.descriptions import describe
from retryledger.domain.outcomes import FAILURES, Outcome, Reply
from retryledger.domain.policy import Policy
from retryledger.domain.standing import Standing
from retryledger.domain.time import from_micros, iso
from retryledger.services.limiter import Limiter
from retryledger.worker.batch import Batch
from retryledger.worker.scheduler import Plan

_iso = lru_cache(maxsize=1)(iso)  # the events of a batch share one time
_MOST_NAMED = 100
_STAGES = {
    ev.Claimed: "claim",
    ev.PollStarted: "poll",
    ev.Polled: "poll",
    ev.LateReply: "late_reply",
}

Left = dict[str, int]
"""How many unfinished jobs there are for each reason."""


@dataclass
class WorkReport:
    submissions: int = 0
    polls: int = 0
    succeeded: int = 0
    failed: int = 0
    """Jobs given up."""
    left: dict[str, int] = field(default_factory=dict)
    """After `drain` or `once`, the jobs not waited for, by reason."""
    lease_held_elsewhere: bool = False


def tally(report: WorkReport, batch: Batch) -> None:
    types = Counter(type(appended.event) for appended in batch.journal)
    report.submissions += types[ev.Claimed]
    report.polls += types[ev.PollStarted]
    report.succeeded += types[ev.Succeeded]
    report.failed += types[ev.Failed] + types[ev.Rejected]


def left_over(
    transaction: Transaction, limiter: Limiter, plan: Plan, *, only_if_drained: bool
) -> Left | None:
    """The unfinished jobs by reason, or None if asked for a drain that still has one to await."""
    session, now, unknown = transaction.session, plan.now, plan.unknown
    if only_if_drained and due.overview(session, unknown, 0, 1)().runs:
        return None
    # With nothing due and nothing to come, a job that still waits has dropped off the schedule.
    stranded = only_if_drained and plan.next_at is None and not plan.queueing
    left: Counter[str] = Counter()
    damaged = []
    with closing(due.unfinished(session)) as jobs:
        for id, kind, url_host, hold, send_at, scheduled in jobs:
            if kind in unknown:
                left["unknown_kind"] += 1
            elif hold == "paused":
                left["paused"] += 1
            elif stranded or not scheduled:
                damaged.append(id)
            elif send_at and hold == "circuit" and send_at > now:
                left["circuit_open"] += 1
            elif send_at and _is_open(
                limiter, limiter.endpoints.get(kind, url_host), transaction.now
            ):
                left["host_circuit_open"] += 1
            elif send_at and send_at > now and _is_run(limiter.config.policy_for(kind), send_at):
                left["not_yet_due"] += 1
            elif only_if_drained:
                return None
            else:
                left["waiting"] += 1
    left["damaged"] = len(damaged)
    for id in damaged[:_MOST_NAMED]:
        _log_damage(id, "its row is not on the schedule")
    left["in_line"] = due.in_line(session)
    left["not_yet_due"] += due.pending_follow_ups(session)
    return dict(+left)


def _is_run(policy: Policy, at: int) -> bool:
    """Whether it is a time that `cron` names, which is when such a job first goes."""
    return bool((calendar := policy.calendar) and calendar.names(from_micros(at)))


def _is_open(limiter: Limiter, host: str, now: datetime) -> bool:
    limit = limiter.of_host(host)
    return bool(limit.rules.circuit_failures) and now < limiter.standing(limit).open_until


def log_batch(batch: Batch) -> None:
    journal = batch.journal
    if not logger.isEnabledFor(logging.INFO):
        journal = [it for it in journal if not isinstance(it.event, ev.Claimed | ev.Succeeded)]
    log_lines([_line(appended) for appended in journal])
    for run, event in batch.handled:
        if isinstance(event, ev.HandlerFinished):
            level: Level = "warning" if event.skipped else "info"
            if event.status == "failed":
                level = "warning" if event.retry_at else "error"
            log(
                *(level, "handler", run.origin.handler),
                job=run.origin.job_id,
                decision=event.status,
                reason=describe(event).partition("; ")[2],
            )
    for id, cause in batch.damaged.items():
        _log_damage(id, cause)
    for limit, before, after in batch.limits:
        _log_limit(limit.name, before, after)


def _log_damage(id: str, cause: str) -> None:
    reason = f"its stored data is damaged ({cause}); run `retryledger verify`"
    log("error", "worker", "schedule", job=id, decision="set_aside", reason=reason)


def _log_limit(name: str, before: Standing, host: Standing) -> None:
    say = partial(log, component="host", host=name)
    if host.opened_at and host.opened_at != before.opened_at:
        reason = f"{host.failures} failures in a row; open until {iso(host.open_until, 'seconds')}"
        say("warning", stage="circuit", decision="circuit_opened", reason=reason)
    elif before.opened_at and not host.opened_at:
        say("info", stage="circuit", decision="circuit_closed", reason="the probe was answered")
    # Each further reply moves the end of a hold a little, so only its start is logged.
    if host.held_until > before.held_until and before.held_until <= host.changed_at:
        reason = f"it asked for no more requests until {iso(host.held_until, 'seconds')}"
        say("info", stage="limits", decision="held", reason=reason)


def _line(appended: Appended) -> tuple[Level, LogLine]:
    before, event, job = appended
    reply: Reply | None = event.__dict__.get("reply")  # pydantic is slow to say that there is none
    held = job.claim or (before.claim if before else None)
    stage = _STAGES.get(type(event), "result" if reply else "schedule")
    decision = status_of(event)
    fields = LogLine(
        component="worker",
        stage=stage,
        job=job.id,
        decision=event.type if decision == "applied" else decision,
        reason="it was due" if stage == "claim" else describe(event),
        url=held.url if held else job.url,
        kind=job.kind,
    )
    if held and stage != "late_reply":
        fields["claim"] = str(held.version)
    if held and stage == "claim":
        fields |= {"method": held.method, "payload": held.payload, "time": _iso(event.at)}
    level: Level = "error" if type(event) is ev.Rejected else "info"
    if reply:
        # Until a poll settles it, the audit shows an accepted job as pending with no status.
        status = None if reply.outcome == Outcome.PENDING else reply.status
        fields |= {"outcome": reply.outcome.value, "status": status, "duration": reply.duration}
        fields["retry_after"] = reply.retry_after
        if reply.outcome in FAILURES or stage == "late_reply":
            level = "error" if isinstance(event, ev.Failed) else "warning"
    return level, fields
