"""A policy: the numbers behind every rule, how one is laid over another, and its words."""

import math
from collections.abc import Mapping
from contextlib import suppress
from itertools import pairwise
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from retryledger.domain.cron import Cron
from retryledger.domain.errors import InvalidInput
from retryledger.domain.outcomes import FAILURES, Outcome
from retryledger.domain.presets import PRESETS
from retryledger.domain.settings import (
    OFF,
    Count,
    OptionalCount,
    OptionalTime,
    Positive,
    Seconds,
    Settings,
    off_or,
)
from retryledger.domain.time import DAY, seconds, spoken

FOR_GUARDS = frozenset(
    {"count_successes", "healthy_statuses", "slow_after", "slow_gap", "hold_after"}
    | {"abandon_after", "endpoint_failures", "store_timeout", "refusal_pause"}
)
_FOR_BOTH = frozenset(
    {"name", "guarded", "max_attempts", "free_tries", "base_delay", "multiplier", "max_delay"}
    | {"budget", "claim_timeout", "retry_after_statuses", "retry_after_max", "server_hints"}
)
_RANGES = (
    ("base_delay", "max_delay"),
    ("poll_min", "poll_max"),
    ("retry_after_min", "retry_after_max"),
)
# Two ways to say one thing. A policy has one of them, and giving it drops an inherited other.
_RIVALS = {"delays": ("base_delay", "multiplier", "max_delay"), "every": ("cron", "timezone")}


def _failure(outcome: Outcome) -> Outcome:
    if outcome not in FAILURES:
        raise ValueError(f"{outcome} is not a failure class")
    return outcome


FailureClass = Annotated[Outcome, AfterValidator(_failure)]
Statuses = tuple[Annotated[int, Field(ge=100, le=599)], ...]


class ClassRule(Settings):
    """One row of a per-class table. What it leaves out comes from the policy."""

    max_attempts: Count | None = None
    delay: Seconds | None = None
    circuit: Positive | None = None


