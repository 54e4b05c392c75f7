"""Options that several commands share. Import nothing heavy here: `--help` loads this."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

DEFAULT_DB = "retryledger.db"


class Command(TyperCommand):
    """A command that refuses a second value for an option that takes one, rather than drop it."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option in given:
            takes_one = not (option.multiple or getattr(option, "is_flag", False))
            if takes_one and given.count(option) > 1:
                ctx.fail(f"{option.opts[0]} takes one value, and was given more than once")
        return super().parse_args(ctx, args)


def argument(metavar: str, help: str | None = None) -> Any:
    return typer.Argument(metavar=metavar, help=help, show_default=False)


def flag(name: str, help: str) -> Any:
    return typer.Option(name, help=help)


def value(metavar: str, help: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, **settings)


def moment(help: str) -> Any:
    return value("TIME", f"{help} ISO 8601 (UTC by default), or an age like 24h.")


Json = Annotated[bool, flag("--json", "Print one JSON object.")]
Db = Annotated[str, value("DB", "A SQLite path or a postgresql:// URL.", envvar="RETRYLEDGER_DB")]
ConfigFile = Annotated[
    Path | None, value("FILE", "The configuration. Default: retryledger.toml, if present.")
]
PolicyName = Annotated[str | None, value("POLICY", "A preset's name or a TOML file.")]
Top = Annotated[int, value("N", "How many of the busiest URLs and largest loops to list.", min=0)]
Concurrency = Annotated[int, value("N", "The most requests in flight.", min=1)]
Encoding = Annotated[
    str | None, value("NAME", "The text's encoding, such as cp1251. Default: detected.")
]
Kind = Annotated[str | None, value("KIND", "The job's kind.")]
Key = Annotated[str | None, value("KEY", "The key that names the job within its kind.")]
