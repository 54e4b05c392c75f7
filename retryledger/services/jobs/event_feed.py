"""Every event in the order of their commits, for projections that users keep themselves."""

import time
from collections.abc import Generator
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any

from retryledger.adapters.logger import log
from retryledger.adapters.store.event_store import DamagedEvent, event_of, page_after
from retryledger.adapters.store.queries import jobs
from retryledger.adapters.store.store import Store
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.errors import InvalidInput
from retryledger.domain.events import Event, Observed, Retracted
from retryledger.projections.projector import HANDLER_EVENTS, JOB_EVENTS

POLL_SECONDS = 0.1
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


class Feed:
    """No event can commit later with a lower position, so a reader needs only its own.

    Each page is read in a transaction of its own, so a slow reader holds nothing up.
    """

    def __init__(self, store: Store, after: int) -> None:
        if not isinstance(after, int) or after < 0:
            raise InvalidInput(f"`after` must be an event's position, or 0; {after!r} is neither")
        self._store, self._after = store, min(after, jobs.ALL)

    def events(self, follow: bool) -> Generator[FeedEvent]:
        while (page := self.next_page()) or follow:
            yield from page
            if not page:
                time.sleep(POLL_SECONDS)

    def next_page(self) -> list[FeedEvent]:
        """It is empty if there is nothing new."""
        page, self._after = self._store.read(partial(_page, after=self._after))
        return page


def data_of(event: Event) -> dict[str, Any]:
    return event.model_dump(mode="json", exclude={"type", "version", "at"})


def _page(transaction: Transaction, after: int) -> tuple[list[FeedEvent], int]:
    session = transaction.session
    found: list[tuple[int, str, Event]] = []
    while not found and (page := page_after(session, after)):
        for stored in page:
            after, stream = stored.id, str(stored.originator_id)
            try:
                found.append((stored.id, stream, event_of(stored)))
            except DamagedEvent as error:  # it must not hold up every later event
                log("warning", "store", "feed", job=stream, decision="damaged", reason=error.cause)
    runs = [stream for _, stream, event in found if isinstance(event, HANDLER_EVENTS)]
    owners = jobs.jobs_of_runs(session, runs) if runs else {}
    owners |= {stream: stream for _, stream, event in found if type(event) in _OF_A_JOB}
    return [
        FeedEvent(position, owners.get(stream), stream, e.version, e.type, e.at, data_of(e))
        for position, stream, e in found
    ], after
