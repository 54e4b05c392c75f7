"""Completion handlers: what they are given, how they answer, and the ready-made ones.

A handler is a function, sync or async, of one Completion. It runs at least once after a job
succeeds or is given up. Returning means `applied`. Raise Skip for `skipped`, Fatal for a failure
that is final, and anything else to be tried again.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from types import TracebackType
from typing import Any, Generic, TypeVar

from retryledger.adapters.config.addresses import host_in
from retryledger.adapters.config.hooks import described
from retryledger.adapters.config.settings import Config
from retryledger.adapters.payloads import Result
from retryledger.domain.errors import InvalidInput
from retryledger.domain.events import SkippedItem
from retryledger.domain.handler_run import published_key
from retryledger.domain.identity import DEFAULT_KIND
from retryledger.domain.job import Job
from retryledger.domain.outcomes import SUCCESSES, Reply
from retryledger.domain.time import iso, seconds
from retryledger.domain.urls import digest
from retryledger.services.enqueueing import enqueue
from retryledger.services.enqueueing.enqueue import Checked, Request
from retryledger.services.upkeep.erasure import Removal

__all__ = ["Completion", "Fatal", "Skip", "follow_up", "publish", "retention"]

T = TypeVar("T")
Handler = Callable[["Completion"], Any]


class Skip(Exception):
    """There is nothing for this handler, or this item, to do. The message says why."""


class Fatal(Exception):
    """Another try would fail in the same way. The message says why."""


@dataclass
class Effects:
    """What a run has asked for. It is stored in the same commit as the run's end."""

    config: Config
    depth: int
    done_before: frozenset[str]
    secrets: tuple[str, ...] = field(default=(), repr=False)
    """The job's own, which must stay out of what is recorded of the run."""
    requests: list[Checked] = field(default_factory=list)
    prune: Removal | None = None
    done: list[str] = field(default_factory=list)
    skipped: list[SkippedItem] = field(default_factory=list)
    unfinished: list[str] = field(default_factory=list)
    item: str = ""
    """The item that is being worked on, if any."""
    asked: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class Completion:
    id: str
    """The same on every try of this handler for this completion."""
    job: Job
    """The job as it is now, which may be after it was requeued."""
    url: str | None = field(repr=False)
    """The job's full URL; None if its payload was erased. `result.url` is where redirects led."""
    at: datetime
    reply: Reply
    result: Result | None
    attempt: int
    _effects: Effects = field(repr=False)

    @property
    def succeeded(self) -> bool:
        return self.reply.outcome in SUCCESSES

    def enqueue(self, request: Request | str) -> None:
        """Ask for a follow-up job. It is stored when the handler ends, and never blocks.

        It has this job's tag unless it is given one. If this job recurs, the follow-up does not.
        """
        effects, job = self._effects, self.job
        request = Request(request) if isinstance(request, str) else request
        policy = effects.config.policy_for(job.kind)
        if effects.depth >= policy.max_chain:
            raise Fatal(f"the chain of follow-ups has reached max_chain ({policy.max_chain})")
        if request.tag is None:  # so that pausing or purging a tag reaches what its jobs led to
            request = replace(request, tag=job.tag)
        checked = enqueue.check(request, effects.config, effects.depth + 1)
        if request.key is None and effects.config.kind(request.kind).once:
            # Each call is a job of its own, but a handler that is tried again repeats its calls.
            call = digest(
                self.id, effects.item, checked.payload.ref, request.kind, request.tag or ""
            )
            effects.asked[call] += 1
            checked = checked._replace(job_id=digest(call, str(effects.asked[call])))
        # A job that handlers send again may be driven by a schedule, though it began without one.
        repeats = bool(policy.recurs or job.from_schedule or (effects.depth and job.generation > 1))
        effects.requests.append(checked._replace(from_schedule=repeats))

    def items(self, items: Iterable[T], key: Callable[[T], str] = str) -> Iterator["Item[T]"]:
        """Work through items so that one cannot sink the rest.

            for item in completion.items(entries):
                with item as entry:
                    ...

        Skip, Fatal and InvalidInput skip the item and are recorded. Any other error makes the
        handler run again later, for the unfinished items only.
        """
        for value in items:
            name = key(value)
            if digest(name, length=16) not in self._effects.done_before:
                yield Item(value, name, self._effects)


@dataclass(frozen=True)
class Item(Generic[T]):
    _value: T
    _name: str
    _effects: Effects

    def __enter__(self) -> T:
        self._effects.item = self._name
        return self._value

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> bool:
        self._effects.item = ""
        if isinstance(error, Skip | Fatal | InvalidInput):
            self._effects.skipped.append(SkippedItem(item=self._name, reason=str(error)))
        elif error is not None:
            self._effects.unfinished.append(f"{self._name}: {described(error)}")
            return isinstance(error, Exception)
        self._effects.done.append(digest(self._name, length=16))
        return True


def follow_up(
    find: Callable[[Completion], Iterable[Request | str]], *, kind: str = DEFAULT_KIND
) -> Handler:
    """After a success, enqueue each job that `find` returns and that does not exist yet."""

    def follow_up(completion: Completion) -> None:
        if not completion.succeeded:
            raise Skip("the job failed")
        found = [Request(it, kind=kind) if isinstance(it, str) else it for it in find(completion)]
        if not found:
            raise Skip("there is nothing to follow up")
        for item in completion.items(found, key=lambda request: request.key or request.url):
            with item as request:
                completion.enqueue(replace(request, if_new=True))

    return follow_up


def retention(
    *, keep: int | None = None, older_than: float | str | timedelta | None = None
) -> Handler:
    """After each completion, prune that job's old payloads and results."""
    rule = Removal(None if older_than is None else seconds(older_than), keep)

    async def retention(completion: Completion) -> None:
        completion._effects.prune = rule

    return retention


def publish(url: str, *, kind: str = DEFAULT_KIND) -> Handler:
    """POST each completion to `url` as JSON, by a job of its own with that kind's retries."""

    async def publish(completion: Completion) -> None:
        job = completion.job
        event = {
            "id": completion.id,
            "event": "succeeded" if completion.succeeded else "failed",
            "at": iso(completion.at),
            "job": job.id,
            "kind": job.kind,
            "url": job.url,
            "outcome": completion.reply.outcome,
            "status": completion.reply.status,
        }
        if job.key and job.key.startswith(published_key("")):
            raise Skip("a published event is not itself published")
        key = published_key(completion.id)
        completion.enqueue(Request(url, kind=kind, key=key, json=event, if_new=True))

    host_in(url)
    return publish
