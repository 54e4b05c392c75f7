"""The Ledger: everything a program does with a store."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

from retryledger.adapters.config.settings import Config, load_config
from retryledger.adapters.payloads import Result
from retryledger.adapters.store import backup, rebuild
from retryledger.adapters.store.inbox_callers import InboxWriter
from retryledger.adapters.store.queries import jobs as job_queries
from retryledger.adapters.store.store import Clock, Store
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.commands import control
from retryledger.domain.commands.enqueue import Trigger
from retryledger.domain.errors import InvalidInput
from retryledger.domain.identity import DEFAULT_KIND
from retryledger.domain.job import Job
from retryledger.domain.time import Duration, seconds, time_limit
from retryledger.guarding.ledger_base import Guarding
from retryledger.projections.audit.answers import Audit
from retryledger.services import lookup
from retryledger.services.auditing import auditor, rows
from retryledger.services.auditing.filters import Filters, Moment, scope_of
from retryledger.services.context import Context
from retryledger.services.enqueueing import enqueue, inbox
from retryledger.services.enqueueing.enqueue import Receipt, Request
from retryledger.services.jobs import exchanges, history
from retryledger.services.jobs.control import Options, operate
from retryledger.services.jobs.event_feed import Feed, FeedEvent
from retryledger.services.jobs.exchanges import Exchange
from retryledger.services.jobs.history import History
from retryledger.services.lookup import UNSET, Select, Target, Targets, Unset
from retryledger.services.upkeep import erasure, purge, transfer
from retryledger.services.upkeep.erasure import Erased
from retryledger.services.upkeep.purge import PurgeReport

if TYPE_CHECKING:
    import httpx
    import polars as pl

    from retryledger.worker.runner import WorkReport
    from retryledger.worker.submit_now import Submitted

T = TypeVar("T")

_EVERY_JOB = Select()


def as_config(given: Config | str | PathLike[str] | None) -> Config:
    if isinstance(given, Config):
        return given
    return Config.defaults() if given is None else load_config(given)


def _age(older_than: Duration | Unset) -> float | None:
    lookup.refuse_none(older_than=older_than)
    return None if older_than is UNSET else seconds(older_than)


class Ledger(Guarding):
    """A store of jobs. Safe to share between threads; in async code use AsyncLedger.

    db: a SQLite path, ":memory:" or a postgresql:// URL. Default: RETRYLEDGER_DB, else
        retryledger.db.
    config: a Config, or the path of a TOML file. Default: the `default` policy and no kinds.
    client: an httpx.AsyncClient to send with, in place of our own. It is never closed for you.
    clock: a function that gives the time. Default: the store's clock.
    create: whether to create a ledger where there is none, rather than raise StoreError.
    """

    def __init__(
        self,
        db: str | PathLike[str] | None = None,
        *,
        config: Config | str | PathLike[str] | None = None,
        client: "httpx.AsyncClient | None" = None,
        clock: Clock | None = None,
        create: bool = True,
    ) -> None:
        config = as_config(config)
        if db is None:
            db = os.environ.get("RETRYLEDGER_DB") or "retryledger.db"
        self.config = config
        self._client = client
        self._store = Store(os.fspath(db), create=create, clock=clock)
        self._inbox = InboxWriter(self._store)
        context = self._context()
        super().__init__(lambda: context.config, lambda: context, clock)

    def close(self) -> None:
        self._close_guards()
        self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # Asking

    def enqueue(
        self,
        url: str,
        *,
        kind: str = DEFAULT_KIND,
        key: str | None = None,
        body: bytes | str | None = None,
        json: Any = None,
        content_type: str | None = None,
        headers: Mapping[str, str] | None = None,
        method: str | None = None,
        delay: Duration | None = None,
        at: datetime | None = None,
        tag: str | None = None,
        priority: int | None = None,
        ordering_key: str | None = None,
        trigger: Trigger = "change",
        force: bool = False,
        if_new: bool = False,
        connection: object = None,
        timeout: Duration | None = None,
    ) -> Receipt:
        """Ask for a job. Once this returns, the request is stored.

        key: the job's identity within its kind, in place of all that it sends.
        delay, at: do not send it for this long, or before this time.
        tag: a label to select it by, such as its customer.
        priority: among jobs that are due, a higher one goes first.
        ordering_key: jobs with the same one go one at a time, in the order enqueued.
        force: let an explicit request pass the budget and a Retry-After.
        if_new: leave the job alone if it exists.
        connection: store it in the transaction of this connection, so that it commits or rolls
            back with your own changes. It may be from psycopg 3, sqlite3, SQLAlchemy or Django.
        timeout: raise StoreUnavailable rather than wait longer than this for the store.
        """
        request = Request(
            url,
            kind=kind,
            key=key,
            body=body,
            json=json,
            content_type=content_type,
            headers=headers,
            method=method,
            delay=delay,
            at=at,
            tag=tag,
            priority=priority,
            ordering_key=ordering_key,
            trigger=trigger,
            force=force,
            if_new=if_new,
        )
        return self.enqueue_many([request], connection=connection, timeout=timeout)[0]

    def enqueue_many(
        self,
        requests: Iterable[Request | str],
        *,
        connection: object = None,
        timeout: Duration | None = None,
    ) -> list[Receipt]:
        """Ask for many jobs, in few commits. If any is invalid, none is stored."""
        batch, limit = enqueue.check_all(requests, self.config), time_limit(timeout)
        if connection is None:
            return list(enqueue.enqueue_checked(self._store, self.config, batch, limit))
        return self._inbox.insert(connection, partial(inbox.prepare, self._context(), batch), limit)

    def submit(self, request: Request | str) -> "Submitted":
        """Make one submission now, as an explicit request, and wait for its outcome."""
        from retryledger.worker import event_loop
        from retryledger.worker.submit_now import submit

        return event_loop.run(submit(self, request), lasting=self._client is not None)

    def work(
        self, *, drain: bool = False, once: bool = False, concurrency: int = 64
    ) -> "WorkReport":
        """Run a Worker: for ever, until the queue drains, or for what is due now."""
        from retryledger.worker import event_loop
        from retryledger.worker.runner import Worker

        working = Worker(self, concurrency=concurrency).run(drain=drain, once=once)
        return event_loop.run(working, lasting=self._client is not None)

    def hit(self, target: Target) -> Job:
        """Record a use of the job's result."""
        [select] = lookup.to_change([target])
        return self._store.write(lambda t: t.append(control.hit(self._one(t, select), t.now)).job)

    # Reading

    def job(self, target: Target) -> Job:
        """The job with this id or URL. Raises NotFound, or InvalidInput if several match."""
        return self._read(lambda t: self._one(t, target))

    def jobs(self, select: Select = _EVERY_JOB, *, limit: int = 100, offset: int = 0) -> list[Job]:
        """A page of jobs: by state, and the most recently active first."""
        if limit < 0 or offset < 0:
            raise InvalidInput("a limit or an offset cannot be negative")
        limit, offset = min(limit, job_queries.ALL), min(offset, job_queries.ALL)
        return self._read(
            lambda t: job_queries.list_jobs(t.session, self._where(t, select), limit, offset)
        )

    def counts(self, select: Select = _EVERY_JOB) -> dict[str, int]:
        """How many jobs are in each of the five states."""
        return self._read(lambda t: job_queries.state_counts(t.session, self._where(t, select)))

    def result(self, target: Target, *, last_reply: bool = False) -> Result | None:
        """The job's latest successful reply; with `last_reply`, its latest of any sort."""
        return self._read(
            lambda t: exchanges.result(t, self._one(t, target), last_reply=last_reply)
        )

    def exchanges(self, target: Target, *, limit: int | None = None) -> list[Exchange]:
        """What each of the job's submissions sent, and its reply; with `limit`, only the latest."""
        return self._read(lambda t: exchanges.exchanges(t, self._one(t, target).id, limit))

    def history(
        self, target: Target, *, as_of: datetime | None = None, limit: int | None = None
    ) -> History:
        """The job's events and episodes, now or as of a time; with `limit`, only the latest."""
        self._flush_guards()
        return self._read(lambda t: history.history(t, self.config, target, as_of, limit))

    def audit(
        self,
        *,
        since: Moment = None,
        until: Moment = None,
        by: str | Iterable[str] = "url",
        top: int = 20,
        quota: str | None = None,
        compare: Moment = None,
        **filters: Unpack[Filters],
    ) -> Audit:
        """Count the submissions that match the filters, from `since` up to but not at `until`.

        by: what to group them by, such as url, route, host, status, user, site or day.
        quota: such as "24/24h". The URLs that broke it in any such window are in `over_quota`.
        compare: a moment, such as a deploy's. The answer then has `before` and `after`.
        """
        context = self._flushed()
        scope = scope_of(context, since, until, filters)
        return auditor.answer(context, scope, by, top, quota, compare)

    def audit_rows(
        self, since: Moment = None, until: Moment = None, **filters: Unpack[Filters]
    ) -> Iterator[dict[str, Any]]:
        """The submissions behind an audit's total, oldest first, in constant memory."""
        context = self._flushed()
        return rows.rows_of(context, scope_of(context, since, until, filters))

    def submissions(
        self, since: Moment = None, until: Moment = None, **filters: Unpack[Filters]
    ) -> "pl.DataFrame":
        """The same rows as `audit_rows`, in one frame."""
        context = self._flushed()
        return rows.frame_of(context, scope_of(context, since, until, filters))

    def events(self, after: int = 0, follow: bool = False) -> Iterator[FeedEvent]:
        """Every event past the position `after`, in commit order. `follow` waits for more."""
        return Feed(self._store, after).events(follow)

    # Operating

    def retry(
        self, targets: Targets, *, force: bool = False, cancelled: bool = False
    ) -> list[Receipt]:
        """Reset each job and make it due now. One that is `submitting` is skipped.

        A selection leaves succeeded, cancelled and delayed jobs alone. To take those too, select
        that state, or set `cancelled` or `force`.
        """
        return self._operate("retry", targets, force=force, cancelled=cancelled)

    def cancel(self, targets: Targets) -> list[Receipt]:
        """Fail each job, and drop whatever it has pending."""
        return self._operate("cancel", targets)

    def pause(self, targets: Targets) -> list[Receipt]:
        """Hold each job until it is resumed. A whole tag or host holds its later jobs too."""
        return self._operate("pause", targets)

    def resume(self, targets: Targets) -> list[Receipt]:
        """Put paused jobs back as they were."""
        return self._operate("resume", targets)

    # Upkeep

    def prune(
        self,
        *,
        older_than: Duration | Unset = UNSET,
        keep: int | Unset = UNSET,
        finished: bool = False,
        dry_run: bool = False,
    ) -> Erased:
        """Erase old payloads and results that no job uses.

        keep: keep this many of each job's newest payloads, and as many of its newest results.
        finished: also erase all that a finished job has, if it has had no event, not even a hit,
            for `older_than`.
        """
        lookup.refuse_none(keep=keep)
        rule = erasure.Removal(_age(older_than), None if keep is UNSET else keep, finished)
        return erasure.prune(self._store, rule, dry_run=dry_run)

    def purge(
        self,
        targets: Targets = _EVERY_JOB,
        *,
        older_than: Duration | Unset = UNSET,
        dry_run: bool = False,
    ) -> PurgeReport:
        """Delete jobs and imported history whole, events included.

        With `older_than`, only finished jobs go, and their daily counts stay for audits. Without
        it, jobs that are named, or selected by tag, key or URL, go at once and leave nothing.
        """
        return purge.purge(self._flushed(), targets, _age(older_than), dry_run=dry_run)

    def forget(self, targets: Targets) -> Erased:
        """Erase each named job's payloads and results, cancelling it if it still had work to do."""
        return erasure.forget(self._context(), targets)

    def verify(self) -> dict[str, int]:
        """Count what is wrong, which is nothing if the result is empty.

        The keys are the projections that differ from a rebuild, and `damaged_events`,
        `damaged_payloads` and `damaged_results`.
        """
        return self._store.read(lambda t: rebuild.verify(t.session))

    def rebuild(self) -> int:
        """Rebuild the projections from the events, and return how many events there are."""
        return self._store.write(lambda t: rebuild.rebuild(t.session), exclusive=True)

    def export(self, path: str | PathLike[str]) -> backup.Transferred:
        """Write one consistent snapshot of the ledger, secrets in payloads included."""
        return transfer.export(self._flushed(), Path(path))

    def restore(self, path: str | PathLike[str]) -> backup.Transferred:
        """Fill this ledger, which must be empty, from an export: all of it or none."""
        with backup.checked_export(Path(path)) as source:
            return transfer.restore(self._context(), source)

    def _context(self) -> Context:
        return Context(self._store, self.config, self._client)

    def _operate(
        self, action: control.Action, targets: Targets, **options: Unpack[Options]
    ) -> list[Receipt]:
        receipts = operate(self._flushed(), action, targets, **options)
        self._flush_guards()  # they read the store too, so their very next call obeys
        return receipts

    def _flushed(self) -> Context:
        """Guards store healthy calls in batches, which a count or an export must not miss."""
        self._flush_guards()
        return self._context()

    def _read(self, work: Callable[[Transaction], T]) -> T:
        return inbox.read_caught_up(self._store, self.config, work)

    def _one(self, transaction: Transaction, target: Target) -> Job:
        return lookup.one(transaction, self.config, target)

    def _where(self, transaction: Transaction, select: Select) -> job_queries.Where:
        return lookup.where(transaction, self.config, select)
