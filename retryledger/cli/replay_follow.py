"""`retryledger replay --follow`: its loop, its output and its metrics."""

import signal
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from threading import Event

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from retryledger.cli.metrics_server import serving_metrics
from retryledger.cli.output import console, print_json, say, warn
from retryledger.cli.verdict_text import print_incident
from retryledger.domain.text import plural
from retryledger.projections.loops.reports import Report
from retryledger.projections.loops.summary import of_loop, of_storm, period
from retryledger.projections.loops.verdicts import Loop
from retryledger.services.logs.log_watch import Watch

_PAUSE = 1.0


def keep_watch(
    watch: Watch, json: bool, stop_on_loop: bool, host: str | None, port: int | None
) -> None:
    """Report until a signal, or until the input ends."""
    metrics = nullcontext("") if port is None else serving_metrics(_Metrics(watch), host, port)
    with _stop_signal() as stop, metrics as address:
        if address:
            note(f"metrics are at {address}")
        while True:
            last = stop.is_set() or (stop_on_loop and bool(watch.reported))
            for report in watch.step(time.monotonic(), last=last):
                _print(report, json)
            if last or watch.logs.finished:
                return
            if not watch.logs.behind:
                stop.wait(_PAUSE)


def note(text: str) -> None:
    warn(text, "note")


def _print(report: Report, json: bool) -> None:
    event, finding, number = report
    if json:
        print_json({"event": event, **vars(finding)})
        return
    incident = of_loop(finding, number) if isinstance(finding, Loop) else of_storm(finding, number)
    if event == "ended":
        say()
        say(f"{incident.label} has ended: {incident.name}", "bold green")
        say(f"  {plural(finding.submissions, 'submission')}, {period(finding.first, finding.last)}")
    else:
        print_incident(incident, top=1)
    console().file.flush()


@contextmanager
def _stop_signal() -> Iterator[Event]:
    """What has been read is stored before the command ends. A second signal ends it at once."""
    stop = Event()

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def on_signal(*_: object) -> None:
        restore()
        stop.set()

    before = {it: signal.signal(it, on_signal) for it in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield stop
    finally:
        restore()


class _Metrics(Collector):
    def __init__(self, watch: Watch) -> None:
        self._watch = watch

    def collect(self) -> Iterable[Metric]:
        watch, logs = self._watch, self._watch.logs
        going = ["loop" if isinstance(it, Loop) else "storm" for it in watch.ongoing]
        ongoing = GaugeMetricFamily(
            "retryledger_log_ongoing", "Loops and storms that have not ended.", labels=["finding"]
        )
        found = CounterMetricFamily(
            "retryledger_log_findings", "Loops and storms reported.", labels=["finding"]
        )
        for finding in ("loop", "storm"):
            ongoing.add_metric([finding], going.count(finding))
            found.add_metric([finding], watch.reported[finding])
        yield from (ongoing, found)
        for name, help, counts in (
            ("lines", "Lines read.", logs.lines),
            ("unreadable_lines", "Lines like requests that could not be read.", logs.unreadable),
        ):
            family = CounterMetricFamily(f"retryledger_log_{name}", help, labels=["source"])
            for source, count in list(counts.items()):
                family.add_metric([source], count)
            yield family
