"""What the benchmarks share: processes, nginx, and medians."""

import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from statistics import median
from typing import NamedTuple, TypeVar

K = TypeVar("K")
V = TypeVar("V")

HERE = Path(__file__).parent
CLI = [sys.executable, "-m", "retryledger"]
RUNS = 3
# An installed program has its bytecode cached.
ENVIRONMENT = {name: v for name, v in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}


class Usage(NamedTuple):
    seconds: float
    megabytes: float
    output: str
    cpu_seconds: float = 0


def run(
    command: Sequence[object], *, env: Mapping[str, str] | None = None, log: Path | None = None
) -> Usage:
    """Wall time, peak memory and CPU time of one process. Its standard error can go to `log`."""
    arguments, environment = list(map(str, command)), ENVIRONMENT | dict(env or {})
    with log.open("w") if log else nullcontext() as errors:
        began = time.perf_counter()
        with subprocess.Popen(
            arguments, stdout=subprocess.PIPE, stderr=errors, env=environment, text=True
        ) as process:
            assert process.stdout
            output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
        seconds = time.perf_counter() - began
    if process.returncode:
        said = log.read_text()[-2000:] if log else ""
        raise SystemExit(f"{command} exited {process.returncode}\n{said}")
    return Usage(seconds, usage.ru_maxrss / 1024, output, usage.ru_utime + usage.ru_stime)


def in_turns(contestants: Mapping[K, Callable[[], V]], runs: int) -> dict[K, list[V]]:
    """So that a slow spell of the machine falls on everyone."""
    rounds = [{name: measure() for name, measure in contestants.items()} for _ in range(runs)]
    return {name: [found[name] for found in rounds] for name in contestants}


def medians(contestants: Mapping[K, Callable[[], float]], runs: int = RUNS) -> dict[K, float]:
    return {name: median(found) for name, found in in_turns(contestants, runs).items()}


def show(what: str, figure: str, detail: str, met: bool | None = None) -> None:
    verdict = {None: "", True: "  [target met]", False: "  [TARGET MISSED]"}[met]
    print(f"{what:64} {figure:>10}  {detail}{verdict}", flush=True)


def program(name: str) -> str:
    found = shutil.which(name, path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
    if found is None:
        raise SystemExit(f"the benchmark needs {name}; install it with your package manager")
    return found


@contextmanager
def listening(command: Sequence[object], port: int) -> Iterator[None]:
    process = subprocess.Popen(list(map(str, command)))
    try:
        for _ in range(200):
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.05)
        yield
    finally:
        process.terminate()
        process.wait()


@contextmanager
def nginx(folder: Path, port: int) -> Iterator[Path]:
    """Answers 200 to anything. Yields its access log, which has one byte for each request."""
    temporary = "".join(
        f"{name}_temp_path {folder};"
        for name in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {folder}/nginx.pid; error_log stderr;"
        f"events {{ worker_connections 4096; }} http {{ {temporary} log_format count '';"
        f"access_log {folder}/count.log count;"
        f"server {{ listen 127.0.0.1:{port}; location / {{ return 200 'ok'; }} }} }}"
    )
    with listening([program("nginx"), "-e", "stderr", "-c", folder / "nginx.conf"], port):
        yield folder / "count.log"
