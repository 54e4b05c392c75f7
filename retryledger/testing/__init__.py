"""For your tests. `reproduce` measures your own client, and `Harness` runs a ledger."""

from retryledger.services.reproducing.reproduction import Inconclusive, NeverCalled, Reproduction
from retryledger.testing.client_run import reproduce, run_scenario
from retryledger.testing.harness import Harness, VirtualClock

__all__ = [
    "Harness",
    "Inconclusive",
    "NeverCalled",
    "Reproduction",
    "VirtualClock",
    "reproduce",
    "run_scenario",
]
