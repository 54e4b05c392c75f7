"""The configuration: a policy, kinds and host limits, from TOML or from Python."""

import re
from collections.abc import Mapping
from functools import cached_property, lru_cache
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    InstanceOf,
    ValidationError,
    model_validator,
)

from retryledger.adapters.config.addresses import Addresses
from retryledger.adapters.config.kinds import Kind
from retryledger.adapters.files.disk import read_toml
from retryledger.domain.errors import InvalidInput
from retryledger.domain.limits import HostLimits, HostTable, host_pattern
from retryledger.domain.policy import FOR_GUARDS, Policy
from retryledger.domain.presets import PRESETS
from retryledger.domain.settings import Settings, invalid

DEFAULT_FILE = "retryledger.toml"
_PLAIN = Kind.defaults()
_SCHEDULE = ("every", "cron", "timezone")
_FOR_GUARDS_TOO = ("policy", "url_budget", "coalesce", "drop_query", "drop_params", "fold_slash")


def as_policy(given: object, base: Policy | str = "default") -> Policy:
    if isinstance(given, Policy):
        return given
    if isinstance(given, str):
        return Policy.of(given)
    if not isinstance(given, Mapping):
        raise InvalidInput("a policy is a preset's name or a table of settings")
    settings = dict(given)
    return Policy.of(settings.pop("preset", base), **settings)


@lru_cache(maxsize=256)
def kind_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.:-]{0,63}", name):
        raise InvalidInput(f"{name!r} cannot name a kind: use up to 64 letters, digits and _.:-")
    return name


class Config(Settings):
    policy: Annotated[InstanceOf[Policy], BeforeValidator(as_policy)] = Field(
        default_factory=Policy.defaults
    )
    kinds: Mapping[Annotated[str, AfterValidator(kind_name)], Kind] = {}
    hosts: Mapping[Annotated[str, AfterValidator(host_pattern)], HostLimits] = {}
    public_only: bool | None = None
    """Refuse private and loopback addresses too. If it is not given, each policy decides."""
    allow_link_local: bool = False
    code_dir: Path | None = None
    """Where to look first for "module:name" hooks. A file's own folder, by default."""

    if TYPE_CHECKING:  # what may be given, where the fields say what it becomes

        def __init__(
            self,
            *,
            policy: Policy | str | Mapping[str, Any] = ...,
            kinds: Mapping[str, Kind | Mapping[str, Any]] = ...,
            hosts: Mapping[str, HostLimits | Mapping[str, Any]] = ...,
            public_only: bool | None = ...,
            allow_link_local: bool = ...,
            code_dir: str | Path | None = ...,
        ) -> None: ...

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.public_only and self.allow_link_local:
            raise ValueError("public_only and allow_link_local contradict each other")
        _ = self._policies, self.host_table  # refuse a bad one now, not at its first job
        return self

    @cached_property
    def _policies(self) -> dict[str | None, Policy]:
        policies: dict[str | None, Policy] = {}
        for name, kind in self.kinds.items():
            try:
                policies[name] = _policy_of(kind, self.policy)
            except InvalidInput as error:
                raise ValueError(f"kinds.{name}: {error}") from None
        return policies

    def kind(self, name: str) -> Kind:
        return self.kinds.get(name) or _PLAIN

    def policy_for(self, kind: str | None = None) -> Policy:
        return self._policies.get(kind) or self.policy

    def addresses(self, kind: str | None = None) -> Addresses:
        public_only = self.public_only
        if public_only is None:
            public_only = self.policy_for(kind).public_only
        return Addresses(public_only, self.allow_link_local)

    @cached_property
    def host_table(self) -> HostTable:
        return HostTable(self.hosts)


def _policy_of(kind: Kind, base: Policy) -> Policy:
    """The kind's policy and schedule, laid over the configuration's policy."""
    given = kind.policy
    is_for_guards = isinstance(given, Mapping) and not FOR_GUARDS.isdisjoint(given)
    under = "guard" if is_for_guards and not base.guarded else base
    policy = base if given is None else as_policy(given, under)
    changed = kind.changed()
    if schedule := {name: changed[name] for name in _SCHEDULE if name in changed}:
        policy = Policy.of(policy, name=policy.name, **schedule)
    if policy.guarded and (unused := [f"`{n}`" for n in changed if n not in _FOR_GUARDS_TOO]):
        names = ", ".join(unused)
        raise InvalidInput(f"a guard's caller sends its requests, so {names} cannot apply")
    return policy


def load_config(path: str | PathLike[str] | None = None) -> Config:
    """Read a TOML file. With no path, read retryledger.toml if there is one."""
    if path is None and not Path(DEFAULT_FILE).exists():
        return Config.defaults()
    file = Path(DEFAULT_FILE if path is None else path)
    return _config_of(read_toml(file), file)


def load_policy(name: str) -> Policy:
    """A preset, or the policy of a TOML file: its [policy] table or its top-level settings."""
    if name.lower() in PRESETS:
        return Policy.of(name)
    file = Path(name)
    if not file.exists():
        raise InvalidInput(f"{name!r} is neither a file nor a preset ({', '.join(PRESETS)})")
    data = read_toml(file)
    if not data:
        raise InvalidInput(f"{file} holds no policy settings")
    if data.keys().isdisjoint(Config.model_fields):
        data = {"policy": data}
    if isinstance(data.get("policy"), dict):
        data["policy"].setdefault("name", file.name)
    return _config_of(data, file).policy_for()


def _config_of(data: dict[str, Any], file: Path) -> Config:
    try:
        return Config.model_validate({"code_dir": file.resolve().parent} | data)
    except ValidationError as error:
        raise invalid(str(file), error) from None
