"""Options that several commands share. Import nothing heavy here: `--help` loads this."""

from pathlib import Path
from typing import Annotated, Any

import typer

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
State = Annotated[
    str | None,
    typer.Option(metavar="STATE", help="queued, submitting, deferred, succeeded or failed."),
]
Host = Annotated[
    str | None, typer.Option(metavar="HOST", help="The URL's host. No port means every port.")
]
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
