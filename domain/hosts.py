"""Moved."""

from retryledger.domain.limits import NO_LIMITS as NO_LIMITS
from retryledger.domain.limits import HostLimits as HostLimits
from retryledger.domain.limits import HostTable as HostTable
from retryledger.domain.limits import host_pattern as host_pattern
