"""The `retryledger` command. Commands import their work when they run, to keep `--help` quick."""

import gc
import os
import sys
from importlib import import_module
from typing import Annotated

import typer

from retryledger.cli.groups import with_groups
from retryledger.cli.options import Command

# Each command, with its module and function.
_COMMANDS = {
    "replay": "replay.replay",
    "reproduce": "reproduce.reproduce",
    "recommend": "recommend.recommend",
    "run": "guard.run",
    "guard": "guard.guard",
    "simulate": "policies.simulate",
    "bound": "policies.bound",
    "enqueue": "enqueue.enqueue",
    "work": "work.work",
    "check": "enqueue.check",
    "jobs": "jobs.jobs",
    "history": "jobs.history",
    "result": "jobs.result",
    "audit": "audit.audit",
    "serve": "serve.serve",
    "retry": "control.retry",
    "cancel": "control.cancel",
    "pause": "control.pause",
    "resume": "control.resume",
    "purge": "purge.purge",
    "prune": "purge.prune",
    "forget": "purge.forget",
    "verify": "maintenance.verify",
    "rebuild": "maintenance.rebuild",
    "export": "maintenance.export",
    "import": "maintenance.restore",
}


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"retryledger {version('retryledger')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Stop, explain and bound HTTP resubmission loops."""


def application(wanted: str | None = None) -> typer.Typer:
    """With only the `wanted` command if that is one, since building them all slows each start."""
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,  # it would print local variables, secrets included
        rich_markup_mode=None,
    )
    app.callback()(_root)
    for name in [wanted] if wanted and wanted in _COMMANDS else _COMMANDS:
        module, function = _COMMANDS[name].split(".")
        home = import_module(f"retryledger.cli.{module}")
        settings = home.RUN_SETTINGS if name == "run" else None
        command = with_groups(getattr(home, function))
        app.command(name, cls=Command, context_settings=settings)(command)
    return app


def main() -> None:
    gc.set_threshold(50_000)  # rows and requests come in their thousands, and hold few cycles
    try:
        application(*sys.argv[1:2])(prog_name="retryledger")
    except BrokenPipeError:  # `| head` has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception as error:
        from retryledger.cli.output import warn
        from retryledger.domain.errors import RetryLedgerError

        if not isinstance(error, RetryLedgerError | OSError):
            raise
        warn(str(error), "error")
        sys.exit(2)
