"""An operator's commands, on jobs that are named or selected."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from functools import partial

from retryledger.adapters.config.settings import Config
from retryledger.adapters.store.queries import pauses
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain import operating
from retryledger.domain.commands import control, guard
from retryledger.domain.commands.control import Action
from retryledger.domain.commands.enqueue import request
from retryledger.domain.commands.step import Step
from retryledger.domain.job import Job
from retryledger.domain.states import State
from retryledger.domain.urls import normalise, route
from retryledger.services import lookup
from retryledger.services.context import Context
from retryledger.services.enqueueing import inbox
from retryledger.services.enqueueing.intake import PER_COMMIT, Receipt
from retryledger.services.enqueueing.job_requests import check_tag
from retryledger.services.limiter import Limiter, waiting_for
from retryledger.services.lookup import One, Select, Targets


class _Held(Receipt):
    """Of a job that was retried, and that a limit, a pause or its ordering key still holds."""


def operate(
    context: Context,
    action: Action,
    targets: Targets,
    *,
    by: str | None = None,
    force: bool = False,
    cancelled: bool = False,
) -> list[Receipt]:
    """Give the command to each job, in few commits. `force` and `cancelled` are for `retry`."""
    store, config = context.store, context.config
    selections = lookup.to_change(targets)
    inbox.catch_up(store, config, every_kind=True, about=selections)
    # First, so that a job which arrives meanwhile is either caught by the pause or selected below.
    if action in ("pause", "resume") and (lasting := list(filter(lasts, selections))):
        store.write(partial(_mark, action=action, selections=lasting))

    def choose(transaction: Transaction) -> dict[str, Select]:
        widen = partial(_whole_loop, transaction, config)
        return lookup.many(
            transaction, config, map(widen, selections) if action == "retry" else selections
        )

    chosen = store.read(choose)
    return _carry_out(context, action, chosen, by, force, cancelled)


def operate_on(
    context: Context,
    action: Action,
    seen: Mapping[str, str],
    *,
    by: str | None = None,
    force: bool = False,
) -> list[Receipt]:
    """Give the command to the jobs that someone confirmed, by id with the state that they saw."""
    named = {state: One(state=state) for state in set(seen.values())}
    chosen = {id: named[state] for id, state in seen.items()}
    return _carry_out(context, action, chosen, by, force, False)


def lasts(select: Select) -> bool:
    """Whether pausing or resuming this selection also applies to jobs that come later."""
    return not isinstance(select, One) and tuple(select.given) in ((), ("tag",), ("host",))


def stays_held(receipt: Receipt) -> bool:
    """Whether a job that was retried has still to wait, for the reason in its receipt."""
    return isinstance(receipt, _Held)


def step_of(
    action: Action,
    job: Job,
    now: datetime,
    config: Config,
    select: Select | None,
    *,
    by: str | None = None,
    force: bool = False,
    cancelled: bool = False,
) -> Step:
    """What the command does to one job, which `select` matched or which was named."""
    states = (select and select.values("state")) or ()
    reason = operating.moved_on(action, job, states) if states else None
    if not reason and select and select.is_bulk:
        reason = operating.spared_in_bulk(action, job, now, states, revive=cancelled, force=force)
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
    context: Context,
    action: Action,
    chosen: Mapping[str, Select],
    by: str | None,
    force: bool,
    cancelled: bool,
) -> list[Receipt]:
    config = context.config

    def step(job: Job, now: datetime, paused: pauses.Pauses, limiter: Limiter) -> Step:
        select = chosen[job.id]
        taken = step_of(action, job, now, config, select, by=by, force=force, cancelled=cancelled)
        # A sweep that does not mention a paused tag or host must not send its jobs.
        sweeps = action in ("retry", "resume") and select.is_bulk and taken.events and not force
        if sweeps and (what := paused.holding(job, config.kind(job.kind).endpoint, select.given)):
            return _still_paused(taken, job, what, action, now)
        lifted = action == "retry" and job.guarded and limiter.lift(job.kind, job.url)
        if lifted and taken.status == "skipped":
            return replace(taken, status="applied", reason="the circuit that held it is closed")
        return taken

    def apply(transaction: Transaction, ids: list[str]) -> list[Receipt]:
        jobs = transaction.jobs(ids).values()
        paused, limiter = pauses.read(transaction.session), Limiter(transaction, config)
        steps = [transaction.append(step(job, transaction.now, paused, limiter)) for job in jobs]
        limiter.save()
        return [Receipt.of(taken) for taken in steps]

    ids, receipts = list(chosen), []
    for start in range(0, len(ids), PER_COMMIT):
        batch = partial(apply, ids=ids[start : start + PER_COMMIT])
        done = context.store.write(batch)
        receipts += _with_holds(context, done) if action == "retry" else done
    return receipts


def _with_holds(context: Context, receipts: list[Receipt]) -> list[Receipt]:
    retried = [receipt.job for receipt in receipts if receipt.status != "skipped"]
    waits = context.store.read(lambda t: waiting_for(t, context.config, retried))
    held = {job.id for job in retried if job.state == State.DEFERRED and not job.guarded}

    def told(receipt: Receipt) -> Receipt:
        if wait := waits.get(receipt.job.id):
            receipt = replace(receipt, reason=wait[0].lower() + wait[1:].rstrip("."))
        return _Held(**vars(receipt)) if wait or receipt.job.id in held else receipt

    return list(map(told, receipts))


def _whole_loop(transaction: Transaction, config: Config, select: Select) -> Select:
    """A guard's warning names a URL or a call site, which may stand for several of its jobs.

    Retrying those sends nothing, so they need not be named one by one.
    """
    routes = [route(normalise(url)) for url in select.values("url") or () if not lookup.is_id(url)]
    if not (isinstance(select, One) and routes):
        return select
    for meant in (select, replace(select, url=routes)):
        if jobs := lookup.matches(transaction, config, meant, PER_COMMIT):
            return Select(url=[job.id for job in jobs]) if all(j.guarded for j in jobs) else select
    return select


def _still_paused(step: Step, before: Job, what: str, action: Action, now: datetime) -> Step:
    if action == "resume":
        return Step(before, (), "skipped", f"its {what} is paused; resume that, or name the job")
    return control.pause_for(step, now, what)


def _mark(transaction: Transaction, action: Action, selections: list[Select]) -> None:
    session = transaction.session
    for select in selections:
        tags, hosts = select.values("tag") or (), select.values("host") or ()
        if action == "pause":
            for tag in tags:
                check_tag(tag)
            pauses.hold(session, "tag", tags, transaction.now)
            pauses.hold(session, "host", map(lookup.host_name, hosts), transaction.now)
            continue
        paused = pauses.read(session)
        if "host" not in select.given:
            pauses.release(session, "tag", tags if select.given else paused.tags)
        if "tag" not in select.given:
            pauses.release(session, "host", (h for h in paused.hosts if lookup.is_at(select, h)))
