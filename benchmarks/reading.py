"""Replaying and importing large logs; and starting up."""

import json
import sys
from pathlib import Path
from statistics import median

from measuring import CLI, HERE, RUNS, Usage, medians, program, run, show
from replay_log import FORMATS, START, write_log

LINES = 1_000_000


_COUNT = """
import sys, duckdb
counts = f"select url, client, count(*) as n from {sys.argv[1]} group by all"
duckdb.sql(f"{counts} order by n desc limit 10").fetchall()
"""


def _log(folder: Path, format: str = "combined") -> Path:
    path = folder / f"{format}.log"
    if not path.exists():
        write_log(path, LINES, format)
    return path


def _timed(commands: dict[str, list[object]], runs: int = RUNS) -> dict[str, tuple[float, float]]:
    """Each command's median seconds and largest megabytes. They run in turns."""
    rounds = [{name: run(command) for name, command in commands.items()} for _ in range(runs)]
    return {name: _middle([usages[name] for usages in rounds]) for name in commands}


def _middle(usages: list[Usage]) -> tuple[float, float]:
    return median(u.seconds for u in usages), max(u.megabytes for u in usages)


def _check(log: Path, submissions: int) -> None:
    """A reader that skipped lines, or missed the loops, would only look fast."""
    found = json.loads(run([*CLI, "replay", log, "--json"]).output)
    if found["submissions"] != submissions or not found["loops"]:
        raise SystemExit(
            f"{log.name}: {found['submissions']} submissions, {len(found['loops'])} loops"
        )


def replay(folder: Path) -> None:
    small, large = _log(folder), folder / "ten-days.log"
    _check(small, LINES)
    options = ["--log-format=COMBINED", "--no-progress", "-o", folder / "goaccess.json"]
    found = _timed(
        {"ours": [*CLI, "replay", small], "theirs": [program("goaccess"), small, *options]}
    )
    (ours, memory), (theirs, _) = found.values()
    detail = f"{ours:.1f} s and {memory:,.0f} MB against {theirs:.1f} s; target 8x"
    met = theirs >= 8 * ours
    show("replay of 1M combined lines: against GoAccess", f"{theirs / ours:.1f}x", detail, met)
    with large.open("wb") as log:
        for day in range(START.day, START.day + 10):
            # A line at a time, since the memory of this process counts towards its children's peak.
            with small.open("rb") as lines:
                old, new = b"[%02d/" % START.day, b"[%02d/" % day
                log.writelines(line.replace(old, new, 1) for line in lines)
    tenfold, most = _timed({"ours": [*CLI, "replay", large]}, runs=1)["ours"]
    detail = f"{tenfold:.1f} s and {most:,.0f} MB; target at most 13x and 1,500 MB"
    met = tenfold <= 13 * ours and most < 1500
    show("replay of 10M lines: time against 1M", f"{tenfold / ours:.1f}x", detail, met)
    large.unlink()


def formats(folder: Path) -> None:
    logs = {name: _log(folder, name) for name in FORMATS}
    # Celery writes two lines for each run, and Rails three for each request.
    for name, lines in {"json": 1, "csv": 1, "celery": 2, "rails": 3}.items():
        _check(logs[name], -(-LINES // lines))
    _check(logs["application"], 0)
    count = [sys.executable, "-c", _COUNT]
    found = _timed(
        {
            **{name: [*CLI, "replay", log] for name, log in logs.items()},
            "DuckDB json": [*count, f"read_ndjson('{logs['json']}')"],
            "DuckDB csv": [*count, f"read_csv('{logs['csv']}')"],
        }
    )
    for what, name, other, target in (
        ("JSON lines: time against DuckDB's count", "json", "DuckDB json", 3),
        ("CSV rows: time against DuckDB's count", "csv", "DuckDB csv", 3),
        ("application lines: time against combined", "application", "combined", 1.5),
        ("Celery lines: time against combined", "celery", "combined", 3),
        ("Rails lines: time against combined", "rails", "combined", 3),
    ):
        (ours, memory), (theirs, _) = found[name], found[other]
        detail = (
            f"{ours:.1f} s and {memory:,.0f} MB against {theirs:.2f} s; target at most {target}x"
        )
        show(f"replay of 1M {what}", f"{ours / theirs:.1f}x", detail, ours <= target * theirs)
        logs[name].unlink()
    write_log(loop := folder / "loop.log", LINES // 2, one_loop=True)
    seconds, memory = _timed({"loop": [*CLI, "replay", loop]})["loop"]
    detail = f"{seconds:.1f} s; target under 400 MB"
    show("replay of one loop of 500,000 lines", f"{memory:,.0f} MB", detail, memory < 400)


def following(folder: Path) -> None:
    day = run([sys.executable, HERE / "watched_day.py", folder / "watched.log"])
    peaks = list(map(int, day.output.split()))
    noon, midnight = peaks[len(peaks) // 2 - 1], peaks[-1]
    detail = f"{noon} MB by noon and {midnight} MB by midnight; target at most 1.1x"
    what = "replay --follow over a day of 1M lines: growth after noon"
    show(what, f"{midnight / noon:.2f}x", detail, midnight <= 1.1 * noon)


def storing(folder: Path) -> None:
    imports, rebuilds = [], []
    for number in range(RUNS):
        db = folder / f"import-{number}.db"
        imports.append(run([*CLI, "replay", _log(folder), "--db", db, "--json"]))
        rebuilds.append(run([*CLI, "rebuild", "--db", db]))
        if json.loads(run([*CLI, "audit", "--db", db, "--json"]).output)["submissions"] != LINES:
            raise SystemExit("the ledger does not hold every line")
        db.unlink()
    for what, usages in (("replay --db of 1M lines", imports), ("rebuild of them", rebuilds)):
        seconds, memory = _middle(usages)
        detail = f"{seconds:.1f} s and {memory:,.0f} MB; target 20,000/s"
        show(what, f"{LINES / seconds:,.0f}/s", detail, LINES / seconds >= 20_000)


def start_up(folder: Path) -> None:
    (seconds,) = medians({"help": lambda: run([*CLI, "--help"]).seconds}, runs=11).values()
    show("retryledger --help", f"{seconds:.2f} s", "target 0.3 s", seconds < 0.3)
