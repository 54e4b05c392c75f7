"""What a guard keeps for an endpoint and for a host. Neither is history: both soon expire."""

from dataclasses import dataclass, replace
from datetime import datetime

from retryledger.domain.commands.guard import Refusal
from retryledger.domain.outcomes import FAILURES, Outcome, Reply
from retryledger.domain.policy import Policy
from retryledger.domain.time import EPOCH, after

# These blame the request, and show that the endpoint is there to answer.
_REQUEST_FAILURES = {Outcome.HTTP_4XX, Outcome.AUTHENTICATION}
_SLOTS = 10


@dataclass(frozen=True)
class Circuit:
    """The failures in a row of one method and URL, whatever the query and the body."""

    failures: int = 0
    since: datetime = EPOCH
    """When the first of them ended."""
    waits: int = 0
    """How often it has opened since then. With none, it is closed."""
    due_at: datetime = EPOCH
    """When a probe may go or, while it is closed, when its latest failure ended."""
    probe_expires_at: datetime = EPOCH

    @property
    def is_open(self) -> bool:
        return self.waits > 0

    def expires_at(self, policy: Policy) -> datetime:
        return after(self.due_at, policy.abandon_after)

    def at(self, now: datetime, policy: Policy) -> "Circuit":
        """Closed and blank, if it has been idle for long or the policy has no circuits."""
        return self if policy.endpoint_failures and now < self.expires_at(policy) else CLOSED

    def refusal(self, now: datetime, policy: Policy) -> Refusal | None:
        why = f"its endpoint has failed {self.failures} times in a row"
        if self.is_open and now < self.due_at:
            return Refusal("circuit", self.due_at, why)
        if self.is_open and now < self.probe_expires_at:
            until = after(now, _wait(self.waits, policy))
            return Refusal("circuit", until, f"{why}, and another try is out")
        return None

    def probed(self, now: datetime, policy: Policy) -> "Circuit":
        return replace(self, probe_expires_at=after(now, policy.claim_timeout))

    def answered(self, reply: Reply, sent_at: datetime, policy: Policy) -> "Circuit":
        ended_at = after(sent_at, reply.duration or 0)
        is_probe = self.is_open and sent_at >= self.due_at
        if reply.outcome == Outcome.UNKNOWN:
            if not is_probe:
                return self
            due_at = after(ended_at, _wait(self.waits, policy))
            return replace(self, due_at=due_at, probe_expires_at=EPOCH)
        if reply.outcome not in FAILURES or reply.outcome in _REQUEST_FAILURES:
            # Successes are stored in batches, so this one may be older than the failures.
            return CLOSED if ended_at >= self.since else self
        if policy.endpoint_failures is None:
            return CLOSED
        failures, since = self.failures + 1, self.since if self.failures else ended_at
        if self.is_open and not is_probe:
            return replace(self, failures=failures)
        if not self.is_open and failures < policy.endpoint_failures:
            return Circuit(failures, since, 0, ended_at)
        # One caller's Retry-After may not be meant for the others, so it counts only so far.
        asked = min(reply.retry_after or 0, policy.max_delay)
        wait = max(_wait(self.waits + 1, policy), asked)
        return Circuit(failures, since, self.waits + 1, after(ended_at, wait))


CLOSED = Circuit()


def _wait(number: int, policy: Policy) -> float:
    """The same waits as a request's, once its free tries are over."""
    return policy.backoff(policy.free_tries - 1 + number)


@dataclass(frozen=True)
class Traffic:
    """A host's recent first tries and retries, counted in tenths of the policy's window."""

    slots: tuple[tuple[datetime, int, int], ...] = ()
    """Each has its start, its first tries and its retries."""

    def expires_at(self, policy: Policy) -> datetime:
        return after(self.slots[-1][0] if self.slots else EPOCH, policy.retry_window)

    def refusal(self, now: datetime, policy: Policy) -> Refusal | None:
        """Why one more retry would be too many, if it would."""
        if policy.retry_share is None:
            return None
        slots = self._recent(now, policy)
        firsts, retries = sum(slot[1] for slot in slots), sum(slot[2] for slot in slots)
        if retries + 1 <= policy.retry_reserve + policy.retry_share * firsts:
            return None
        oldest = next(start for start, _, retried in slots if retried)
        why = f"its host has just had {retries} retries for {firsts} first tries"
        return Refusal("retries", after(oldest, policy.retry_window), why)

    def counted(
        self, now: datetime, policy: Policy, *, firsts: int = 0, retries: int = 0
    ) -> "Traffic":
        if policy.retry_share is None:
            return self
        slots, start = self._recent(now, policy), now
        if slots and now < after(slots[-1][0], policy.retry_window / _SLOTS):
            start, earlier_firsts, earlier_retries = slots.pop()
            firsts, retries = firsts + earlier_firsts, retries + earlier_retries
        return Traffic((*slots, (start, firsts, retries)))

    def _recent(self, now: datetime, policy: Policy) -> list[tuple[datetime, int, int]]:
        start, end = after(now, -policy.retry_window), after(now, policy.retry_window)
        return [slot for slot in self.slots if start < slot[0] < end]  # a clock may step back
