"""Prometheus metrics, read from the store's running totals at each scrape."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from retryledger.adapters.logger import log
from retryledger.adapters.store import guard_state, limits
from retryledger.adapters.store.queries import dashboard, due
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.errors import StoreError
from retryledger.domain.events import HandlerStatus, RefusalReason
from retryledger.domain.guard import GUARD_KIND, MODES
from retryledger.domain.identity import DEFAULT_KIND
from retryledger.domain.job import Hold, State
from retryledger.domain.outcomes import FAILURES, SUCCESSES, Outcome
from retryledger.domain.time import to_micros
from retryledger.services.context import AnyLedger, context_of

__all__ = ["collector"]

_PATIENCE = 2.0  # well inside Prometheus's own timeout
_FAMILIES = {
    "submissions_total": (("kind", "outcome"), "Submissions that have ended."),
    "claims_total": (("kind",), "Submissions started."),
    "forced_claims_total": (("kind",), "Claims free to pass the budget and a Retry-After."),
    "expired_claims_total": (("kind",), "Claims that ran out with no reply stored."),
    "deferrals_total": (("kind", "reason"), "Times a job was held without using an attempt."),
    "refusals_total": (
        ("kind", "reason", "mode"),
        "Calls that a guard slowed, held or refused, or in observe mode would have.",
    ),
    "observed_successes_total": (
        ("kind", "reason"),
        "Calls that an observing guard would have stopped, and that then succeeded.",
    ),
    "guard_mode": (("mode",), "1 for the mode that is set for every guard on the ledger."),
    "unsent_total": (("kind",), "Claims whose request never left this machine."),
    "polls_total": (("kind",), "Polls of jobs that a server accepted."),
    "redirects_total": (("kind",), "Redirect hops followed."),
    "resends_total": (("kind",), "Further requests that auth flows made."),
    "handler_runs_total": (("kind", "status"), "Tries of completion handlers that have ended."),
    "jobs": (("kind", "state"), "Jobs in each state."),
    "queue_lag_seconds": (("kind",), "How long the oldest due job has been due."),
    "open_circuits": (("scope",), "Jobs, hosts and endpoints whose circuit is open."),
    "store_up": ((), "1 if the store could be read for this scrape."),
}

_Sample = tuple[str, tuple[str, ...], float]
_Totals = Counter[tuple[str, str, str]]
"""By metric, kind and label."""


def collector(ledger: AnyLedger) -> Collector:
    """The ledger's metrics, for your own registry: `REGISTRY.register(collector(ledger))`.

    They describe the whole store, so every process reports the same values. Collecting reads the
    store and blocks. If it cannot be read, only `retryledger_store_up` is reported, as 0.
    """
    return StoreCollector(ledger)


class StoreCollector(Collector):
    def __init__(self, ledger: AnyLedger, *, forgiving: bool = True) -> None:
        self._ledger = ledger
        self._forgiving = forgiving

    def describe(self) -> Iterable[Metric]:
        """Without this, registering would read the store."""
        return _families(())

    def collect(self) -> Iterable[Metric]:
        try:
            context = context_of(self._ledger)
            kinds = context.config.kinds
            return _families(context.store.read(lambda t: list(_samples(t, kinds)), _PATIENCE))
        except StoreError as error:
            if not self._forgiving:
                raise
            # Raising would take the application's other metrics down with ours.
            log("warning", "metrics", "collect", decision="skip", reason=str(error))
            return [family for family in _families([("store_up", (), 0)]) if family.samples]


def _families(samples: Iterable[_Sample]) -> list[Metric]:
    families = {
        name: (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(
            f"retryledger_{name}", text, labels=labels
        )
        for name, (labels, text) in _FAMILIES.items()
    }
    for name, labels, value in samples:
        families[name].add_metric(labels, value)
    return list(families.values())


def _samples(transaction: Transaction, configured: Collection[str]) -> Iterator[_Sample]:
    """Every series starts at 0, since `increase` cannot see the step that creates one."""
    session, now = transaction.session, to_micros(transaction.now)
    first_due = {kind.name: kind.send_at for kind in due.kinds(session)}
    rows = session.execute("SELECT metric, kind, label, value FROM rl_counters")
    totals: _Totals = Counter()
    for metric, kind, label, value in rows:
        totals[metric.removeprefix("purged_"), kind, label] += value  # a counter must not fall

    # A guard's healthy calls make no job, so their kind may be known only from its counters.
    sending = {kind for metric, kind, _ in totals if metric == "outcomes"}
    for kind in sorted({DEFAULT_KIND, *configured, *first_due, *sending}):
        yield from _of_sending(totals, kind)
        yield "queue_lag_seconds", (kind,), max(0, now - (first_due.get(kind) or now)) / 1e6
    guarded = {kind for metric, kind, _ in totals if metric in ("refusals", "would_refuse")}
    for kind in sorted({GUARD_KIND, *configured, *guarded}):
        yield from _of_guarding(totals, kind)
    chosen = guard_state.mode(session)
    yield from (("guard_mode", (mode,), int(mode == chosen)) for mode in MODES)
    circuits = Counter(each.scope for each in limits.shut(session, transaction.now) if each.circuit)
    yield "open_circuits", ("job",), dashboard.count_job_circuits(session, now)
    yield from (("open_circuits", (scope,), circuits[scope]) for scope in ("host", "endpoint"))
    yield "store_up", (), 1


def _of_sending(totals: _Totals, kind: str) -> Iterator[_Sample]:
    for name, metric, labels in (
        ("submissions_total", "outcomes", sorted(map(str, SUCCESSES | FAILURES))),
        ("deferrals_total", "deferrals", get_args(Hold)),
        ("handler_runs_total", "handlers", get_args(HandlerStatus)),
        ("jobs", "jobs", map(str, State)),
    ):
        yield from ((name, (kind, label), totals[metric, kind, label]) for label in labels)
    forced = totals["submissions", kind, "forced"]
    yield "claims_total", (kind,), totals["submissions", kind, "sent"] + forced
    yield "forced_claims_total", (kind,), forced
    yield "expired_claims_total", (kind,), totals["outcomes", kind, Outcome.CLAIM_EXPIRED]
    for metric in ("unsent", "polls", "redirects", "resends"):
        yield f"{metric}_total", (kind,), totals[metric, kind, ""]


def _of_guarding(totals: _Totals, kind: str) -> Iterator[_Sample]:
    for reason in get_args(RefusalReason):
        yield "refusals_total", (kind, reason, "enforce"), totals["refusals", kind, reason]
        yield "refusals_total", (kind, reason, "observe"), totals["would_refuse", kind, reason]
        yield "observed_successes_total", (kind, reason), totals["observed_successes", kind, reason]
