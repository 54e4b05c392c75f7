"""`make accuracy`: run real clients against a failing server, and score replay's verdicts."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import real_clients
from failing_server import serving
from real_clients import CASES

from retryledger import InvalidInput, replay

SIDES = ("client", "server")
LEAST_SHARE = 0.85
_BETWEEN_STARTS = 2.0  # seconds, so that one client's imports do not upset another's timing


def record(case, folder):
    client, server = (folder / f"{case.name}.{side}.log" for side in SIDES)
    client.unlink(missing_ok=True)
    # A proxy named in the environment must not get these requests.
    env = os.environ | {"NO_PROXY": "*", "no_proxy": "*"}
    with serving(case.cue, server) as address:
        command = [sys.executable, real_clients.__file__, case.name, address, client]
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=180)
    if done.returncode:
        sys.exit(f"{case.name} did not run:\n{done.stderr}")


def mistake(case, log, sent=None):
    """How a replay with no options differs from the truth, or None. The server got `sent`."""
    try:
        found = replay(log)
    except InvalidInput as error:
        return f"refused: {error}"
    verdicts = [name for name, any in (("loop", found.loops), ("storm", found.storms)) if any]
    if (verdict := " and ".join(verdicts) or "none") != case.verdict:
        return f"the verdict is {verdict}"
    if sent is not None and found.submissions > sent:
        return f"{found.submissions} submissions are counted, of {sent} sent"
    if len(found.loops) > 1 or len(found.storms) > 1:
        return "one incident is told as several"
    named = {finding.pattern for loop in found.loops for finding in loop.findings}
    if case.cause and case.cause not in named:
        return f"{case.cause} is not named"
    return next((f"{false} is named" for false in case.never if false in named), None)


def score(cases, folder):
    right = dict.fromkeys(SIDES, 0)
    print(f"{'case':38}{'truth':7}{'sent':>5}  client's log; server's log")
    for case in cases:
        logs = {side: folder / f"{case.name}.{side}.log" for side in SIDES}
        sent = len(logs["server"].read_text().splitlines())
        mistakes = {side: mistake(case, log, sent) for side, log in logs.items()}
        for side in SIDES:
            right[side] += mistakes[side] is None
        results = "; ".join(f"WRONG, {m}" if m else "right" for m in mistakes.values())
        print(f"{case.name:38}{case.verdict:7}{sent:5}  {results}")
    share = sum(right.values()) / len(cases) / len(SIDES)
    sides = ", ".join(f"{right[side]} of {len(cases)} {side} logs" for side in SIDES)
    print(f"\nRight: {sides}; {share:.0%} in all")
    return share


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the cases whose name holds one of these")
    parser.add_argument("--keep", type=Path, help="a folder to keep the logs in")
    parser.add_argument("--again", action="store_true", help="score the kept logs; run nothing")
    options = parser.parse_args()
    cases = [c for c in CASES.values() if any(word in c.name for word in options.words or [""])]
    if not cases or (options.again and not options.keep):
        parser.error("--again needs --keep" if cases else "no case has such a name")
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        with ThreadPoolExecutor(len(cases)) as pool:
            runs = []
            for case in () if options.again else cases:
                runs.append(pool.submit(record, case, folder))
                time.sleep(_BETWEEN_STARTS)
            for run in runs:
                run.result()
        return score(cases, folder) < LEAST_SHARE


if __name__ == "__main__":
    sys.exit(main())
