"""Moved."""

from retryledger.domain.policy import spelled_out as spelled_out
from retryledger.domain.policy import waits_of as waits_of
