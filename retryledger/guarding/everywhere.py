"""Guarding every HTTP client of a program and of its Python children, with no change to its code.

Each child imports this as it starts, so it loads nothing heavy until a client is used.
"""

import json
import os
import sys
import threading
from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from retryledger.adapters.clients.intercepted import Intercepted
    from retryledger.adapters.config.settings import Config
    from retryledger.guarding.client_guard import ClientGuard

_SETTINGS = "RETRYLEDGER_RUN"
_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")
_HOOKS = {
    "httpx": "httpx_hook",
    "httpx2": "httpx_hook",
    "aiohttp": "aiohttp_hook",
    "urllib3": "urllib3_hook",
    "requests": "requests_hook",
    "urllib.request": "urllib_hook",
}


def guard_all(
    db: "str | os.PathLike[str] | None" = None,
    *,
    config: "Config | str | os.PathLike[str] | None" = None,
    mode: Literal["enforce", "observe"] = "enforce",
) -> None:
    """Guard httpx, httpx2, requests, urllib3, aiohttp and urllib, here and in Python children.

    It covers clients that exist already, and it works while the store is down. `db` and `config`
    are as for a Ledger. A child that is not forked gets the `config` only if that is a file.
    """
    from retryledger.adapters.store.store import backend_for

    backend_for(db := _located(db))  # an address that can never work is a mistake, and no outage
    guard = _new_guard(db, config, mode)
    file = config if isinstance(config, str | os.PathLike) else None
    os.environ.update(environment(db, file, mode))
    _process.begin(lambda: guard)
    _process.loaded()


def environment(
    db: "str | os.PathLike[str] | None", config: "str | os.PathLike[str] | None", mode: str
) -> dict[str, str]:
    """The variables by which a new Python process guards itself."""
    settings = [_located(db), config and os.path.abspath(config), mode]
    others = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    paths = [_STARTUP, *(path for path in others if path != _STARTUP and others != [""])]
    return {_SETTINGS: json.dumps(settings), "PYTHONPATH": os.pathsep.join(paths)}


def guard_as_told() -> None:
    if told := os.environ.get(_SETTINGS):
        _process.begin(lambda: _new_guard(*json.loads(told)))


def _located(db: "str | os.PathLike[str] | None") -> str:
    """The same ledger, whichever folder a process moves to."""
    name = os.fspath(db or os.environ.get("RETRYLEDGER_DB") or "retryledger.db")
    return name if "://" in name or name == ":memory:" else os.path.abspath(name)


def _new_guard(db: str, config: Any, mode: Any) -> "ClientGuard":
    from retryledger.adapters.config.settings import Config, load_config
    from retryledger.adapters.store.store import Store
    from retryledger.guarding.guards import GUARD_KIND, Guards
    from retryledger.services.context import Context

    if not isinstance(config, Config):
        config = Config.defaults() if config is None else load_config(config)
    context = cache(lambda: Context(Store(db), config))
    guards = Guards(lambda: config, context, None)
    guards.recorder.owns_store = True
    return guards.checkpoint(None, GUARD_KIND, mode)


class _Process:
    """It hooks each library as that is imported, and loads the guard as late as it can.

    That is at the first call, unless a task might make it, whose time limit the loading would use
    up, or forked children, which would each load it again.
    """

    def __init__(self) -> None:
        self._load: Callable[[], ClientGuard] | None = None
        self._guard: ClientGuard | None = None
        self._hooked: set[str] = set()
        self._finding: set[str] = set()
        self._has_tasks = False
        self._unlock()
        if hasattr(os, "register_at_fork"):  # the thread that was loading is not in the child
            os.register_at_fork(after_in_child=self._unlock)

    def begin(self, load: Callable[[], "ClientGuard"]) -> None:
        self._load, self._guard = load, None
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
            # Every kind of event loop calls this as it starts.
            _call_before(sys, "set_asyncgen_hooks", self._before_tasks)
            # In a function given to `register_at_fork`, an import could deadlock.
            _call_before(os, "fork", self._load_early)
        for name in _HOOKS:
            if module := sys.modules.get(name):
                self._hook(name, module)

    def send(self, intercepted: "Intercepted") -> Any:
        guard = self._guard or self.loaded()
        return guard.send(intercepted) if guard else intercepted.send()

    def send_async(self, intercepted: "Intercepted") -> Any:
        guard = self._guard or self.loaded()
        return guard.send_async(intercepted) if guard else intercepted.send()

    def loaded(self) -> "ClientGuard | None":
        with self._lock:
            load, self._load = self._load, None  # loading may itself import a hooked library
            try:
                if load:
                    self._guard = guard = load()
                    type(guard).everywhere = guard
                    import_module("retryledger.guarding.process_hooks").close_at_os_exit()
            except Exception as error:  # whatever it is, the program has to go on
                _report("not guarding this process", error)
            return self._guard

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _HOOKS or name in self._finding:
            return None
        from importlib.util import find_spec

        self._finding.add(name)
        try:
            spec = find_spec(name)
        finally:
            self._finding.discard(name)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, lambda module: self._hook(name, module))  # type: ignore[assignment]
        return spec

    def _hook(self, name: str, library: ModuleType) -> None:
        if name in self._hooked:
            return
        self._hooked.add(name)
        try:
            hook = import_module(f"retryledger.adapters.clients.{_HOOKS[name]}")
            hook.install_everywhere(library, self)
        except Exception as error:  # a library of the program's own may have the same name
            _report(f"not guarding {name}", error)
        # A program that imports retryledger itself may be in the middle of doing so.
        if self._has_tasks and "retryledger.domain" not in sys.modules:
            self.loaded()

    def _before_tasks(self) -> None:
        self._has_tasks = True
        self._load_early()

    def _load_early(self) -> None:
        if self._hooked:
            self.loaded()

    def _unlock(self) -> None:
        self._lock = threading.RLock()


class _Loader:
    """A module's own loader, which puts itself back once the module has run."""

    def __init__(self, loader: Any, then: Callable[[ModuleType], None]) -> None:
        self._loader = loader
        self._then = then

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._then(module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


def _call_before(module: ModuleType, name: str, first: Callable[[], object]) -> None:
    if function := getattr(module, name, None):

        @wraps(function)
        def preceded(*args: Any, **options: Any) -> Any:
            first()
            return function(*args, **options)

        setattr(module, name, preceded)


def _report(what: str, error: Exception) -> None:
    print(f"retryledger: {what}: {error}", file=sys.stderr)


_process = _Process()
