"""Moved to `runner`."""

from retryledger.worker.runner import WorkerHealth as WorkerHealth