class Policy(Settings):
    """docs/reference/policies.md explains each setting. `Policy.of` starts from a preset."""

    name: str = "default"

    max_attempts: OptionalCount = 3
    free_tries: Count = 1
    base_delay: Seconds = 120
    multiplier: float = Field(default=2, ge=1, le=1000)
    max_delay: Seconds = 3600
    delays: tuple[Seconds, ...] = ()
    jitter: float = Field(default=0.1, ge=0, le=1)
    circuit: OptionalTime = None
    classes: Mapping[FailureClass, ClassRule] = {}
    permanent: tuple[FailureClass, ...] = (
        Outcome.HTTP_4XX,
        Outcome.AUTHENTICATION,
        Outcome.BLOCKED,
    )
    retry_statuses: Statuses = (408, 409, 425)
    gone_statuses: Statuses = (410,)
    only_2xx: bool = False
    public_only: bool = False
    free_resends: int = Field(default=2, ge=0, le=10)

    request_timeout: Positive = 360
    claim_timeout: Positive = 600
    poll_min: Positive = 5
    poll_max: Positive = 300
    poll_deadline: Positive = 3600

    retry_after_statuses: Statuses = (403, 413, 429, 503, 529)
    server_hints: bool = True
    retry_after_min: Positive = 60
    retry_after_max: Positive = DAY
    retry_after_growth: OptionalTime = 3600
    deferral_limit: OptionalTime = 3 * DAY

    change_interval: Seconds = 3600
    auto_failed_limit: int = Field(default=1, ge=-1)
    auto_succeeded_limit: int = Field(default=2, ge=-1)
    auto_refresh_after: OptionalTime = DAY
    budget: OptionalCount = 24
    every: OptionalTime = None
    cron: Annotated[str | None, BeforeValidator(off_or)] = None
    timezone: str = "UTC"

    guarded: bool = False
    """It is a policy for guards."""
    count_successes: bool = False
    healthy_statuses: Statuses = ()
    slow_after: Count = 18
    slow_gap: Seconds = 0.25
    hold_after: Seconds = 60
    abandon_after: Positive = 3600
    endpoint_failures: OptionalCount = None
    store_timeout: Positive = 1
    refusal_pause: Seconds = 0.25

    max_chain: int = Field(default=5, ge=0)
    handler_attempts: Count = 5
    handler_delay: Seconds = 10
    handler_timeout: Positive = 300

    if TYPE_CHECKING:  # a field holds seconds, where its argument may be text such as "30s"

        def __init__(self, **settings: Any) -> None: ...

    @classmethod
    def of(cls, preset: "str | Policy" = "default", /, **settings: Any) -> "Policy":
        """A preset, or another policy, with some settings changed."""
        if preset == "default" and not settings:
            return cls.defaults()
        if isinstance(preset, Policy):
            base = preset.changed()
        elif (name := str(preset).strip().lower()) in PRESETS:
            base = {"name": name, **PRESETS[name]}
        else:
            raise InvalidInput(f"no preset is called {preset!r}; choose from {', '.join(PRESETS)}")
        return cls(**_laid_over(base, settings))

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        # A setting that nothing would read is refused, so that nobody relies on it.
        changed = self.changed()
        self._check_use(changed)
        self._check_companions(changed)
        # A guarded client keeps its own timeout.
        timeouts = () if self.guarded else (("request_timeout", "claim_timeout"),)
        for low, high in (*timeouts, *_RANGES):
            a, b = getattr(self, low), getattr(self, high)
            if b < a:
                raise ValueError(f"{high} ({spoken(b)}) is shorter than {low} ({spoken(a)})")
        if any(b <= a for a, b in pairwise(self.delays)):
            raise ValueError("each of the `delays` must be longer than the one before it")
        self._check_schedule()
        return self

    def _check_use(self, changed: Mapping[str, Any]) -> None:
        """Some settings are only for guards, and others only for workers."""
        for name in sorted(changed.keys() - _FOR_BOTH):
            if name in FOR_GUARDS and not self.guarded:
                raise ValueError(
                    f'`{name}` applies only to guards, whose policy has preset = "guard"'
                )
            is_preset = changed[name] == PRESETS["guard"].get(name, ...)
            if self.guarded and name not in FOR_GUARDS and not is_preset:
                raise ValueError(
                    f"`{name}` applies only to a worker's jobs, and this policy is for guards"
                )

    def _check_companions(self, changed: Mapping[str, Any]) -> None:
        """Some settings need another, or rule it out."""
        for one, others in _RIVALS.items():
            if one in changed and (rivals := [name for name in others if name in changed]):
                raise ValueError(f"give `{one}` or `{rivals[0]}`, not both")
        if "timezone" in changed and not self.cron:
            raise ValueError("`timezone` is that of a `cron`, and there is none")
        if self.count_successes and not self.budget:
            raise ValueError("count_successes needs a `budget` to count them against")
        rows = self.classes.values()
        never_opens = any(row.circuit and not row.max_attempts for row in rows) or (
            self.circuit and not any(row.max_attempts for row in rows)
        )
        if never_opens and self.max_attempts is None:
            raise ValueError("a `circuit` opens at `max_attempts`, and there is none")

    def _check_schedule(self) -> None:
        if calendar := self.calendar:
            calendar.check()
            shown, runs = f"cron {self.cron!r}", calendar.runs_within(DAY) if self.budget else 0
        elif self.every:
            shown, runs = f"every {spoken(self.every)}", math.ceil(DAY / self.every)
        else:
            return
        if self.budget and runs > self.budget:
            raise ValueError(
                f"{shown} needs {runs:,} submissions in 24 h, but the budget is {self.budget}; "
                "raise `budget`, or run it less often"
            )

    @property
    def calendar(self) -> Cron | None:
        return None if self.cron is None else Cron(self.cron, self.timezone)

    @property
    def recurs(self) -> bool:
        return bool(self.every or self.cron)

    def backoff(self, count: int) -> float:
        """The wait after the count-th failure, before jitter."""
        if 0 < count < self.free_tries:
            return 0
        count -= self.free_tries - 1
        if self.delays:
            return self.delays[min(max(count, 1), len(self.delays)) - 1]
        return grown(self.base_delay, self.multiplier, count - 1, self.max_delay)

    def shortest_deferral(self, put_off: int) -> float:
        """The least a Retry-After waits after `put_off` of them in a row."""
        ceiling = max(self.retry_after_growth or 0, self.retry_after_min)
        return grown(self.retry_after_min, 2, put_off, min(ceiling, self.retry_after_max))


