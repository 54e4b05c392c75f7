"""An operator's commands from the dashboard: what one would change, and then giving it.

The page that asks for confirmation carries the ids of the jobs that it counted. So the command
goes to exactly those, however the filter's matches have changed in the meantime.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple, Self, get_args

from retryledger.adapters.config.settings import Config
from retryledger.adapters.store.queries import jobs, pauses
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.commands.control import Action
from retryledger.domain.commands.step import Step
from retryledger.domain.errors import InvalidInput, NotFound
from retryledger.domain.job import Job, State
from retryledger.services import lookup
from retryledger.services.context import Context
from retryledger.services.jobs import control
from retryledger.services.limiter import waiting_for
from retryledger.services.lookup import Select
from retryledger.web.job_filter import JobFilter, Trace, job_filter
from retryledger.web.visit import Values, Visit

ACTIONS: tuple[Action, ...] = get_args(Action)
MOST_JOBS = 50_000

_SAMPLE, _AT_A_TIME = 10, 1000
_TO_SEND = ("retry", "resume")


class Whole(NamedTuple):
    """A tag or a host, which is paused and resumed with its later jobs too."""

    field: str
    value: str
    paused: bool


@dataclass
class Plan:
    action: Action
    force: bool
    whole: Whole | None
    ids: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """The jobs that the command would change, by their state."""
    count: int = 0
    guarded: int = 0
    sample: list[Job] = field(default_factory=list)
    spared: Counter[str] = field(default_factory=Counter)
    """Why the other matches would be left alone, and how many for each reason."""
    cancelled: int = 0
    """Of those, the cancelled ones, which a retry takes only when asked to."""
    held: Counter[str | None] = field(default_factory=Counter)
    """Of the jobs that would be retried, how many each sort of hold would still keep waiting."""
    waiting: list[str] = field(default_factory=list)
    """For each of the others that its host or its ordering key would keep waiting, why."""
    unread: int = 0
    """The matches beyond what one command takes."""
    other_budget: bool = False
    """Some job was last sent under another budget than the one in our own configuration."""


class Done(NamedTuple):
    """What a command did. It travels in the address of the page that says so."""

    trace: Trace
    changed: int
    held: int
    """Further jobs that a retry reset, but that are still held."""
    left: int
    waiting: int
    """Of those that changed, how many wait for their host or their ordering key."""

    def __str__(self) -> str:
        return ".".join(map(str, self))

    @classmethod
    def parse(cls, text: str) -> Self | None:
        found = re.fullmatch(r"([\w-]+)" + r"\.(\d{1,9})" * 4, text)
        try:
            return found and cls(Trace.parse(found[1]), *map(int, found.groups()[1:]))
        except InvalidInput:
            return None


def action_named(name: str) -> Action:
    if name not in ACTIONS:
        raise NotFound(f"there is no such action; choose from {', '.join(ACTIONS)}")
    return name


def whole(paused: pauses.Pauses, given: Mapping[str, str]) -> Whole | None:
    """The tag or host that is the only filter, if one is."""
    if list(given) == ["tag"]:
        return Whole("tag", given["tag"], given["tag"] in paused.tags)
    if list(given) == ["host"]:
        is_paused = any(lookup.is_at(Select(host=given["host"]), host) for host in paused.hosts)
        return Whole("host", given["host"], is_paused)
    return None


def step_of(
    action: Action,
    job: Job,
    now: datetime,
    config: Config,
    found: JobFilter | None,
    *,
    force: bool = False,
    cancelled: bool = False,
) -> Step:
    """What the command would do to a job that the filter matched, or that was named."""
    select = found.select if found and "job" not in found.given else None
    return control.step_of(action, job, now, config, select, force=force, cancelled=cancelled)


def confirmation(visit: Visit, action: str) -> Values:
    named, transaction = action_named(action), visit.transaction
    found = job_filter(visit, stopping=named in ("pause", "cancel"))
    force, cancelled = (
        named == "retry" and bool(visit.query.text(name, lambda text: "1" * bool(text)))
        for name in ("force", "cancelled")
    )
    return {
        "template": "confirm",
        "plan": _plan(transaction, visit.config, named, found, force, cancelled),
        "given": found.given,
        "states": found.select.values("state"),
        "position": transaction.session.last_position(),
    }


def _plan(
    transaction: Transaction,
    config: Config,
    action: Action,
    found: JobFilter,
    force: bool,
    cancelled: bool,
) -> Plan:
    paused = pauses.read(transaction.session)
    lasting = whole(paused, found.given)
    is_news = lasting and action == ("resume" if lasting.paused else "pause")
    plan = Plan(action, force, lasting if is_news else None)
    matches = jobs.job_ids(transaction.session, found.where)
    for start in range(0, len(matches), _AT_A_TIME):
        if plan.count >= MOST_JOBS:
            break
        freed = []
        for job in transaction.jobs(matches[start : start + _AT_A_TIME]).values():
            step = step_of(
                action, job, transaction.now, config, found, force=force, cancelled=cancelled
            )
            what = paused.holding(job, config.kind(job.kind).endpoint)
            if step.status == "skipped":
                plan.spared[step.reason.partition(";")[0]] += 1
                plan.cancelled += action == "retry" and job.cancelled and not cancelled
            elif what and action in _TO_SEND and not {what, "job"} & found.given.keys():
                plan.spared[f"its {what} is paused"] += 1
            else:
                plan.count += 1
                plan.guarded += job.guarded
                plan.ids[job.state].append(job.id)
                plan.sample += [job] * (plan.count <= _SAMPLE)
                if action == "retry" and step.job.state == State.DEFERRED:
                    plan.held[step.job.hold] += 1
                elif action in _TO_SEND:
                    freed.append(step.job)
                budget = config.policy_for(job.kind).budget
                plan.other_budget |= job.submissions > 0 and job.budget != budget
        plan.waiting += waiting_for(transaction, config, freed).values()
    plan.unread = len(matches) - plan.count - plan.spared.total()
    return plan


def carry_out(context: Context, action: Action, form: Mapping[str, str], by: str) -> Done:
    """Give the command that a page confirmed. Sent twice, a form does its work once."""
    seen = {id: str(state) for state in State for id in form.get(state, "").split()}
    position = form.get("position", "")
    if not (all(map(lookup.is_id, seen)) and re.fullmatch("[0-9]{1,18}", position)):
        raise InvalidInput("the form is damaged, so nothing was changed")
    lasting = {name: form[name] for name in pauses.FIELDS if name in form}

    def changed_since(transaction: Transaction) -> dict[str, int]:
        upto = transaction.session.last_position()
        found = Trace.of(action, int(position), upto, by).jobs(transaction.session)
        return {id: at for id, at in found.items() if lasting or id in seen}

    if lasting and action in ("pause", "resume"):
        receipts = control.operate(context, action, Select.of(**lasting), by=by)
    else:
        # A job that was retried by the first click may have failed again by the second.
        earlier = context.store.read(changed_since) if action == "retry" else {}
        rest = {id: state for id, state in seen.items() if id not in earlier}
        receipts = control.operate_on(context, action, rest, by=by, force="force" in form)
    after = {receipt.job.id: receipt.job for receipt in receipts if receipt.status != "skipped"}

    def done(transaction: Transaction) -> Done:
        positions = changed_since(transaction)
        changed = after | transaction.jobs([id for id in positions if id not in after])
        held = sum(job.state == State.DEFERRED for job in changed.values()) * (action == "retry")
        first, last = min(positions.values(), default=1), max(positions.values(), default=0)
        trace = Trace.of(action, first - 1, last, by)
        freed = [j for j in changed.values() if j.state == State.QUEUED and action in _TO_SEND]
        waiting = len(waiting_for(transaction, context.config, freed))
        return Done(trace, len(changed) - held, held, len(seen.keys() - changed.keys()), waiting)

    return context.store.read(done)
