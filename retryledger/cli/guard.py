"""`run` and `guard`: guard a program from outside, and say what every guard may do."""

import os
import signal
import subprocess
import sys
from contextlib import closing
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from retryledger.cli.options import DEFAULT_DB, ConfigFile, Db, Json
from retryledger.cli.output import report, warn
from retryledger.domain.errors import StoreError
from retryledger.guarding.everywhere import environment

_MEANINGS = {
    "off": "Guards let every call go, and count nothing.",
    "observe": "Guards let every call go, and count those that they would have stopped.",
    "enforce": "Guards slow loops, hold requests that keep failing, and apply your limits.",
}


class Mode(StrEnum):
    OFF = "off"
    OBSERVE = "observe"
    ENFORCE = "enforce"


def run(
    command: Annotated[
        list[str],
        typer.Argument(metavar="COMMAND", help="A program and its arguments, after `--`."),
    ],
    observe: Annotated[
        bool, typer.Option("--observe", help="Stop nothing, and count what would be stopped.")
    ] = False,
    db: Db = DEFAULT_DB,
    config: ConfigFile = None,
) -> None:
    """Run a command with a guard beneath the HTTP clients of all its Python processes."""
    # The store is left alone, since it may be down. A mistake in the file is reported here, once.
    if file := config or next(Path().glob("retryledger.toml"), None):
        from retryledger.adapters.config.settings import load_config
        from retryledger.guarding.guards import GUARD_KIND, guard_policy

        guard_policy(load_config(file), GUARD_KIND)
    variables = os.environ | environment(db, file, "observe" if observe else "enforce")
    try:
        if sys.platform == "win32":  # it cannot replace a process, but gives Ctrl-C to both
            signal.signal(signal.SIGINT, lambda *_: None)
            raise typer.Exit(subprocess.call(command, env=variables))
        # The command takes this process's place, and so its signals and its exit code.
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        os.execvpe(command[0], command, variables)
    except OSError as error:
        warn(f"cannot run {command[0]}: {error.strerror}", "error")
        raise typer.Exit(127 if isinstance(error, FileNotFoundError) else 126) from None


def guard(
    mode: Annotated[Mode | None, typer.Argument(metavar="MODE", help="The mode to set.")] = None,
    db: Db = DEFAULT_DB,
    json: Json = False,
) -> None:
    """Show or set the mode of every guard on this ledger.

    Running processes follow within a second. RETRYLEDGER_GUARD overrides it for one process.
    """
    # `run` is spared the store's imports, since the command that it starts has to wait for them.
    from retryledger.adapters.store import guard_state
    from retryledger.adapters.store.store import Store

    try:
        store = Store(db, create=False)
    except StoreError:
        if mode is None:
            raise
        store = Store(db)
        warn(f"there was no ledger at {store.backend.name}, so no running guard uses this one")
    with closing(store):
        if mode:
            store.write(lambda t: guard_state.set_mode(t.session, mode.value))
        now = store.read(lambda t: guard_state.mode(t.session))
    report({"mode": now}, f"The mode is {now}. {_MEANINGS[now]}", json)
