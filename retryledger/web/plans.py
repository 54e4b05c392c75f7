"""The page that asks before a command: what it would change, and what it would leave alone."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from retryledger.adapters.store.queries import jobs, pauses
from retryledger.domain.commands.control import Action
from retryledger.domain.job import Job, State
from retryledger.services import lookup
from retryledger.services.jobs.control import step_of
from retryledger.services.limiter import waiting_for
from retryledger.services.lookup import Select
from retryledger.web.actions import TO_SEND, action_named
from retryledger.web.job_filter import JobFilter, job_filter
from retryledger.web.visit import Values, Visit

MOST_JOBS = 50_000

_SAMPLE, _AT_A_TIME = 10, 1000


class Whole(NamedTuple):
    """A tag or a host, which is paused and resumed with its later jobs too."""

    field: str
    value: str
    paused: bool


def whole(paused: pauses.Pauses, given: Mapping[str, str]) -> Whole | None:
    """The tag or host that is the only filter, if one is."""
    if list(given) == ["tag"]:
        return Whole("tag", given["tag"], given["tag"] in paused.tags)
    if list(given) == ["host"]:
        is_paused = any(lookup.is_at(Select(host=given["host"]), host) for host in paused.hosts)
        return Whole("host", given["host"], is_paused)
    return None


@dataclass
class Proposal:
    action: Action
    force: bool
    revive: bool
    """A retry takes cancelled jobs too."""
    whole: Whole | None
    ids: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """The jobs that the command would change, by their state."""
    guarded: int = 0
    sample: list[Job] = field(default_factory=list)
    spared: Counter[str] = field(default_factory=Counter)
    """Why the other matches would be left alone, and how many for each reason."""
    cancelled: int = 0
    """Of those, the cancelled ones that a retry could take."""
    held: Counter[str | None] = field(default_factory=Counter)
    """Of the jobs that would be retried, how many each sort of hold would still keep waiting."""
    waiting: list[str] = field(default_factory=list)
    """For each of the others that its host or its ordering key would keep waiting, why."""
    other_budget: bool = False
    """Some job was last sent under another budget than the one in our own configuration."""

    @property
    def count(self) -> int:
        return sum(map(len, self.ids.values()))

    def add(self, visit: Visit, found: JobFilter, paused: pauses.Pauses, ids: list[str]) -> None:
        """Try the command on these jobs, and store nothing."""
        action, config, now, freed = self.action, visit.config, visit.transaction.now, []
        for job in visit.transaction.jobs(ids).values():
            # The pages offer force for the jobs that are held, and not to hurry delayed ones.
            force = self.force and not (found.select and job.start_at and job.start_at > now)
            step = step_of(
                action, job, now, config, found.select, force=force, cancelled=self.revive
            )
            what = paused.holding(job, config.kind(job.kind).endpoint, apart_from=found.given)
            if step.status == "skipped":
                self.spared[step.reason.partition(";")[0]] += 1
                self.cancelled += action == "retry" and job.cancelled and not self.revive
            elif what and action in TO_SEND and "job" not in found.given:
                self.spared[f"its {what} is paused"] += 1
            else:
                self._take(job, config.policy_for(job.kind).budget)
                if action == "retry" and step.job.state == State.DEFERRED:
                    self.held[step.job.hold] += 1
                elif action in TO_SEND:
                    freed.append(step.job)
        self.waiting += waiting_for(visit.transaction, config, freed).values()

    def _take(self, job: Job, budget: int | None) -> None:
        self.ids[job.state].append(job.id)
        self.guarded += job.guarded
        self.other_budget |= job.submissions > 0 and job.budget != budget
        if len(self.sample) < _SAMPLE:
            self.sample.append(job)


def confirmation(visit: Visit, action: str) -> Values:
    named, paused = action_named(action), pauses.read(visit.session)
    found = job_filter(visit, stopping=named not in TO_SEND)
    force, revive = (named == "retry" and visit.query.flag(name) for name in ("force", "cancelled"))
    lasting = whole(paused, found.given)
    is_news = lasting and named == ("resume" if lasting.paused else "pause")
    plan = Proposal(named, force, revive, lasting if is_news else None)
    matches = jobs.job_ids(visit.session, found.where)
    for start in range(0, len(matches), _AT_A_TIME):
        if plan.count < MOST_JOBS:
            plan.add(visit, found, paused, matches[start : start + _AT_A_TIME])
    return {
        "template": "confirm",
        "plan": plan,
        "unread": len(matches) - plan.count - plan.spared.total(),
        "given": found.given,
        "states": found.select and found.select.values("state"),
        "position": visit.session.last_position(),
    }
