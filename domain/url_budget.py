"""A kind's daily budget for each URL, which all of the kind's jobs for that URL share."""

from dataclasses import dataclass, field
from datetime import datetime

from retryledger.domain import events as ev
from retryledger.domain.commands.step import Draft, Step
from retryledger.domain.hosts import CLOCK_SLACK
from retryledger.domain.job import Job
from retryledger.domain.quotas import Rate, Window
from retryledger.domain.time import DAY


@dataclass(frozen=True)
class UrlBudget:
    window: Window = field(default_factory=Window)
    waiting: int = 0
    """How many of the places that will come free already have a deferred job waiting for them."""

    def spent(self, budget: int, at: datetime) -> "UrlBudget":
        return UrlBudget(self.window.add(Rate(budget, DAY), at), max(0, self.waiting - 1))

    def refunded(self, claimed_at: datetime) -> "UrlBudget":
        return UrlBudget(self.window.remove(claimed_at), self.waiting)

    def defer(self, job: Job, budget: int, now: datetime) -> tuple["UrlBudget", Step] | None:
        """Defer a due job if the budget is used up. A poll or a forced request always goes.

        Each job waits for a place of its own, or else for the last, so that a backlog does not
        wake and write an event for every job whenever one place comes free.
        """
        rate = Rate(budget, DAY)
        if job.claim or job.forced or self.window.room(rate, now):
            return None
        ahead = min(self.waiting, budget - 1)
        draft = Draft(job, now)
        reason = f"the budget of {budget} submissions in 24 h for this URL is used up"
        due_at = self.window.frees_at(rate, ahead)
        draft.add(ev.Deferred, hold="budget", reason=reason, due_at=due_at)
        return UrlBudget(self.window, ahead + 1), draft.done("deferred", reason)

    def as_of(self, now: datetime) -> "UrlBudget":
        """Submissions dated in the future, by a clock that was wrong, count as made just now."""
        ahead = (self.window.sends[-1][0] - now).total_seconds() if self.window.sends else 0
        return UrlBudget(self.window.shifted(-ahead), self.waiting) if ahead > CLOCK_SLACK else self
