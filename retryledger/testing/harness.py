"""The real worker and store, with a virtual clock and scripted replies.

def test_a_dead_endpoint_is_tried_three_times():
    with Harness(replies=[500]) as harness:
        harness.ledger.enqueue("https://api.example/report")
        harness.run("24h")
        assert len(harness.requests) == 3
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from os import PathLike
from typing import NamedTuple, Self

import httpx

from retryledger.adapters.config.settings import Config
from retryledger.adapters.http.client import OfflineClient
from retryledger.adapters.store.store import Store
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.errors import InvalidInput
from retryledger.domain.time import after, from_micros, seconds, to_micros, utc
from retryledger.ledger import Ledger
from retryledger.services.limiter import Limiter
from retryledger.worker.scheduler import Plan
from retryledger.worker.setup import Setup, opened
from retryledger.worker.shift import Shift
from retryledger.worker.work_report import Left, WorkReport

Duration = float | str | timedelta
Scripted = int | httpx.Response | Exception | Callable[[httpx.Request], httpx.Response]
Script = Sequence[Scripted]


class VirtualClock:
    """Pass it as a Ledger's `clock`. It moves only when told to."""

    def __init__(self, start: datetime = datetime(2030, 1, 1, tzinfo=UTC)) -> None:
        self.now = utc(start)

    def __call__(self) -> datetime:
        return self.now

    def advance(self, duration: Duration) -> None:
        self.now = after(self.now, seconds(duration))


class Received(NamedTuple):
    at: datetime
    request: httpx.Request


class Harness:
    """A ledger, in memory unless `db` says otherwise, whose requests never leave the process.

    replies: what each URL answers, in order; the last repeats. An entry is a status, an
        httpx.Response, an exception to raise, or a function of the request. A mapping gives
        each URL a script of its own, with "*" for the rest.
    """

    def __init__(
        self,
        replies: Script | Mapping[str, Script] = (200,),
        *,
        config: Config | str | PathLike[str] | None = None,
        db: str | PathLike[str] = ":memory:",
    ) -> None:
        self.clock = VirtualClock()
        self.requests: list[Received] = []
        self.replies = replies
        self._asked: Counter[str] = Counter()
        self._unscripted: list[str] = []
        client = OfflineClient(transport=httpx.MockTransport(self._answer), trust_env=False)
        self.ledger = Ledger(db, config=config, client=client, clock=self.clock)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.ledger.close()

    def run(self, duration: Duration = 0) -> WorkReport:
        """Let this much time pass with a worker running. With none, do what is due now."""
        return asyncio.run(self.run_async(duration))

    async def run_async(self, duration: Duration = 0) -> WorkReport:
        end = after(self.clock.now, seconds(duration))
        shift = _Skipping(*await opened(self.ledger), self.clock, to_micros(end))
        await shift.prepare()
        report = await shift.run()
        self.clock.now = end
        if self._unscripted:
            raise InvalidInput(f"no reply is scripted for {self._unscripted.pop()}")
        return report

    def _answer(self, request: httpx.Request) -> httpx.Response:
        url, script = str(request.url), self.replies
        self.requests.append(Received(self.clock.now, request))
        if isinstance(script, Mapping):
            script = script.get(url) or script.get("*", ())
        if not script:
            self._unscripted.append(url)
            return httpx.Response(404)
        reply = script[min(self._asked[url], len(script) - 1)]
        self._asked[url] += 1
        if isinstance(reply, Exception):
            raise reply
        if isinstance(reply, int):
            return httpx.Response(reply)
        if isinstance(reply, httpx.Response):  # a copy, since a response is used up by one request
            return httpx.Response(reply.status_code, headers=reply.headers, stream=reply.stream)
        return reply(request)


class _Skipping(Shift):
    """Moves the clock where a real worker would sleep."""

    def __init__(self, store: Store, setup: Setup, clock: VirtualClock, end: int) -> None:
        super().__init__(store, setup, concurrency=64)
        self._clock = clock
        self._end = end

    def _left_if_over(self, transaction: Transaction, limiter: Limiter, plan: Plan) -> Left | None:
        return {} if plan.next_at is None or plan.next_at > self._end else None

    async def _wait(self, plan: Plan, idle: bool) -> None:
        if idle and plan.next_at is not None:
            self._clock.now = from_micros(plan.next_at)
        else:
            await super()._wait(plan, idle)
