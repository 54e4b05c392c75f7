"""What the classes of settings accept, for type checkers.

A field holds what was parsed, such as seconds, and its argument may be what people write, such
as "30s". A test keeps these names equal to the fields.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from retryledger.domain.time import Duration

Off = Literal[False, "none", "off"] | None


class PolicyArguments(TypedDict, total=False):
    name: str
    max_attempts: int | Off
    free_tries: int
    base_delay: Duration
    multiplier: float
    max_delay: Duration
    delays: Sequence[Duration]
    jitter: float
    circuit: Duration | Off
    classes: Mapping[str, Any]
    permanent: Sequence[str]
    retry_statuses: Sequence[int]
    gone_statuses: Sequence[int]
    only_2xx: bool
    free_resends: int
    request_timeout: Duration
    claim_timeout: Duration
    poll_min: Duration
    poll_max: Duration
    poll_deadline: Duration
    retry_after_statuses: Sequence[int]
    server_hints: bool
    retry_after_min: Duration
    retry_after_max: Duration
    retry_after_growth: Duration | Off
    deferral_limit: Duration | Off
    change_interval: Duration
    auto_failed_limit: int
    auto_succeeded_limit: int
    auto_refresh_after: Duration | Off
    budget: int | Off
    every: Duration | Off
    guarded: bool
    count_successes: bool
    healthy_statuses: Sequence[int]
    abandon_after: Duration
    endpoint_failures: int | Off
    retry_share: float | Off
    retry_reserve: int
    retry_window: Duration
    store_timeout: Duration
    refusal_pause: Duration
    max_chain: int
    handler_attempts: int
    handler_delay: Duration
    handler_timeout: Duration


class HostLimitsArguments(TypedDict, total=False):
    rate: str | Off
    min_interval: Duration
    max_in_flight: int | Off
    circuit_failures: int | Off
    circuit_open: Duration
    hold_on_retry_after: bool
    hold_on_none_remaining: bool
