"""`make bench`: every benchmark, or those named, as in `make bench ARGS="sqlite planning"`."""

import argparse
import platform
import subprocess
import sys
import tempfile
from importlib import import_module
from importlib.metadata import version
from os import cpu_count
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))  # for a throwaway PostgreSQL

# Each is a function, in this folder, of a temporary folder.
PARTS = {
    "sqlite": "draining:sqlite",
    "postgres": "draining:postgres",
    "longer": "draining:longer",
    "in-flight": "draining:in_flight",
    "ceiling": "ceiling:ceiling",
    "planning": "planning:planning",
    "million": "planning:million",
    "replies": "replies:memory",
    "replay": "reading:replay",
    "formats": "reading:formats",
    "following": "reading:following",
    "storing": "reading:storing",
    "scale": "growing:scale",
    "growth": "purging:growth",
    "erasing": "purging:erasing",
    "job-list": "purging:job_list",
    "audit": "auditing:audit",
    "guard": "guarding:guard",
    "start-up": "reading:start_up",
}


def run_part(name: str) -> None:
    module, _, function = PARTS[name].partition(":")
    with tempfile.TemporaryDirectory() as folder:
        getattr(import_module(module), function)(Path(folder))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    names = parser.parse_args().parts or list(PARTS)
    if unknown := [name for name in names if name not in PARTS]:
        parser.error(f"no benchmark is called {unknown[0]}; choose from {', '.join(PARTS)}")
    if len(names) == 1:
        print(f"\n== {names[0]}", flush=True)
        run_part(names[0])
        return
    peers = ", ".join(f"{name} {version(name)}" for name in ("huey", "pgqueuer"))
    print(f"{cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}; {peers}")
    sys.stdout.flush()
    # Apart, so that one part's failure spares the rest, and its memory is not counted in theirs.
    failed = [name for name in names if subprocess.run([sys.executable, __file__, name]).returncode]
    if failed:
        raise SystemExit(f"these did not finish: {', '.join(failed)}")


if __name__ == "__main__":
    main()
