"""Moved."""

from retryledger.domain.server_hints import is_throttled as is_throttled
from retryledger.domain.server_hints import parse_retry_after as parse_retry_after
from retryledger.domain.server_hints import signals as signals
