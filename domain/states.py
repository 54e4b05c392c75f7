"""Moved to job.py."""

from retryledger.domain.job import FINISHED, WAITING, State

__all__ = ["FINISHED", "WAITING", "State"]
