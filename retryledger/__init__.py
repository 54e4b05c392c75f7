"""Stop, explain and bound HTTP resubmission loops.

Names load on first use, so that `retryledger.domain` and `--help` stay light.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from retryledger.adapters.config.kinds import Kind as Kind
    from retryledger.adapters.config.settings import Config as Config
    from retryledger.adapters.http.classifier import Verdict as Verdict
    from retryledger.adapters.logger import LogFormatter as LogFormatter
    from retryledger.adapters.payloads import Result as Result
    from retryledger.async_ledger import AsyncLedger as AsyncLedger
    from retryledger.domain.errors import InvalidInput as InvalidInput
    from retryledger.domain.errors import NotDue as NotDue
    from retryledger.domain.errors import NotFound as NotFound
    from retryledger.domain.errors import RetryLedgerError as RetryLedgerError
    from retryledger.domain.errors import StoreError as StoreError
    from retryledger.domain.errors import StoreUnavailable as StoreUnavailable
    from retryledger.domain.hosts import HostLimits as HostLimits
    from retryledger.domain.job import Job as Job
    from retryledger.domain.policy import Policy as Policy
    from retryledger.domain.simulation.scenario import Scenario as Scenario
    from retryledger.domain.simulation.simulator import simulate as simulate
    from retryledger.domain.simulation.worst_case import bound as bound
    from retryledger.ledger import Ledger as Ledger
    from retryledger.projections.loops.thresholds import Thresholds as Thresholds
    from retryledger.services.enqueue import Receipt as Receipt
    from retryledger.services.enqueue import Request as Request
    from retryledger.services.log_replay import replay as replay
    from retryledger.services.lookup import Select as Select
    from retryledger.worker.runner import Worker as Worker
else:
    _HOMES = {
        "AsyncLedger": "async_ledger",
        "Config": "adapters.config.settings",
        "HostLimits": "domain.hosts",
        "InvalidInput": "domain.errors",
        "Job": "domain.job",
        "Kind": "adapters.config.kinds",
        "Ledger": "ledger",
        "LogFormatter": "adapters.logger",
        "NotDue": "domain.errors",
        "NotFound": "domain.errors",
        "Policy": "domain.policy",
        "Receipt": "services.enqueue",
        "Request": "services.enqueue",
        "Result": "adapters.payloads",
        "RetryLedgerError": "domain.errors",
        "Scenario": "domain.simulation.scenario",
        "Select": "services.lookup",
        "StoreError": "domain.errors",
        "StoreUnavailable": "domain.errors",
        "Thresholds": "projections.loops.thresholds",
        "Verdict": "adapters.http.classifier",
        "Worker": "worker.runner",
        "bound": "domain.simulation.worst_case",
        "replay": "services.log_replay",
        "simulate": "domain.simulation.simulator",
    }
    __all__ = list(_HOMES)

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'retryledger' has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"retryledger.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__():
        return __all__
