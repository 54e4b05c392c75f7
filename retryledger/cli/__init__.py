"""The `retryledger` command. It imports only the module of the command that is asked for."""

import atexit
import gc
import os
import sys
from importlib import import_module
from typing import Annotated

import typer

from retryledger.cli.groups import with_groups
from retryledger.cli.options import Command

# Each command's module and function, and its line in the list of commands.
_COMMANDS = {
    "replay": ("replay.replay", "Find the loops and retry storms in logs."),
    "reproduce": ("reproduce.reproduce", "Test your client against a scenario."),
    "recommend": ("recommend.recommend", "Find retry settings that suit an incident."),
    "run": ("guard.run", "Run a command with its HTTP clients guarded."),
    "guard": ("guard.guard", "Show or set the mode of every guard."),
    "simulate": ("policies.simulate", "Compare policies on a scenario."),
    "bound": ("policies.bound", "Find the most that one job can send in 24 h."),
    "enqueue": ("enqueue.enqueue", "Store jobs for a worker to send."),
    "work": ("work.work", "Send due jobs."),
    "check": ("enqueue.check", "Probe each URL once, storing nothing."),
    "jobs": ("jobs.jobs", "List jobs, and count them by state."),
    "history": ("jobs.history", "Show what happened to a job, and why."),
    "result": ("jobs.result", "Print the body of a job's reply."),
    "audit": ("audit.audit", "Count what was sent."),
    "serve": ("serve.serve", "Serve the dashboard and metrics."),
    "retry": ("control.retry", "Reset jobs and make them due now."),
    "cancel": ("control.cancel", "End jobs as failed."),
    "pause": ("control.pause", "Hold jobs until they are resumed."),
    "resume": ("control.resume", "Put paused jobs back as they were."),
    "purge": ("purge.purge", "Delete jobs and imported history whole."),
    "prune": ("purge.prune", "Erase old payloads and results."),
    "forget": ("purge.forget", "Erase the payloads and results of chosen jobs."),
    "verify": ("maintenance.verify", "Look for damage."),
    "rebuild": ("maintenance.rebuild", "Rebuild the tables that derive from the events."),
    "export": ("maintenance.export", "Write the whole ledger to a file."),
    "import": ("maintenance.restore", "Fill a new ledger from an export."),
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
    """If one command is `wanted`, the others are only listed, which keeps each start quick."""
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,  # it would print local variables, secrets included
        rich_markup_mode=None,
    )
    app.callback()(_root)
    for name, (place, line) in _COMMANDS.items():
        if wanted not in (name, None):
            app.command(name, short_help=line)(lambda: None)
            continue
        module, function = place.split(".")
        command = getattr(import_module(f"retryledger.cli.{module}"), function)
        settings = {"allow_interspersed_args": name != "run"}  # its options are the program's
        app.command(name, cls=Command, short_help=line, context_settings=settings)(
            with_groups(command)
        )
    return app


def _loaded(wanted: str) -> typer.Typer:
    """What is imported lives until the end, so the garbage collector is kept away from it."""
    gc.disable()
    app = application(wanted)
    gc.freeze()
    gc.enable()
    gc.set_threshold(50_000)  # rows and requests come in their thousands, and hold few cycles
    atexit.register(gc.freeze)
    return app


def main() -> None:
    wanted = next((word for word in sys.argv[1:] if not word.startswith("-")), "")
    try:
        _loaded(wanted)(prog_name="retryledger")
    except BrokenPipeError:  # `| head` has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception as error:
        from retryledger.cli.output import warn
        from retryledger.domain.errors import RetryLedgerError

        if not isinstance(error, RetryLedgerError | OSError):
            raise
        warn(str(error), "error")
        sys.exit(2)
