"""Policies: the numbers behind every rule, and the presets."""

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationError,
    model_validator,
)

from retryledger.domain.cron import Cron
from retryledger.domain.errors import InvalidInput, invalid
from retryledger.domain.outcomes import FAILURES, Outcome
from retryledger.domain.settings import Settings
from retryledger.domain.time import DAY, Seconds, seconds, spoken


def _off(value: object) -> object:
    """TOML has no null, so `false` or "none" turns a limit off."""
    if value is True:
        raise ValueError("give a number, or false to turn this off")
    return None if value is False or str(value).lower() in ("none", "off") else value


def _failure(outcome: Outcome) -> Outcome:
    if outcome not in FAILURES:
        raise ValueError(f"{outcome} is not a failure class")
    return outcome


Positive = Annotated[Seconds, Field(gt=0)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_off)]
OptionalCount = Annotated[Annotated[int, Field(ge=1)] | None, BeforeValidator(_off)]
OptionalTime = Annotated[Positive | None, BeforeValidator(_off)]
FailureClass = Annotated[Outcome, AfterValidator(_failure)]
Status = Annotated[int, Field(ge=100, le=599)]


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
    retry_statuses: tuple[Status, ...] = (408, 409, 425)
    gone_statuses: tuple[Status, ...] = (410,)
    only_2xx: bool = False
    public_only: bool = False
    free_resends: int = Field(default=2, ge=0, le=10)

    request_timeout: Positive = 360
    claim_timeout: Positive = 600
    poll_min: Positive = 5
    poll_max: Positive = 300
    poll_deadline: Positive = 3600

    retry_after_statuses: tuple[Status, ...] = (403, 413, 429, 503, 529)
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
    cron: Annotated[str | None, BeforeValidator(_off)] = None
    timezone: str = "UTC"

    guarded: bool = False
    """It is a policy for guards."""
    count_successes: bool = False
    healthy_statuses: tuple[Status, ...] = ()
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
        if isinstance(preset, Policy):
            base = preset.model_dump()
        elif (name := str(preset).strip().lower()) in PRESETS:
            base = {"name": name, **PRESETS[name]}
        else:
            raise InvalidInput(f"no preset is called {preset!r}; choose from {', '.join(PRESETS)}")
        merged = base | settings
        if settings and "name" not in settings:
            merged["name"] = f"{str(base['name']).removesuffix(' (changed)')} (changed)"
        if growing := sorted(settings.keys() & {"base_delay", "multiplier", "max_delay"}):
            if settings.get("delays"):
                raise InvalidInput(f"invalid policy: give `delays` or `{growing[0]}`, not both")
            merged["delays"] = ()  # an inherited list of waits would hide these settings
        for given, replaced in (("every", "cron"), ("cron", "every")):
            if settings.get(given) and replaced not in settings:
                merged[replaced] = None
        if isinstance(settings.get("classes"), Mapping):
            merged["classes"] = _merged_rows(base.get("classes", {}), settings["classes"])
        try:
            _lift_ceilings(merged, settings)
            return cls.model_validate(merged)
        except ValidationError as error:
            raise invalid("invalid policy", error) from None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        # A guarded client keeps its own timeout.
        timeouts = () if self.guarded else (("request_timeout", "claim_timeout"),)
        for low, high in (*timeouts, *_RANGES):
            a, b = getattr(self, low), getattr(self, high)
            if b < a:
                raise ValueError(f"{high} ({spoken(b)}) is shorter than {low} ({spoken(a)})")
        if any(b <= a for a, b in pairwise(self.delays)):
            raise ValueError("each of the `delays` must be longer than the one before it")
        if self.count_successes and not self.budget:
            raise ValueError("count_successes needs a `budget` to count them against")
        if self.circuit and self.max_attempts is None and not self.classes:
            raise ValueError("a `circuit` opens at `max_attempts`, and there is none")
        self._check_use()
        self._check_schedule()
        return self

    def _check_use(self) -> None:
        """A setting that nothing would read is refused, so that nobody relies on it."""
        unused = self.model_fields_set - _FOR_BOTH
        unused = unused - FOR_GUARDS if self.guarded else unused & FOR_GUARDS
        preset = PRESETS["guard"] if self.guarded else {}
        for name in sorted(unused):
            if getattr(self, name) not in (
                Policy.model_fields[name].default,
                preset.get(name, ...),
            ):
                raise ValueError(
                    f"`{name}` applies only to a worker's jobs, and this policy is for guards"
                    if self.guarded
                    else f'`{name}` applies only to guards, whose policy has preset = "guard"'
                )

    def _check_schedule(self) -> None:
        if self.every and self.cron:
            raise ValueError("give `every` or `cron`, not both")
        if self.timezone != "UTC" and self.cron is None:
            raise ValueError("`timezone` is that of a `cron`, and there is none")
        if calendar := self.calendar:
            calendar.check()
        if not (self.budget and self.recurs):
            return
        if self.every:
            shown, runs = f"every {spoken(self.every)}", math.ceil(DAY / self.every)
        elif calendar:
            shown, runs = f"cron {self.cron!r}", calendar.runs_within(DAY)
        if runs > self.budget:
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
    try:
        return min(start * float(factor) ** max(steps, 0), ceiling)
    except OverflowError:
        return ceiling if start else 0.0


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


