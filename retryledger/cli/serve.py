"""`serve`."""

import signal
import socket
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from retryledger import web
from retryledger.cli.inputs import existing
from retryledger.cli.options import DEFAULT_DB, ConfigFile, Db, Json
from retryledger.cli.output import report, warn
from retryledger.cli.process import http_url, start_logging
from retryledger.domain.errors import InvalidInput

# The `dashboard` extra may be missing, so what needs it is imported once it is known to be there.
if TYPE_CHECKING:
    from starlette.types import ASGIApp

_SHORT_TOKEN = 16


def serve(
    host: Annotated[
        str,
        typer.Option(metavar="ADDRESS", help="Where to listen. Beyond loopback, needs a token."),
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65_535, metavar="N", help="The port. 0 picks a free one.")
    ] = 8400,
    token: Annotated[
        str | None,
        typer.Option(
            envvar="RETRYLEDGER_TOKEN",
            metavar="TEXT",
            help="Require this password or Bearer token. Prefer the variable: ps shows options.",
        ),
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A further name that the Host header may have."),
    ] = None,
    allow_actions: Annotated[
        bool,
        typer.Option("--allow-actions", help="Let visitors retry, cancel, pause and resume jobs."),
    ] = False,
    show_replies: Annotated[
        bool,
        typer.Option("--show-replies", help="Show a masked excerpt of each failed job's reply."),
    ] = False,
    db: Db = DEFAULT_DB,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Serve the dashboard, and Prometheus metrics at /metrics."""
    web._require("starlette")
    web._require("uvicorn")
    host = host.strip("[]")
    hosts = allowed_hosts(host, token, allow_host or [])
    with existing(db, config) as ledger:
        app = web.dashboard(
            ledger,
            token=token,
            allowed_hosts=hosts,
            allow_actions=allow_actions,
            show_replies=show_replies,
        )
        if token and len(token) < _SHORT_TOKEN:
            warn(f"a token of fewer than {_SHORT_TOKEN} characters can be guessed")
        with _listen(host, port) as listener:
            _run(app, listener, json)


def allowed_hosts(address: str, token: str | None, named: list[str]) -> list[str]:
    from retryledger.web.access import LOOPBACK_NAMES, is_loopback

    if not is_loopback(address):
        if not token:
            raise InvalidInput(
                f"--host {address!r} is not loopback, so it needs a token: set RETRYLEDGER_TOKEN"
            )
        if not named:  # we cannot know our own names, and a rebound page does not have the token
            return ["*"]
    return [*LOOPBACK_NAMES, *filter(None, [address]), *named]


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise InvalidInput(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    # asyncio does this only for sockets of its own making; without it each reply waits for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _run(app: "ASGIApp", listener: socket.socket, as_json: bool) -> None:
    import uvicorn

    start_logging("text", "warning")
    # No access log: a search may hold a secret URL.
    settings = uvicorn.Config(
        app, log_config=None, access_log=False, server_header=False, proxy_headers=False, ws="none"
    )
    server = uvicorn.Server(settings)
    # uvicorn raises the signal again once it has stopped, which would make a clean stop a failure.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    url = http_url(listener)
    report({"url": url}, f"The dashboard is at {url} (Ctrl-C stops it)", as_json)
    sys.stdout.flush()
    server.run([listener])
