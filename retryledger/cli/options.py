"""Options that several commands share. Import nothing heavy here: `--help` loads this."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand


class Command(TyperCommand):
    """A command that refuses a second value for an option that takes one, rather than drop it."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option in given:
            takes_one = not (option.multiple or getattr(option, "is_flag", False))
            if takes_one and given.count(option) > 1:
                ctx.fail(f"{option.opts[0]} takes one value, and was given more than once")
        return super().parse_args(ctx, args)


Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Db = Annotated[
    str,
    typer.Option(
        envvar="RETRYLEDGER_DB",
        metavar="DB",
        show_default=False,
        help="A SQLite path or a postgresql:// URL. Default: retryledger.db.",
    ),
]
DEFAULT_DB = "retryledger.db"
ConfigFile = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="The configuration. Default: retryledger.toml, if present."),
]
PolicyName = Annotated[
    str | None,
    typer.Option(metavar="POLICY", help="A preset's name or a TOML file."),
]
Top = Annotated[
    int,
    typer.Option(
        min=0, metavar="N", help="How many of the busiest URLs and largest loops to list."
    ),
]
Kind = Annotated[str | None, typer.Option(metavar="KIND", help="The job's kind.")]
Key = Annotated[
    str | None, typer.Option(metavar="KEY", help="The key that names the job within its kind.")
]
Tag = Annotated[str | None, typer.Option(metavar="TAG", help="The job's tag, such as a customer.")]


def _any_of(flag: str, help: str) -> Any:
    return typer.Option(
        flag, metavar=flag[2:].upper(), help=f"{help} Repeat it for any of several."
    )


Kinds = Annotated[list[str] | None, _any_of("--kind", "Only this kind.")]
Keys = Annotated[list[str] | None, _any_of("--key", "Only the job with this key.")]
Tags = Annotated[list[str] | None, _any_of("--tag", "Only this tag.")]
States = Annotated[
    list[str] | None, _any_of("--state", "Only queued, submitting, deferred, succeeded or failed.")
]
Hosts = Annotated[
    list[str] | None, _any_of("--host", "Only this host, on any port if none is given.")
]
Urls = Annotated[list[str] | None, typer.Argument(metavar="URL", help="Jobs' URLs, or ids.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Report, but remove nothing.")]
Target = Annotated[str, typer.Argument(metavar="URL", help="A job's URL, or its id.")]
FromFile = Annotated[
    str | None,
    typer.Option("--from", metavar="FILE", help="A URL list, CSV, JSON Lines or OPML; - is stdin."),
]
Concurrency = Annotated[int, typer.Option(min=1, metavar="N", help="The most requests in flight.")]


def moment(help: str) -> Any:
    return typer.Option(
        metavar="TIME", help=f"{help} ISO 8601 (UTC by default), or an age like 24h."
    )


ActiveSince = Annotated[
    str | None, moment("Only jobs whose latest event was at or after this time.")
]
ActiveUntil = Annotated[str | None, moment("Only jobs whose latest event was before this time.")]
