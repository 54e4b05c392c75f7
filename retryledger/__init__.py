"""Stop, explain and bound HTTP resubmission loops.

Names load on first use, so that `retryledger.domain` and `--help` stay light.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from retryledger.adapters.bodies import Result as Result
    from retryledger.adapters.config import Config as Config
    from retryledger.adapters.http.judging import Verdict as Verdict
    from retryledger.adapters.kinds import Kind as Kind
    from retryledger.adapters.logbook import LogFormatter as LogFormatter
    from retryledger.asynchronous import AsyncLedger as AsyncLedger
    from retryledger.domain.bounding import bound as bound
    from retryledger.domain.errors import InvalidInput as InvalidInput
    from retryledger.domain.errors import NotFound as NotFound
    from retryledger.domain.errors import RetryLedgerError as RetryLedgerError
    from retryledger.domain.errors import StoreError as StoreError
    from retryledger.domain.errors import StoreUnavailable as StoreUnavailable
    from retryledger.domain.hosts import HostLimits as HostLimits
    from retryledger.domain.job import Job as Job
    from retryledger.domain.policy import Policy as Policy
    from retryledger.domain.scenario import Scenario as Scenario
    from retryledger.domain.simulation import simulate as simulate
    from retryledger.enqueuing import Receipt as Receipt
    from retryledger.enqueuing import Request as Request
    from retryledger.finding import Select as Select
    from retryledger.ledger import Ledger as Ledger
    from retryledger.projections.loops import Thresholds as Thresholds
    from retryledger.replaying import replay as replay
    from retryledger.worker.runner import Worker as Worker
else:
    _HOMES = {
        "AsyncLedger": "asynchronous",
        "Config": "adapters.config",
        "HostLimits": "domain.hosts",
        "InvalidInput": "domain.errors",
        "Job": "domain.job",
        "Kind": "adapters.kinds",
        "Ledger": "ledger",
        "LogFormatter": "adapters.logbook",
        "NotFound": "domain.errors",
        "Policy": "domain.policy",
        "Receipt": "enqueuing",
        "Request": "enqueuing",
        "Result": "adapters.bodies",
        "RetryLedgerError": "domain.errors",
        "Scenario": "domain.scenario",
        "Select": "finding",
        "StoreError": "domain.errors",
        "StoreUnavailable": "domain.errors",
        "Thresholds": "projections.loops",
        "Verdict": "adapters.http.judging",
        "Worker": "worker.runner",
        "bound": "domain.bounding",
        "replay": "replaying",
        "simulate": "domain.simulation",
    }
    __all__ = list(_HOMES)

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'retryledger' has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"retryledger.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__():
        return __all__
