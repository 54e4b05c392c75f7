"""The `retryledger` command. Commands import their work when they run, to keep `--help` quick."""

import gc
import os
import sys
from typing import Annotated

import typer

from retryledger.cli import (
    audit,
    control,
    enqueue,
    jobs,
    maintenance,
    policies,
    purge,
    recommend,
    replay,
    reproduce,
    serve,
    work,
)
from retryledger.cli.options import Command

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,  # it would print local variables, secrets included
    rich_markup_mode=None,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"retryledger {version('retryledger')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Stop, explain and bound HTTP resubmission loops."""


for command in (
    replay.replay,
    reproduce.reproduce,
    recommend.recommend,
    policies.simulate,
    policies.bound,
    enqueue.enqueue,
    work.work,
    enqueue.check,
    jobs.jobs,
    jobs.history,
    jobs.result,
    audit.audit,
    serve.serve,
    control.retry,
    control.cancel,
    control.pause,
    control.resume,
    purge.purge,
    purge.prune,
    purge.forget,
    maintenance.verify,
    maintenance.rebuild,
    maintenance.export,
):
    app.command(cls=Command)(command)
app.command("import", cls=Command)(maintenance.restore)


def main() -> None:
    gc.set_threshold(50_000)  # rows and requests come in their thousands, and hold few cycles
    try:
        app(prog_name="retryledger")
    except BrokenPipeError:  # `| head` has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception as error:
        from retryledger.cli.output import warn
        from retryledger.domain.errors import RetryLedgerError

        if not isinstance(error, RetryLedgerError | OSError):
            raise
        warn(str(error), "error")
        sys.exit(2)
