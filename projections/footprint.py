"""What some streams have added to the running totals, so that purging them can take it away."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice

from retryledger.domain.events import Event
from retryledger.domain.handler_run import HandlerRun
from retryledger.domain.job import Job
from retryledger.projections import read_models, traffic
from retryledger.projections.projector import Changes
from retryledger.projections.tables import Row, Table

# Every row of these belongs to the stream that the first column of its key names.
OF_ONE_STREAM = [t for t in read_models.ALL if t.stream_column]
_TOTALS = [t for t in read_models.ALL if t.sums and not t.stream_column]
_EVENTS_AT_ONCE = 200


class Footprint:
    """It runs the projector over the events again, so it cannot disagree with a rebuild."""

    def __init__(self, events: Iterable[tuple[str, Event]]) -> None:
        self.events = 0
        self._sums: dict[Table, dict[Row, list[int]]] = {table: {} for table in _TOTALS}
        jobs: dict[str, Job] = {}
        runs: dict[str, HandlerRun] = {}
        remaining = iter(events)
        while page := list(islice(remaining, _EVENTS_AT_ONCE)):
            changes = Changes()
            for stream, event in page:
                changes.apply(stream, event, jobs, runs)
            self._add(changes)
            self.events += len(page)

    def negated(self) -> Iterator[tuple[Table, list[Row]]]:
        """Rows that, added to the totals, leave them as if the streams had never been."""
        for table, sums in self._sums.items():
            yield table, [(*fixed, *(-n for n in added)) for fixed, added in sums.items()]

    def url_keys(self) -> list[str]:
        return [key for key, *_ in self._sums[read_models.URL_COUNTS]]

    def lasting_counters(self) -> Counter[tuple[str, str, str]]:
        """The counters that stay for the metrics' sake: those of things that happened."""
        lasting: Counter[tuple[str, str, str]] = Counter()
        for (metric, kind, label), (value,) in self._sums[read_models.COUNTERS].items():
            if metric == "submissions" and label != traffic.PURGED:
                # Audits read `submissions`, and must count only what the store can still show.
                lasting["purged_submissions", kind, label] += value
            elif metric not in ("submissions", "jobs", "urls", "audit"):
                lasting[metric, kind, label] += value
        return +lasting

    def _add(self, changes: Changes) -> None:
        for table, rows in changes.rows():
            if (sums := self._sums.get(table)) is None:
                continue
            split = len(table.types) - len(table.sums)
            for row in rows:
                before = sums.get(row[:split], [0] * (len(row) - split))
                sums[row[:split]] = [a + b for a, b in zip(before, row[split:], strict=True)]
