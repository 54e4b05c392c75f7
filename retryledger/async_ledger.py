"""The Ledger for async code: the same methods, none of which blocks the event loop."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from functools import partial, wraps
from itertools import islice
from os import PathLike
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar, Unpack

from retryledger.adapters.config.settings import Config
from retryledger.adapters.store.inbox_callers import is_async
from retryledger.adapters.store.store import Clock
from retryledger.domain.time import time_limit
from retryledger.guarding.ledger_base import Guarding
from retryledger.ledger import Ledger, as_config
from retryledger.services.auditing.filters import Filters, Moment
from retryledger.services.context import Context, context_of
from retryledger.services.enqueueing import inbox
from retryledger.services.enqueueing.enqueue import Receipt, Request, check_all
from retryledger.services.jobs.event_feed import POLL_SECONDS, Feed, FeedEvent
from retryledger.worker.runner import Worker, WorkReport
from retryledger.worker.submit_now import Submitted, submit

if TYPE_CHECKING:
    import httpx

P = ParamSpec("P")
T = TypeVar("T")


def _threaded(
    method: Callable[Concatenate[Ledger, P], T],
) -> Callable[Concatenate["AsyncLedger", P], Coroutine[Any, Any, T]]:
    async def run(self: "AsyncLedger", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await asyncio.to_thread(lambda: method(self._opened(), *args, **kwargs))

    return _with_signature_of(method, run)


def _with_signature_of(
    method: Callable[Concatenate[Ledger, P], T], run: Callable[..., Coroutine[Any, Any, T]]
) -> Callable[Concatenate["AsyncLedger", P], Coroutine[Any, Any, T]]:
    wraps(method)(run)
    return run


class AsyncLedger(Guarding):
    """Takes Ledger's arguments. It opens at `async with` or its first use, not when it is made."""

    def __init__(
        self,
        db: str | PathLike[str] | None = None,
        *,
        config: Config | str | PathLike[str] | None = None,
        client: "httpx.AsyncClient | None" = None,
        clock: Clock | None = None,
        create: bool = True,
    ) -> None:
        self._open = partial(Ledger, db, config=config, client=client, clock=clock, create=create)
        self._ledger: Ledger | None = None
        self._lock = threading.Lock()
        # Guards open the ledger on their own thread, so they work even if it cannot be opened.
        super().__init__(lambda: as_config(config), self._context, clock)

    def _opened(self) -> Ledger:
        with self._lock:
            if self._ledger is None:
                self._ledger = self._open()
                self._ledger._made = self._made
            return self._ledger

    def _context(self) -> Context:
        return context_of(self._opened())

    async def close(self) -> None:
        await asyncio.to_thread(self._close_guards)
        if self._ledger:
            await asyncio.to_thread(self._ledger.close)

    async def __aenter__(self) -> Self:
        await asyncio.to_thread(self._opened)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def submit(self, request: Request | str) -> Submitted:
        """Make one submission now, as an explicit request, and wait for its outcome."""
        return await submit(self, request)

    async def events(self, after: int = 0, follow: bool = False) -> AsyncIterator[FeedEvent]:
        """Every event past the position `after`, in commit order. `follow` waits for more."""
        feed = Feed((await asyncio.to_thread(self._context)).store, after)
        while (page := await asyncio.to_thread(feed.next_page)) or follow:
            for event in page:
                yield event
            if not page:
                await asyncio.sleep(POLL_SECONDS)

    async def audit_rows(
        self, since: Moment = None, until: Moment = None, **filters: Unpack[Filters]
    ) -> AsyncIterator[dict[str, Any]]:
        """The submissions behind an audit's total, oldest first, in constant memory."""
        rows = await asyncio.to_thread(lambda: self._opened().audit_rows(since, until, **filters))
        while page := await asyncio.to_thread(lambda: list(islice(rows, 1000))):
            for row in page:
                yield row

    async def work(
        self, *, drain: bool = False, once: bool = False, concurrency: int = 64
    ) -> WorkReport:
        """Run a Worker: for ever, until the queue drains, or for what is due now."""
        return await Worker(self, concurrency=concurrency).run(drain=drain, once=once)

    async def _enqueue(self, url: str, *, connection: object = None, **fields: Any) -> Receipt:
        limit = fields.pop("timeout", None)
        requests = [Request(url, **fields)]
        return (await self.enqueue_many(requests, connection=connection, timeout=limit))[0]

    async def _enqueue_many(
        self, requests: Iterable[Request | str], *, connection: object = None, **options: Any
    ) -> list[Receipt]:
        if connection is None:
            return await asyncio.to_thread(lambda: self._opened().enqueue_many(requests, **options))
        ledger = self._ledger or await asyncio.to_thread(self._opened)
        if not is_async(connection):
            # On a thread, the insert could outlive a cancelled caller and so miss its rollback.
            return ledger.enqueue_many(requests, connection=connection, **options)
        prepare = partial(inbox.prepare, context_of(ledger), check_all(requests, ledger.config))
        limit = time_limit(options.get("timeout"))
        return await ledger._inbox.insert_async(connection, prepare, limit)

    enqueue = _with_signature_of(Ledger.enqueue, _enqueue)
    enqueue_many = _with_signature_of(Ledger.enqueue_many, _enqueue_many)
    hit = _threaded(Ledger.hit)
    job = _threaded(Ledger.job)
    jobs = _threaded(Ledger.jobs)
    counts = _threaded(Ledger.counts)
    result = _threaded(Ledger.result)
    exchanges = _threaded(Ledger.exchanges)
    history = _threaded(Ledger.history)
    audit = _threaded(Ledger.audit)
    submissions = _threaded(Ledger.submissions)
    retry = _threaded(Ledger.retry)
    cancel = _threaded(Ledger.cancel)
    pause = _threaded(Ledger.pause)
    resume = _threaded(Ledger.resume)
    prune = _threaded(Ledger.prune)
    purge = _threaded(Ledger.purge)
    forget = _threaded(Ledger.forget)
    verify = _threaded(Ledger.verify)
    rebuild = _threaded(Ledger.rebuild)
    export = _threaded(Ledger.export)
    restore = _threaded(Ledger.restore)
