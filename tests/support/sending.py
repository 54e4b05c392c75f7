"""A ledger that sends to real servers by a virtual clock, and replies for those servers to give."""

import asyncio
from datetime import timedelta

from aiohttp import web

from retryledger import Config, Kind, Ledger
from retryledger.testing import VirtualClock


class Live:
    """The keywords are the settings of the default kind."""

    def __init__(self, client=None, kinds=None, clock=None, **kind):
        self.clock = clock or VirtualClock()
        config = Config(kinds={"default": Kind(**kind), **(kinds or {})}, public_only=False)
        self.ledger = Ledger(":memory:", config=config, client=client, clock=self.clock)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.ledger.close()

    def run(self, hours=0):
        """Send what is due now, and all that falls due in this many hours."""
        end = self.clock.now + timedelta(hours=hours)
        while True:
            self.ledger.work(once=True)
            due = min(filter(None, (job.run_at for job in self.ledger.jobs())), default=None)
            if due is None or due > end:
                return
            self.clock.now = max(self.clock.now, due)

    def send(self, url, hours=6, **request):
        """The job, after this many hours."""
        id = self.ledger.enqueue(url, **request).job.id
        self.run(hours)
        return self.ledger.job(id)

    def waits(self, job):
        return (job.run_at - self.clock.now).total_seconds()


def answering(status=200, **response):
    async def reply(request):
        return web.Response(status=status, **response)

    return reply


def redirecting(status, location, **headers):
    return answering(status, headers={"location": location, **headers})


def in_turn(*replies):
    """One reply after another. The last repeats."""
    left = list(replies)

    async def reply(request):
        return await (left.pop(0) if len(left) > 1 else left[0])(request)

    return reply


def writing(raw, *, then="close"):
    """These bytes, and then the connection is closed or left to hang."""

    async def reply(request):
        request.transport.write(raw)
        if then == "hang":
            await asyncio.Event().wait()
        request.transport.close()
        return web.Response()

    return reply
