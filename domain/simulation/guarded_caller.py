"""A guarded job on a virtual clock, whose one caller tries again as soon as it is let through."""

from bisect import bisect_left
from collections.abc import Collection, Iterator
from datetime import datetime
from itertools import count, islice

from retryledger.domain import events as ev
from retryledger.domain.commands import guard
from retryledger.domain.commands.enqueue import create
from retryledger.domain.commands.step import Draft
from retryledger.domain.errors import InvalidInput
from retryledger.domain.guard import gap_after, is_outage
from retryledger.domain.job import FINISHED, Job
from retryledger.domain.outcomes import Outcome, Reply
from retryledger.domain.policy import Policy
from retryledger.domain.simulation.scenario import Scenario, Turn
from retryledger.domain.time import DAY, EPOCH, after, spoken

_MOST_STEPS = 20_000_000
_LONGEST_RUN = 20_000
_ENDLESS = 1_000
_STATUSES = {Outcome.HTTP_429: 429, Outcome.HTTP_5XX: 500}


def next_claim(
    job: Job, now: datetime, policy: Policy, until: datetime | None
) -> tuple[Job, datetime]:
    """A real guard makes no claim for most tries, but one gives the same counts and waits."""
    if job.claim or job.state in FINISHED:
        return job, now
    at = _next_send(job, now, policy)
    if until and at > until:
        return job, now
    return guard.admit(job, guard.Try(at), policy)[0].job, at


def answer(job: Job, reply: Reply, now: datetime, policy: Policy) -> Job:
    assert job.claim
    return guard.settle(job, guard.Try(now, token=job.claim.token), reply, now, policy).job


def ask(job: Job, now: datetime) -> Job:
    """The program makes the call again. While it is failing, that changes nothing."""
    draft = Draft(job, now)
    if job.state in FINISHED:
        draft.add(ev.Requeued, trigger="explicit", due_at=draft.now)
    return draft.job


def _next_send(job: Job, at: datetime, policy: Policy) -> datetime:
    if job.episode and not job.episode.ending:
        at = max(at, after(job.recent[-1], gap_after(job.episode.submissions, policy)))
    while found := guard.refusal(job, at, policy):
        at = found.run_at
    return at


def worst_case(policy: Policy, replies: Collection[str]) -> tuple[Scenario, bool, tuple[str, ...]]:
    """The fastest schedule that the policy allows, whether it has no end, and what it assumes.

    Waits only grow while a request fails, so a caller does best to send as soon as it may. Its one
    choice is when to stay away for `abandon_after`, which starts it afresh.
    """
    outcomes = [each for each in Outcome if each in replies and is_outage(Reply(outcome=each))]
    assumptions = [
        "It has one caller, and the store is up. Other callers add requests until it is held.",
        "Nobody uses `retry`, and the policy does not change.",
        "The window is any 24 h, with its end left out. Jitter is off: it only adds to waits.",
    ]
    turns: list[Turn]
    if policy.count_successes and policy.budget:
        turns = [Turn(outcome=Outcome.OK, then="change", times=policy.budget + 1)]
        assumptions[0] = "The bound is for one request, whatever its replies and its callers."
        return _witness(turns), False, tuple(assumptions)
    if not outcomes:
        endless = [Turn(outcome=Outcome.HTTP_4XX, status=400, times=_ENDLESS)]
        return _witness(endless), True, ("These replies are answers, which are only ever slowed.",)

    outcome = Outcome.HTTP_5XX if Outcome.HTTP_5XX in outcomes else outcomes[0]
    failure = Turn(outcome=outcome, status=_STATUSES.get(outcome))
    assumptions[:0] = [
        "The bound is for one request while it gets a 5xx, a 429 or no reply, each at once.",
        "Healthy calls and long polls are not limited, and other 4xx replies are only slowed.",
    ]
    unbudgeted = policy.model_copy(update={"budget": None, "jitter": 0.0})
    most = policy.budget + 1 if policy.budget else _LONGEST_RUN
    sends = list(islice(_sends(unbudgeted, failure.reply()), most))
    if len(sends) == most:
        turns = [failure.model_copy(update={"times": most if policy.budget else _ENDLESS})]
        return _witness(turns), not policy.budget, tuple(assumptions)
    *earlier, last = _fastest_runs(sends, policy)
    away = failure.model_copy(update={"late": policy.abandon_after})
    turns = []
    for size in earlier:
        turns += [failure.model_copy(update={"times": size - 1})] * (size > 1) + [away]
    turns.append(failure.model_copy(update={"times": last}))
    if not policy.budget:
        minutely = sum(1 for _ in _sends(unbudgeted, failure.reply(), every=60))
        assumptions.append(
            f"A caller that never stays away for {spoken(policy.abandon_after)} makes at most "
            f"{len(sends):,}, and one that tries once a minute makes {minutely:,}."
        )
    return _witness(turns), False, tuple(assumptions)


def _witness(turns: list[Turn]) -> Scenario:
    note = "The fastest schedule that the policy allows."
    return Scenario(note=note, duration=36_500 * DAY, jitter=False, turns=tuple(turns))


def _sends(policy: Policy, reply: Reply, every: float = 0) -> Iterator[tuple[float, float]]:
    """A day of one run: the second of each send, and the second at which its hold ends."""
    job, now = create("https://job.example/", EPOCH, guarded=True).job, EPOCH
    while True:
        at = _next_send(job, now, policy)
        second = (at - EPOCH).total_seconds()
        second += -second % every if every else 0
        if second >= DAY:
            return
        job, now = next_claim(job, after(EPOCH, second), policy, None)
        job = answer(job, reply, now, policy)
        yield second, (job.due_at - EPOCH).total_seconds()
        now = after(now, every)


def _fastest_runs(sends: list[tuple[float, float]], policy: Policy) -> list[int]:
    """The sizes of the runs that fit most sends into a day, found by dynamic programming."""
    costs = [due + policy.abandon_after for _, due in sends]
    # For each number of sends: the least time in which whole runs make them, and the last's size.
    quickest = [(0.0, 0)]
    for total in count(1):
        if total * len(costs) > _MOST_STEPS:
            raise InvalidInput(
                f"the policy {policy.name} allows too many cases to search; "
                "lengthen abandon_after or set a budget"
            )
        sizes = range(1, min(total, len(costs)) + 1)
        best = min((quickest[total - size][0] + costs[size - 1], size) for size in sizes)
        if best[0] >= DAY:
            break
        quickest.append(best)

    def with_last_run(total: int) -> tuple[int, int]:
        last = bisect_left(sends, (DAY - quickest[total][0],))
        return total + last, last

    total, last = max(map(with_last_run, range(len(quickest))))
    runs, total = [last], total - last
    while total:
        runs.insert(0, quickest[total][1])
        total -= runs[0]
    return runs
