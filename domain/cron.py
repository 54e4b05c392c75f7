"""Schedules by the calendar. A change of clocks is treated as Debian's cron treats it."""

from datetime import UTC, datetime
from itertools import islice, takewhile
from typing import NamedTuple

from cronsim import CronSim, CronSimError

from retryledger.domain.time import EPOCH, after, zone_named

_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


class Cron(NamedTuple):
    expression: str
    timezone: str

    def check(self) -> None:
        zone_named(self.timezone)
        try:
            self.next_after(EPOCH)
        except (CronSimError, StopIteration) as error:
            raise ValueError(
                f"cron {self.expression!r} names no time ({str(error).lower() or 'no such day'}); "
                'write minute, hour, day, month and weekday, as in "0 4 * * *"'
            ) from None

    def next_after(self, moment: datetime) -> datetime:
        times = self._after(moment.astimezone(zone_named(self.timezone)))
        # In an hour that comes twice, a time that is later on the wall may have passed already.
        return next(at for time in times if (at := time.astimezone(UTC)) > moment)

    def first_from(self, moment: datetime) -> datetime:
        return moment if self.names(moment) else self.next_after(moment)

    def names(self, moment: datetime) -> bool:
        return self.next_after(after(moment, -1)) == moment

    def runs_within(self, window: float, most: int = 100_000) -> int:
        """How many runs there are in so many seconds from a day's first, with no clock change."""
        times = self._after(after(EPOCH, -1))
        end = after(next(times), window)
        return 1 + sum(1 for _ in islice(takewhile(lambda time: time < end, times), most))

    def _after(self, start: datetime) -> CronSim:
        return CronSim(_NICKNAMES.get(self.expression.strip(), self.expression), start)
