"""`work`."""

import asyncio
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Annotated, Any

import typer

from retryledger.adapters.config.settings import Config, load_config, load_policy
from retryledger.adapters.logger import log
from retryledger.adapters.store.store import Store
from retryledger.cli.options import DEFAULT_DB, Concurrency, ConfigFile, Db, Json, PolicyName
from retryledger.cli.output import report
from retryledger.cli.process import start_logging
from retryledger.domain.errors import InvalidInput
from retryledger.domain.text import plural
from retryledger.services.context import Context
from retryledger.worker import courier, event_loop
from retryledger.worker.setup import set_up
from retryledger.worker.shift import Shift
from retryledger.worker.work_report import WorkReport

_LEFT = {
    "paused": "paused",
    "circuit_open": "with an open circuit",
    "host_circuit_open": "behind a host's open circuit",
    "in_line": "behind another job with the same ordering key",
    "not_yet_due": "with a follow-up or recurrence not yet due",
    "unknown_kind": "of a kind that this configuration lacks",
    "damaged": "set aside as damaged",
    "waiting": "waiting or with another worker",
}


def work(
    drain: Annotated[
        bool, typer.Option("--drain", help="Exit once no job is waiting to be sent or retried.")
    ] = False,
    once: Annotated[bool, typer.Option("--once", help="Do what is due now, then exit.")] = False,
    concurrency: Concurrency = 64,
    exclusive: Annotated[
        bool,
        typer.Option("--exclusive", help="Send only while no other --exclusive worker is running."),
    ] = False,
    policy: PolicyName = None,
    log_format: Annotated[str, typer.Option(metavar="FORMAT", help="text or json.")] = "text",
    log_level: Annotated[
        str, typer.Option(metavar="LEVEL", help="info, warning or error.")
    ] = "info",
    metrics_port: Annotated[
        int | None,
        typer.Option(min=0, max=65_535, metavar="N", help="Serve Prometheus metrics on this port."),
    ] = None,
    metrics_host: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Where to serve metrics. Default: 127.0.0.1."),
    ] = None,
    db: Db = DEFAULT_DB,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Send due jobs. SIGTERM or Ctrl-C stops it gracefully; a second stops it at once."""
    if drain and once:
        raise InvalidInput("choose --drain or --once, not both")
    if metrics_host is not None and metrics_port is None:
        raise InvalidInput("--metrics-host needs --metrics-port")
    start_logging(log_format.lower(), log_level.lower())
    settings = load_config(config)
    if policy:
        given: dict[str, Any] = {name: getattr(settings, name) for name in Config.model_fields}
        given["policy"] = load_policy(policy)
        settings = Config(**given)
    _allow_sockets(concurrency)
    # This comes first, since a bad configuration must not even create the ledger.
    setup = set_up(settings, courier.best_sender(settings))
    store = Store(db)
    with closing(store), _metrics(Context(store, settings), metrics_host, metrics_port):
        shift = partial(
            Shift, store, setup, concurrency, drain=drain, once=once, exclusive=exclusive
        )
        try:
            done = event_loop.run(_run(shift))
        except asyncio.CancelledError:
            raise typer.Exit(130) from None
    report(done, _summary(done), json)


@contextmanager
def _metrics(ledger: Context, host: str | None, port: int | None) -> Iterator[None]:
    if port is None:
        yield
        return
    from retryledger.cli.metrics_server import serving_metrics
    from retryledger.metrics import collector

    with serving_metrics(collector(ledger), host, port) as address:
        log("info", "metrics", "listen", decision="serve", address=address)
        yield


async def _run(make_shift: Callable[[], Shift]) -> WorkReport:
    shift, task, signals = make_shift(), asyncio.current_task(), 0
    call_soon = asyncio.get_running_loop().call_soon_threadsafe

    def on_signal(*_: object) -> None:
        nonlocal signals
        signals += 1
        if task and signals > 1:
            call_soon(task.cancel)
            return
        shift.stop()
        reason = "finishing what is in flight; signal again to stop at once"
        call_soon(lambda: log("info", "worker", "run", decision="stop", reason=reason))

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, on_signal)
    await shift.prepare()
    return await shift.run()


def _allow_sockets(concurrency: int) -> None:
    """Each request in flight needs a file descriptor, and the usual soft limit is low."""
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = 65_536 if hard == resource.RLIM_INFINITY else min(hard, 65_536)
    if concurrency + 64 > most:
        raise InvalidInput(
            f"--concurrency {concurrency} needs more open files than the limit, {most}"
        )
    if soft != resource.RLIM_INFINITY and soft < most:
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (min(most, max(soft, 10_240, 2 * concurrency)), hard)
        )


def _summary(done: WorkReport) -> str:
    if done.lease_held_elsewhere and not done.submissions:
        return "Another worker holds the runner lease; nothing was sent."
    polls = f" and {plural(done.polls, 'poll')}" if done.polls else ""
    text = (
        f"{plural(done.submissions, 'submission')}{polls}: "
        f"{done.succeeded:,} succeeded, {done.failed:,} given up."
    )
    left = ", ".join(f"{count:,} {_LEFT[reason]}" for reason, count in done.left.items())
    return f"{text} Left: {left}." if left else text
