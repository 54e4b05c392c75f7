"""What the classes of settings accept, for type checkers.

A field holds what was parsed, such as seconds, and its argument may be what people write, such
as "30s". A test keeps these names equal to the fields.
"""

from typing import Literal, TypedDict

from retryledger.domain.time import Duration

Off = Literal[False, "none", "off"] | None


class HostLimitsArguments(TypedDict, total=False):
    rate: str | Off
    min_interval: Duration
    max_in_flight: int | Off
    circuit_failures: int | Off
    circuit_open: Duration
    hold_on_retry_after: bool
    hold_on_none_remaining: bool
