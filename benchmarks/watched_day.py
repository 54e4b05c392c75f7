"""Follows a day of traffic on a moved clock. Prints the peak megabytes after each three hours."""

import resource
import sys
from itertools import groupby
from pathlib import Path

from replay_log import FORMATS, requests

from retryledger import Policy, Thresholds
from retryledger.adapters.logs.options import ReadOptions
from retryledger.services.logs.log_watch import watching

STEP = 600
LOOPS = 5


def main(path: Path) -> None:
    path.write_text("")
    events = []
    with watching([path], ReadOptions(), Policy.of("default"), Thresholds()) as watch:
        for step, traffic in groupby(requests(LOOPS, 140), lambda it: it.micros // 10**6 // STEP):
            if step and step * STEP % (3 * 3600) == 0:
                print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024, flush=True)
            if step * STEP == 86_400:
                break
            with path.open("a") as log:
                for it in traffic:
                    # No healthy URL comes twice, which is the hardest case for memory.
                    new = it._replace(url=f"/page-{it.micros:x}") if it.loop is None else it
                    layout = FORMATS["application" if it.status == 404 else "combined"]
                    log.writelines(f"{line}\n" for line in layout(new))
            events += [report.event for report in watch.step(step * STEP)]
    path.unlink()
    if events != ["loop"] * LOOPS:
        raise SystemExit(f"{LOOPS} loops go on all day, but the reports were {events}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
