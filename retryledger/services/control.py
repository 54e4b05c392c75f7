"""An operator's commands, on jobs that are named or selected."""

from collections.abc import Iterable
from datetime import datetime
from functools import partial

from retryledger.adapters.config.settings import Config
from retryledger.adapters.store import guard_state
from retryledger.adapters.store.queries import tags
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.commands import control, guard
from retryledger.domain.commands.control import Action
from retryledger.domain.commands.enqueue import request
from retryledger.domain.commands.step import Step
from retryledger.domain.job import Job
from retryledger.services import inbox, lookup
from retryledger.services.context import Context
from retryledger.services.intake import PER_COMMIT, Receipt
from retryledger.services.job_requests import check_tag
from retryledger.services.lookup import Select, Target, Targets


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
    given = [targets] if isinstance(targets, Job | str | Select) else list(targets)
    inbox.catch_up(store, config, every_kind=True)
    # First, so that a job which arrives meanwhile is either caught by the tag or selected below.
    if action in ("pause", "resume") and any(map(_is_a_whole_tag_or_everything, given)):
        store.write(partial(_mark_tags, action=action, targets=given))
    wanted = store.read(lambda transaction: lookup.many(transaction, config, given))

    def step(job: Job, transaction: Transaction) -> Step:
        select, now = wanted[job.id], transaction.now
        taken = step_of(action, job, now, config, select, by=by, force=force, cancelled=cancelled)
        is_guarded_retry = action == "retry" and job.guarded
        lifted = is_guarded_retry and guard_state.close_circuits(transaction.session, job, now)
        if lifted and taken.status == "skipped":
            return Step(taken.job, taken.events, "applied", "the circuit of its endpoint is closed")
        return taken

    def apply(transaction: Transaction, ids: list[str]) -> list[Receipt]:
        return [
            Receipt.of(transaction.append(step(job, transaction)))
            for job in transaction.jobs(ids).values()
            # It may have moved on since it was selected for its state.
            if (select := wanted[job.id]) is None or select.state in (None, job.state)
        ]

    ids, receipts = list(wanted), []
    for start in range(0, len(ids), PER_COMMIT):
        receipts += store.write(partial(apply, ids=ids[start : start + PER_COMMIT]))
    return receipts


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
    if select and select.is_bulk:
        state = select.state and str(select.state)
        if reason := control.spared_in_bulk(action, job, state, revive=cancelled):
            return Step(job, (), "skipped", reason)
    if action == "retry":
        return _retry(job, now, config, force, by)
    return control.COMMANDS[action](job, now, by=by)


def _retry(job: Job, now: datetime, config: Config, force: bool, by: str | None) -> Step:
    if job.guarded:
        return guard.lift(job, now, force=force, by=by)
    if job.payload is None:
        return Step(job, (), "skipped", "its payload was erased; enqueue it again")
    policy = config.policy_for(job.kind)
    return request(job, now, policy, trigger="explicit", force=force, by=by)


def _is_a_whole_tag_or_everything(target: Target) -> bool:
    return isinstance(target, Select) and target == Select(tag=target.tag)


def _mark_tags(transaction: Transaction, action: Action, targets: Iterable[Target]) -> None:
    for target in filter(_is_a_whole_tag_or_everything, targets):
        assert isinstance(target, Select)
        if action == "resume":
            tags.release(transaction.session, target.tag)
        elif target.tag is not None:
            check_tag(target.tag)
            tags.hold(transaction.session, target.tag, transaction.now)
