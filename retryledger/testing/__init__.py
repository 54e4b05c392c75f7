"""For your tests. `reproduce` measures your own client, and `Harness` runs a ledger."""

from retryledger.services.reproduction import NeverCalled, Reproduction
from retryledger.testing.client_run import reproduce
from retryledger.testing.harness import Harness, VirtualClock, run_scenario
from retryledger.testing.harness import Received as Received

__all__ = ["Harness", "NeverCalled", "Reproduction", "VirtualClock", "reproduce", "run_scenario"]
