"""A ledger's guards: what `Ledger.guard` and `Ledger.attempt` hand out."""

import os
import weakref
from collections.abc import Callable, Mapping
from typing import Literal, TypeVar, get_args

from retryledger.adapters.clients.install import install
from retryledger.adapters.config.settings import Config, as_policy, kind_name
from retryledger.adapters.logger import log
from retryledger.adapters.store.store import Clock
from retryledger.domain import guard
from retryledger.domain.errors import InvalidInput
from retryledger.domain.guard import GUARD_KIND as GUARD_KIND
from retryledger.domain.policy import Policy
from retryledger.guarding.attempts import Attempt
from retryledger.guarding.checker import Checker
from retryledger.guarding.client_guard import ClientGuard, Key
from retryledger.guarding.recorder import Recorder
from retryledger.guarding.runs import Runs
from retryledger.services.context import Context

C = TypeVar("C")
Mode = Literal["enforce", "observe"]

OVERRIDE = "RETRYLEDGER_GUARD"


class Guards:
    """It starts no thread, and opens no store, until a call is made."""

    def __init__(
        self, config: Callable[[], Config], open_context: Callable[[], Context], clock: Clock | None
    ) -> None:
        self.recorder = Recorder(config(), lambda: open_context().store, clock)
        self.flush, self.close = self.recorder.flush, self.recorder.close
        self._checkers: dict[tuple[str, str], Checker] = {}
        # The thread ends once the ledger, and every client that it guards, is gone.
        weakref.finalize(self, self.recorder.stop_soon).atexit = False

    def guard(self, client: C, key: Key, kind: str, mode: Mode) -> C:
        install(client, self.checkpoint(key, kind, mode))
        return client

    def checkpoint(self, key: Key, kind: str, mode: Mode) -> ClientGuard:
        return ClientGuard(self._checker(kind, mode), key, self)

    def attempt(self, name: str, key: Key, mode: Mode) -> Attempt:
        if not isinstance(name, str):
            raise InvalidInput('give the attempt a name, as in @ledger.attempt("send-mail")')
        return Attempt(self._checker(name, mode), key, self)

    def _checker(self, kind: str, mode: Mode) -> Checker:
        if (kind, mode) not in self._checkers:
            if mode not in get_args(Mode):
                raise InvalidInput(f"no mode is called {mode!r}; choose enforce or observe")
            policy, fixed = guard_policy(self.recorder.config, kind_name(kind)), overriding_mode()
            self.recorder.kinds.setdefault(kind, (policy, Runs()))
            checker = Checker(self.recorder, kind, fixed or mode, is_fixed=bool(fixed))
            self._checkers[kind, mode] = checker
        return self._checkers[kind, mode]


def overriding_mode() -> guard.Mode | None:
    """A slip of the keyboard in the night must not stop the program, so it is only reported."""
    given = os.environ.get(OVERRIDE, "").strip().lower()
    found = next((mode for mode in guard.MODES if mode == given), None)
    if given and not found:
        why = f"{OVERRIDE} must be off, observe or enforce, not {given!r}"
        log("warning", "guard", "start", decision="ignore it", reason=why)
    return found


def guard_policy(config: Config, kind: str) -> Policy:
    """The kind's settings, laid over the `guard` preset or the configuration's own form of it."""
    shared = config.policy_for()
    base = shared if shared.guarded else Policy.of("guard")
    given = config.kind(kind).policy
    policy = base if given is None else as_policy(given, base)
    if not policy.guarded:
        name = given.get("preset") if isinstance(given, Mapping) else policy.name
        raise InvalidInput(
            f"the kind {kind} has the policy {name}, which is for workers; "
            "a guard's policy starts from the preset `guard`"
        )
    return policy