def grown(start: float, factor: float, steps: int, ceiling: float) -> float:
    """A wait after so many steps of growth."""
    try:
        return min(start * float(factor) ** max(steps, 0), ceiling)
    except OverflowError:
        return ceiling if start else 0.0


def waits_of(policy: Policy, attempts: int) -> list[float]:
    """The waits between that many attempts, before jitter."""
    return [policy.backoff(count) for count in range(1, attempts)]


def spelled_out(policy: Policy) -> str:
    """Such as "3 attempts, waiting 2 min and 4 min; at most 24 requests a day for each job"."""
    cap = policy.max_attempts
    attempts = f"{cap:,} attempts" if cap else "unlimited attempts"
    parts = ["1 attempt" if cap == 1 else f"{attempts}, {_waits_in_words(policy)}"]
    if policy.circuit and cap:
        parts.append(f"then a pause of {spoken(policy.circuit)} and a new start")
    if policy.classes:
        parts.append(f"rules of their own for {', '.join(policy.classes)}")
    if not policy.retry_after_statuses:
        parts.append("Retry-After is ignored")
    if policy.budget:
        parts.append(f"at most {policy.budget:,} a day for each job")
    return "; ".join(parts)


def _waits_in_words(policy: Policy) -> str:
    if policy.guarded:
        held = f"held for up to {spoken(policy.max_delay)} at a time"
        return f"slowed after {policy.slow_after:,} and {held} once they have long been failing"
    count = policy.max_attempts - 1 if policy.max_attempts else 10**6
    first, last = policy.backoff(policy.free_tries), policy.backoff(count)
    if not last:
        return "with no wait"
    if policy.free_tries > 1:
        waits = spoken(last) if first == last else f"from {spoken(first)} up to {spoken(last)}"
        return f"the first {policy.free_tries:,} at once and then waiting {waits}"
    if first == last:
        return f"waiting {spoken(first)}" + " each time" * (count > 1)
    if count <= 4:  # few enough to list
        *earlier, final = map(spoken, waits_of(policy, count + 1))
        return f"waiting {', '.join(earlier)} and {final}"
    if policy.delays:
        return f"with waits that grow from {spoken(first)} to {spoken(last)}"
    factor = "twice" if policy.multiplier == 2 else f"{policy.multiplier:g} times"
    return f"waiting {spoken(first)}, then {factor} as long each time, up to {spoken(last)}"


def _laid_over(base: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings, with whatever they inherit from `base` and do not contradict."""
    inherited = dict(base)
    if settings:
        inherited["name"] = f"{base.get('name', 'default').removesuffix(' (changed)')} (changed)"
    for one, others in _RIVALS.items():
        if _is_on(settings.get(one)):
            inherited = {name: value for name, value in inherited.items() if name not in others}
        if any(_is_on(settings.get(name)) for name in others):
            inherited.pop(one, None)
    if "cron" in settings and not _is_on(settings["cron"]):
        inherited.pop("timezone", None)
    # Someone who asks for a long first wait means it, whatever ceiling they inherited.
    for low, high in _RANGES:
        if low in settings:
            ceiling = inherited.get(high, getattr(Policy.defaults(), high))
            with suppress(InvalidInput):  # validation names the setting
                inherited[high] = max(seconds(settings[low]), seconds(ceiling))
    merged = inherited | dict(settings)
    if isinstance(rows := settings.get("classes"), Mapping):
        merged["classes"] = dict(base.get("classes", {}))
        for name, row in rows.items():
            under = dict(merged["classes"].get(name, {}))
            merged["classes"][name] = under | dict(row) if isinstance(row, Mapping) else row
    return merged


def _is_on(value: object) -> bool:
    return value not in (None, (), []) and str(value).lower() not in OFF
