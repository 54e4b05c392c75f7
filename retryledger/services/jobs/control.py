"""An operator's commands, on jobs that are named or selected."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import TypedDict, Unpack

from retryledger.adapters.config.settings import Config
from retryledger.adapters.store import ordering
from retryledger.adapters.store.queries import pauses
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain import sparing
from retryledger.domain.commands import control, guard
from retryledger.domain.commands.control import Action
from retryledger.domain.commands.enqueue import request
from retryledger.domain.commands.step import Step
from retryledger.domain.job import Job, State
from retryledger.domain.urls import normalise, route
from retryledger.services import lookup
from retryledger.services.context import Context
from retryledger.services.enqueueing import inbox
from retryledger.services.enqueueing.intake import Receipt
from retryledger.services.enqueueing.job_requests import check_tag
from retryledger.services.limiter import Limiter, waiting_for
from retryledger.services.lookup import One, Select, Targets

_JOBS_PER_COMMIT = 1000


class Options(TypedDict, total=False):
    """`by` names the operator. The others are for `retry`."""

    by: str | None
    force: bool
    cancelled: bool


def operate(
    context: Context, action: Action, targets: Targets, **options: Unpack[Options]
) -> list[Receipt]:
    """Give the command to each job, in few commits."""
    store, config = context.store, context.config
    selections = lookup.to_change(targets)
    inbox.catch_up(store, config, about=selections)
    # First, so that a job which arrives meanwhile is either caught by the pause or selected below.
    if action in ("pause", "resume") and (lasting := list(filter(lasts, selections))):
        store.write(partial(_hold if action == "pause" else _release, selections=lasting))
    if action == "retry":
        named = selections
        selections = store.read(lambda t: [_whole_loop(t, config, select) for select in named])
    chosen = store.read(lambda transaction: lookup.many(transaction, config, selections))
    return _carry_out(context, action, chosen, options)


def operate_on(
    context: Context, action: Action, seen: Mapping[str, str], **options: Unpack[Options]
) -> list[Receipt]:
    """Give the command to the jobs that someone confirmed, by id with the state that they saw."""
    named = {state: One(state=state) for state in set(seen.values())}
    return _carry_out(context, action, {id: named[state] for id, state in seen.items()}, options)


def lasts(select: Select) -> bool:
    """Whether pausing or resuming this selection also applies to jobs that come later."""
    return not isinstance(select, One) and tuple(select.given) in ((), ("tag",), ("host",))


def step_of(
    action: Action,
    job: Job,
    now: datetime,
    config: Config,
    select: Select | None,
    **options: Unpack[Options],
) -> Step:
    """What the command does to one job, which `select` matched or which was named."""
    by, force = options.get("by"), options.get("force", False)
    states = (select and select.values("state")) or ()
    reason = sparing.moved_on(action, job, states) if states else None
    if not reason and select and select.is_bulk:
        revive = options.get("cancelled", False)
        reason = sparing.spared_in_bulk(action, job, now, states, revive=revive, force=force)
    if reason:
        return Step(job, (), "skipped", reason)
    if action != "retry":
        return control.COMMANDS[action](job, now, by=by)
    if job.guarded:
        return guard.lift(job, now, by=by)
    if job.payload is None:
        return Step(job, (), "skipped", "its payload was erased; enqueue it again")
    return request(job, now, config.policy_for(job.kind), trigger="explicit", force=force, by=by)


def _carry_out(
    context: Context, action: Action, chosen: Mapping[str, Select], options: Options
) -> list[Receipt]:
    store, config = context.store, context.config

    def take(job: Job, now: datetime, paused: pauses.Pauses, limiter: Limiter) -> Step:
        select = chosen[job.id]
        step = step_of(action, job, now, config, select, **options)
        # A sweep that does not mention a paused tag or host must not send its jobs.
        sends = action in ("retry", "resume") and step.events and not options.get("force")
        what = paused.holding(job, config.kind(job.kind).endpoint, apart_from=select.given)
        if sends and select.is_bulk and what:
            why = f"its {what} is paused; resume that, or name the job"
            retried = action == "retry"
            return control.pause_for(step, now, what) if retried else Step(job, (), "skipped", why)
        lifted = action == "retry" and job.guarded and limiter.lift(job.kind, job.url)
        if lifted and step.status == "skipped":
            return Step(step.job, step.events, "applied", "the circuit that held it is closed")
        return step

    def apply(transaction: Transaction, ids: list[str]) -> list[Receipt]:
        jobs = transaction.jobs(ids).values()
        paused, limiter = pauses.read(transaction.session), Limiter(transaction, config)
        steps = [transaction.append(take(job, transaction.now, paused, limiter)) for job in jobs]
        limiter.save()
        return [Receipt(step.job, step.status, step.reason, step.job.run_at) for step in steps]

    ids, receipts = list(chosen), []
    if action == "retry":  # jobs that share an ordering key rejoin its line in this order
        ids = store.read(lambda transaction: ordering.as_asked_for(transaction.session, chosen))
    for start in range(0, len(ids), _JOBS_PER_COMMIT):
        done = store.write(partial(apply, ids=ids[start : start + _JOBS_PER_COMMIT]))
        receipts += _with_holds(context, done) if action == "retry" else done
    by_job = {receipt.job.id: receipt for receipt in receipts}
    return [by_job[id] for id in chosen if id in by_job]


def _with_holds(context: Context, receipts: list[Receipt]) -> list[Receipt]:
    retried = [receipt.job for receipt in receipts if receipt.status != "skipped"]
    waits = context.store.read(lambda t: waiting_for(t, context.config, retried))
    deferred = {job.id for job in retried if job.state == State.DEFERRED and not job.guarded}

    def told(receipt: Receipt) -> Receipt:
        if wait := waits.get(receipt.job.id):
            return replace(receipt, held=True, reason=wait[0].lower() + wait[1:].rstrip("."))
        return replace(receipt, held=receipt.job.id in deferred)

    return list(map(told, receipts))


def _whole_loop(transaction: Transaction, config: Config, select: Select) -> Select:
    """A guard's warning names a URL or a call site, which may stand for several of its jobs.

    Retrying those sends nothing, so they need not be named one by one.
    """
    routes = [route(normalise(url)) for url in select.values("url") or () if not lookup.is_id(url)]
    if not (isinstance(select, One) and routes):
        return select
    for meant in (select, replace(select, url=routes)):
        if jobs := lookup.matches(transaction, config, meant, _JOBS_PER_COMMIT):
            return Select(url=[job.id for job in jobs]) if all(j.guarded for j in jobs) else select
    return select


def _hold(transaction: Transaction, selections: list[Select]) -> None:
    for select in selections:
        tags, hosts = select.values("tag") or (), select.values("host") or ()
        for tag in tags:
            check_tag(tag)
        pauses.hold(transaction.session, "tag", tags, transaction.now)
        pauses.hold(transaction.session, "host", map(lookup.host_name, hosts), transaction.now)


def _release(transaction: Transaction, selections: list[Select]) -> None:
    session, paused = transaction.session, pauses.read(transaction.session)
    for select in selections:
        if "host" not in select.given:
            pauses.release(
                session, "tag", select.values("tag") or () if select.given else paused.tags
            )
        if "tag" not in select.given:
            pauses.release(session, "host", (h for h in paused.hosts if lookup.is_at(select, h)))
