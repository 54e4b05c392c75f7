"""What a worker says about its turns: log lines as it goes, and a report at the end."""

import logging
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field
from typing import Literal

from retryledger.adapters.logger import log, logger
from retryledger.adapters.store.queries import due
from retryledger.adapters.store.unit_of_work import Appended, Transaction
from retryledger.domain import events as ev
from retryledger.domain.commands.step import status_of
from retryledger.domain.descriptions import describe
from retryledger.domain.outcomes import FAILURES, Outcome, Reply
from retryledger.domain.time import iso, to_micros
from retryledger.worker.batch import Turn
from retryledger.worker.host_limits import Gates

_STAGES = {
    ev.Claimed: "claim",
    ev.PollStarted: "poll",
    ev.Polled: "poll",
    ev.LateReply: "late_reply",
}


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


def tally(report: WorkReport, turn: Turn) -> None:
    types = Counter(type(appended.event) for appended in turn.journal)
    report.submissions += types[ev.Claimed]
    report.polls += types[ev.PollStarted]
    report.succeeded += types[ev.Succeeded]
    report.failed += types[ev.Failed]


def left_over(
    transaction: Transaction, gates: Gates, foreign: list[str], *, only_if_drained: bool
) -> dict[str, int] | None:
    """The unfinished jobs by reason, or None if asked for a drain that still has one to await."""
    session, now = transaction.session, to_micros(transaction.now)
    if only_if_drained and due.handlers_waiting(session, foreign, 1):
        return None
    left: Counter[str] = Counter()
    with closing(due.unfinished(session)) as jobs:
        for kind, url_host, hold, send_at in jobs:
            if kind in foreign:
                left["unknown_kind"] += 1
            elif hold == "paused":
                left["paused"] += 1
            elif send_at and hold == "circuit" and send_at > now:
                left["circuit_open"] += 1
            elif send_at and gates.has_open_circuit(gates.host_of(kind, url_host)):
                left["host_circuit_open"] += 1
            elif only_if_drained:
                return None
            else:
                left["waiting"] += 1
    left["not_yet_due"] = due.pending_follow_ups(session)
    return dict(+left)


def log_turn(turn: Turn) -> None:
    verbose = logger.isEnabledFor(logging.INFO)
    for appended in turn.journal:
        if verbose or not isinstance(appended.event, ev.Claimed | ev.Succeeded):
            _log_event(appended)
    for run, event in turn.handled:
        if isinstance(event, ev.HandlerFinished):
            level: Literal["info", "warning", "error"] = "warning" if event.skipped else "info"
            if event.status == "failed":
                level = "warning" if event.retry_at else "error"
            log(
                *(level, "handler", run.origin.handler),
                job=run.origin.job_id,
                decision=event.status,
                reason=describe(event).partition("; ")[2],
            )
    for before, gate in turn.gates:
        if gate.opened_at and gate.opened_at != before.opened_at:
            reason = (
                f"{gate.failures} failures in a row; open until {iso(gate.open_until, 'seconds')}"
            )
            log(
                "warning",
                "host",
                "circuit",
                decision="circuit_opened",
                reason=reason,
                host=gate.name,
            )
        elif before.opened_at and not gate.opened_at:
            reason = "the probe was answered"
            log("info", "host", "circuit", decision="circuit_closed", reason=reason, host=gate.name)


def _log_event(appended: Appended) -> None:
    before, event, job = appended
    reply: Reply | None = getattr(event, "reply", None)
    held = job.claim or (before.claim if before else None)
    stage = _STAGES.get(type(event), "result" if reply else "schedule")
    fields: dict[str, object] = {"url": held.url if held else job.url, "kind": job.kind}
    if held and stage != "late_reply":
        fields["claim"] = str(held.version)
    if held and stage == "claim":
        fields |= {"method": held.method, "payload": held.payload, "time": iso(event.at)}
    level: Literal["info", "warning", "error"] = "info"
    if reply:
        # Until a poll settles it, the audit shows an accepted job as pending with no status.
        status = None if reply.outcome == Outcome.PENDING else reply.status
        fields |= {"outcome": reply.outcome.value, "status": status, "duration": reply.duration}
        fields["retry_after"] = reply.retry_after
        if reply.outcome in FAILURES or stage == "late_reply":
            level = "error" if isinstance(event, ev.Failed) else "warning"
    reason = "it was due" if stage == "claim" else describe(event)
    decision = status_of(event)
    decision_name = event.type if decision == "applied" else decision
    log(level, "worker", stage, job=job.id, decision=decision_name, reason=reason, **fields)
