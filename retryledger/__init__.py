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
    from retryledger.adapters.store.backup import Transferred as Transferred
    from retryledger.async_ledger import AsyncLedger as AsyncLedger
    from retryledger.domain.errors import InvalidInput as InvalidInput
    from retryledger.domain.errors import NotDue as NotDue
    from retryledger.domain.errors import NotFound as NotFound
    from retryledger.domain.errors import RetryLedgerError as RetryLedgerError
    from retryledger.domain.errors import StoreError as StoreError
    from retryledger.domain.errors import StoreUnavailable as StoreUnavailable
    from retryledger.domain.hosts import HostLimits as HostLimits
    from retryledger.domain.job import Episode as Episode
    from retryledger.domain.job import Job as Job
    from retryledger.domain.outcomes import Outcome as Outcome
    from retryledger.domain.outcomes import Reply as Reply
    from retryledger.domain.policy import Policy as Policy
    from retryledger.domain.simulation.scenario import Scenario as Scenario
    from retryledger.domain.simulation.simulator import Send as Send
    from retryledger.domain.simulation.simulator import Simulation as Simulation
    from retryledger.domain.simulation.simulator import simulate as simulate
    from retryledger.domain.simulation.worst_case import Bound as Bound
    from retryledger.domain.simulation.worst_case import bound as bound
    from retryledger.domain.states import State as State
    from retryledger.guarding.attempts import Attempt as Attempt
    from retryledger.ledger import Ledger as Ledger
    from retryledger.projections.audit.answers import Audit as Audit
    from retryledger.projections.audit.answers import Group as Group
    from retryledger.projections.audit.answers import OverQuota as OverQuota
    from retryledger.projections.audit.answers import Period as Period
    from retryledger.projections.loops.thresholds import Thresholds as Thresholds
    from retryledger.projections.loops.verdicts import Finding as Finding
    from retryledger.projections.loops.verdicts import Loop as Loop
    from retryledger.projections.loops.verdicts import SetAside as SetAside
    from retryledger.projections.loops.verdicts import Storm as Storm
    from retryledger.projections.loops.verdicts import WhatIf as WhatIf
    from retryledger.services.enqueue import Receipt as Receipt
    from retryledger.services.enqueue import Request as Request
    from retryledger.services.erasure import Erased as Erased
    from retryledger.services.event_feed import FeedEvent as FeedEvent
    from retryledger.services.exchanges import Exchange as Exchange
    from retryledger.services.history import Entry as Entry
    from retryledger.services.history import History as History
    from retryledger.services.log_replay import Replay as Replay
    from retryledger.services.log_replay import replay as replay
    from retryledger.services.lookup import Select as Select
    from retryledger.services.purge import PurgeReport as PurgeReport
    from retryledger.worker.health import WorkerHealth as WorkerHealth
    from retryledger.worker.runner import Worker as Worker
    from retryledger.worker.submit_now import Submitted as Submitted
    from retryledger.worker.work_report import WorkReport as WorkReport
else:
    _HOMES = {
        "AsyncLedger": "async_ledger",
        "Attempt": "guarding.attempts",
        "Audit": "projections.audit.answers",
        "Bound": "domain.simulation.worst_case",
        "Config": "adapters.config.settings",
        "Entry": "services.history",
        "Episode": "domain.job",
        "Erased": "services.erasure",
        "Exchange": "services.exchanges",
        "FeedEvent": "services.event_feed",
        "Finding": "projections.loops.verdicts",
        "Group": "projections.audit.answers",
        "History": "services.history",
        "HostLimits": "domain.hosts",
        "InvalidInput": "domain.errors",
        "Job": "domain.job",
        "Kind": "adapters.config.kinds",
        "Ledger": "ledger",
        "LogFormatter": "adapters.logger",
        "Loop": "projections.loops.verdicts",
        "NotDue": "domain.errors",
        "NotFound": "domain.errors",
        "Outcome": "domain.outcomes",
        "OverQuota": "projections.audit.answers",
        "Period": "projections.audit.answers",
        "Policy": "domain.policy",
        "PurgeReport": "services.purge",
        "Receipt": "services.enqueue",
        "Replay": "services.log_replay",
        "Reply": "domain.outcomes",
        "Request": "services.enqueue",
        "Result": "adapters.payloads",
        "RetryLedgerError": "domain.errors",
        "Scenario": "domain.simulation.scenario",
        "Select": "services.lookup",
        "Send": "domain.simulation.simulator",
        "SetAside": "projections.loops.verdicts",
        "Simulation": "domain.simulation.simulator",
        "State": "domain.states",
        "StoreError": "domain.errors",
        "StoreUnavailable": "domain.errors",
        "Storm": "projections.loops.verdicts",
        "Submitted": "worker.submit_now",
        "Thresholds": "projections.loops.thresholds",
        "Transferred": "adapters.store.backup",
        "Verdict": "adapters.http.classifier",
        "WhatIf": "projections.loops.verdicts",
        "WorkReport": "worker.work_report",
        "Worker": "worker.runner",
        "WorkerHealth": "worker.health",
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
