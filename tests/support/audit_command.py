"""`retryledger audit`, called in this process."""

import typer
from typer.testing import CliRunner

from retryledger.cli import audit as command
from retryledger.cli.groups import with_groups


def audit(db, arguments="", expect=0):
    app = typer.Typer()
    app.command()(with_groups(command.audit))
    done = CliRunner().invoke(app, [*arguments.split(), "--db", str(db)], catch_exceptions=False)
    assert done.exit_code == expect, done.output
    return done
