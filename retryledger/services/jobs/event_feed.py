"""Every event in the order of their commits, for projections that users keep themselves."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any

from retryledger.adapters.logger import log
from retryledger.adapters.store.event_store import DamagedEvent, event_of
from retryledger.adapters.store.queries import jobs
from retryledger.adapters.store.store import Store
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.errors import InvalidInput
from retryledger.domain.events import Event, Observed, Retracted
from retryledger.projections.projector import HANDLER_EVENTS, JOB_EVENTS

_PAGE = 250  # an event from a log holds up to 200 submissions
_OF_A_JOB = {Observed, Retracted, *JOB_EVENTS}


@dataclass(frozen=True)
class FeedEvent:
    position: int
    """Pass it as `after` to resume. Positions rise, but not always by one."""
    job_id: str | None
    """The job that it concerns. None for an event of the whole ledger, such as a purge."""
    stream: str
    """The job's id again, except that each run of a handler has a stream of its own."""
    version: int
    """Its place in the stream, from 1."""
    type: str
    at: datetime
    data: dict[str, Any]
    """The event's other fields, as JSON values."""


def events(store: Store, after: int, follow: bool) -> Iterator[FeedEvent]:
    _check_position(after)  # now, where a generator would wait for its first `next`
    return _following(store, after) if follow else _stored(store, after)


async def events_async(store: Store, after: int, follow: bool) -> AsyncGenerator[FeedEvent]:
    _check_position(after)
    loop, appended = asyncio.get_running_loop(), asyncio.Event()

    def wake() -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(appended.set)

    with _listening(store, wake if follow else None):
        while True:
            appended.clear()
            while page := await asyncio.to_thread(store.read, partial(_page, after=after)):
                for event in page:
                    yield event
                after = page[-1].position
            if not follow:
                return
            with suppress(TimeoutError):
                await asyncio.wait_for(appended.wait(), store.backend.poll_interval)


def _check_position(after: int) -> None:
    if not isinstance(after, int) or after < 0:
        raise InvalidInput(f"`after` must be an event's position, or 0; {after!r} is neither")


def _stored(store: Store, after: int) -> Iterator[FeedEvent]:
    # Commits take turns, so no event can commit later with a lower position. Each page is read in
    # a transaction of its own, so a slow consumer holds nothing up.
    while page := store.read(partial(_page, after=after)):
        yield from page
        after = page[-1].position


def _following(store: Store, after: int) -> Iterator[FeedEvent]:
    appended = threading.Event()
    with _listening(store, appended.set):
        while True:
            appended.clear()
            for event in _stored(store, after):
                yield event
                after = event.position
            appended.wait(store.backend.poll_interval)


@contextmanager
def _listening(store: Store, wake: Callable[[], None] | None) -> Iterator[None]:
    if wake is None:
        yield
        return
    store.listeners.append(wake)
    stop = store.backend.listen(wake)
    try:
        yield
    finally:
        stop()
        store.listeners.remove(wake)


def _page(transaction: Transaction, after: int) -> list[FeedEvent]:
    session = transaction.session
    found: list[tuple[int, str, Event]] = []
    while not found and (
        page := session.recorder.select_notifications(min(after, jobs.ALL) + 1, _PAGE)
    ):
        for stored in page:
            after, stream = stored.id, str(stored.originator_id)
            try:
                found.append((stored.id, stream, event_of(stored)))
            except DamagedEvent as error:  # it must not hold up every later event
                log("warning", "store", "feed", job=stream, decision="damaged", reason=error.cause)
    runs = [stream for _, stream, event in found if isinstance(event, HANDLER_EVENTS)]
    job_of_run = jobs.jobs_of_runs(session, runs) if runs else {}
    return [
        FeedEvent(
            position=position,
            job_id=stream if type(event) in _OF_A_JOB else job_of_run.get(stream),
            stream=stream,
            version=event.version,
            type=event.type,
            at=event.at,
            data=event.model_dump(mode="json", exclude={"type", "version", "at"}),
        )
        for position, stream, event in found
    ]
