"""The options of every command that looks for loops."""

from typing import Annotated

import typer

from retryledger.cli.groups import OptionGroup
from retryledger.projections.loops.thresholds import Thresholds

LoopFailures = Annotated[
    int | None,
    typer.Option(
        min=2, metavar="N", help="Look for a loop after this many quick failures. Default: 8."
    ),
]
LoopGap = Annotated[
    str | None,
    typer.Option(
        metavar="DURATION",
        help="Failures are quick if their median gap is under this. Default: 10m.",
    ),
]
LoopDailyFailures = Annotated[
    int | None,
    typer.Option(
        min=1, metavar="N", help="Look for a loop above this many failures in 24 h. Default: 24."
    ),
]
LoopDailySuccesses = Annotated[
    int | None,
    typer.Option(
        min=1,
        metavar="N",
        help="Look for a loop above this many successful writes in 24 h. Default: 24.",
    ),
]
MergeClients = Annotated[
    bool, typer.Option("--merge-clients", help="Take all clients as one, such as a worker fleet.")
]
FailOnLoop = Annotated[
    bool, typer.Option("--fail-on-loop", help="Exit 1 if there is a loop or a storm.")
]


def thresholds_from(
    loop_failures: LoopFailures = None,
    loop_gap: LoopGap = None,
    loop_daily_failures: LoopDailyFailures = None,
    loop_daily_successes: LoopDailySuccesses = None,
    merge_clients: MergeClients = False,
) -> Thresholds:
    from retryledger.domain.time import seconds

    usual = Thresholds()
    return Thresholds(
        failures=loop_failures or usual.failures,
        gap=usual.gap if loop_gap is None else seconds(loop_gap),
        daily_failures=loop_daily_failures or usual.daily_failures,
        daily_successes=loop_daily_successes or usual.daily_successes,
        per_client=not merge_clients,
    )


Judging = Annotated[Thresholds, OptionGroup(thresholds_from)]