def _lift_ceilings(merged: dict[str, Any], settings: Mapping[str, Any]) -> None:
    """Someone who asks for a long first wait means it, whatever ceiling they inherited."""
    for low, high in _RANGES:
        if low in settings and high not in settings:
            inherited = merged.get(high, Policy.model_fields[high].default)
            try:
                merged[high] = max(seconds(settings[low]), seconds(inherited))
            except InvalidInput:
                continue  # validation names the setting


def _merged_rows(base: Mapping[str, Any], rows: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for name, row in rows.items():
        merged[name] = {**base.get(name, {}), **row} if isinstance(row, Mapping) else row
    return merged


def _row(max_attempts: int, delay: str, circuit: str) -> dict[str, Any]:
    return {"max_attempts": max_attempts, "delay": delay, "circuit": circuit}


_RAPIDLOAD: dict[str, Any] = {
    "jitter": 0,
    "retry_statuses": (),
    "free_resends": 0,
    "server_hints": False,
    "retry_after_statuses": (429,),
    "retry_after_growth": None,
    "deferral_limit": None,
    "budget": None,
}
_ALWAYS_RETRY = _RAPIDLOAD | {
    "multiplier": 1,
    "permanent": (),
    "gone_statuses": (),
    "retry_after_statuses": (),
}

PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "delivery": {"max_attempts": 17, "max_delay": "8h"},
    # The schedule and the rules for replies are those of the Standard Webhooks specification.
    "webhook": {
        "max_attempts": 10,
        "delays": ("5s", "5m", "30m", "2h", "5h", "10h", "14h", "20h", "24h"),
        "permanent": (),
        "only_2xx": True,
        "public_only": True,  # customers choose the URLs
        "request_timeout": "20s",
        "claim_timeout": "2m",
    },
    # A held request waits a tenth of the time for which it has been failing.
    "guard": {
        "guarded": True,
        "max_attempts": None,
        "free_tries": 8,
        "base_delay": 1,
        "multiplier": 1.1,
        "jitter": 0,
        "max_delay": "5m",
        "permanent": (),
        "gone_statuses": (),
        "free_resends": 0,
        "claim_timeout": "2m",
        "budget": None,
    },
    "rapidload": _RAPIDLOAD,
    "rapidload-legacy": {
        **_ALWAYS_RETRY,
        "max_attempts": None,
        "base_delay": 60,
        "change_interval": 0,
    },
    "source-monitor": {
        **_ALWAYS_RETRY,
        "base_delay": "10m",
        "circuit": "90m",
        "classes": {
            "timeout": _row(3, "2m", "60m"),
            "connection": _row(4, "5m", "60m"),
            "http_429": _row(3, "15m", "90m"),
            "http_4xx": _row(2, "45m", "120m"),
            "parsing": _row(2, "30m", "120m"),
            "unexpected": _row(2, "30m", "120m"),
            "blocked": _row(2, "60m", "240m"),
            "authentication": _row(2, "60m", "240m"),
        },
    },
}
