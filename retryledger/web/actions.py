"""An operator's commands from the dashboard: what one would change, and then giving it.

The page that asks for confirmation carries the ids of the jobs that it counted. So the command
goes to exactly those, however the filter's matches have changed in the meantime.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import get_args

from retryledger.adapters.config.settings import Config
from retryledger.adapters.store.queries import jobs, tags
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.commands.control import Action
from retryledger.domain.errors import InvalidInput, NotFound
from retryledger.domain.job import Job
from retryledger.domain.states import State
from retryledger.services import lookup
from retryledger.services.context import Context
from retryledger.services.control import operate, step_of
from retryledger.services.lookup import Select, Target
from retryledger.web.job_filter import JobFilter

ACTIONS: tuple[Action, ...] = get_args(Action)
DONE = {"retry": "retried", "cancel": "cancelled", "pause": "paused", "resume": "resumed"}
MOST_JOBS = 50_000

_SAMPLE, _AT_A_TIME = 10, 1000


@dataclass(frozen=True)
class Plan:
    action: Action
    ids: Mapping[str, list[str]]
    """The jobs that the command would change, by their state."""
    count: int
    sample: list[Job]
    spared: list[tuple[str, int]]
    """Why the other matches would be left alone, and how many for each reason."""
    unread: int
    """The matches beyond what one command takes."""
    tag: str | None
    """A tag that is paused or resumed as a whole, which holds for its later jobs too."""
    other_budget: bool
    """Some job was last sent under another budget than the one in our own configuration."""


def action_named(name: str) -> Action:
    if name not in ACTIONS:
        raise NotFound(f"there is no such action; choose from {', '.join(ACTIONS)}")
    return name


def why_not(
    action: Action, job: Job, now: datetime, config: Config, given: Mapping[str, str]
) -> str | None:
    """Why the command would leave a job alone that the filter `given` matches, if it would."""
    select = None if "job" in given else Select(state=given.get("state"))
    step = step_of(action, job, now, config, select)
    return step.reason if step.status == "skipped" else None


def plan(transaction: Transaction, config: Config, action: Action, found: JobFilter) -> Plan:
    session = transaction.session
    matches = jobs.job_ids(session, found.where)
    ids: defaultdict[str, list[str]] = defaultdict(list)
    spared: Counter[str] = Counter()
    sample: list[Job] = []
    count, other_budget = 0, False
    for start in range(0, len(matches), _AT_A_TIME):
        if count >= MOST_JOBS:
            break
        for job in transaction.jobs(matches[start : start + _AT_A_TIME]).values():
            if reason := why_not(action, job, transaction.now, config, found.given):
                spared[reason.partition(";")[0]] += 1
                continue
            count += 1
            ids[job.state].append(job.id)
            sample += [job] * (count <= _SAMPLE)
            other_budget |= job.submissions > 0 and job.budget != config.policy_for(job.kind).budget
    tag = found.given["tag"] if list(found.given) == ["tag"] else None
    if tag and (
        action not in ("pause", "resume") or (action == "pause") == (tag in tags.held(session))
    ):
        tag = None
    unread = len(matches) - count - spared.total()
    return Plan(action, ids, count, sample, spared.most_common(5), unread, tag, other_budget)


def carry_out(
    context: Context, action: Action, form: Mapping[str, str], by: str
) -> tuple[int, int]:
    """Give the command that a page confirmed. Returns how many jobs it changed, and did not."""
    # Each is selected for the state that it was counted in, and is left alone if it has moved on.
    targets: list[Target] = [
        Select(url=id, state=state) for state in State for id in _ids(form.get(state, ""))
    ]
    counted = len(targets)
    if (tag := form.get("tag")) and action in ("pause", "resume"):
        targets = [Select(tag=tag)]
    changed = sum(r.status != "skipped" for r in operate(context, action, targets, by=by))
    return changed, max(0, counted - changed)


def _ids(text: str) -> Sequence[str]:
    ids = text.split()
    if not all(map(lookup.is_id, ids)):
        raise InvalidInput("the form names something that is not a job's id")
    return ids
