"""What was released keeps working: tests/fixtures/interface.txt may only grow.

To add what is new: `python tests/acceptance/test_interface.py >> tests/fixtures/interface.txt`.
"""

import dataclasses
import enum
import importlib
import inspect
import json
import re
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pydantic
import typer

from retryledger import Job, Ledger
from retryledger.cli import app
from retryledger.metrics import collector
from retryledger.web import dashboard

ROOT = Path(__file__).parents[2]
PINNED = ROOT / "tests/fixtures/interface.txt"
MODULES = ("", ".domain", ".handlers", ".testing", ".metrics", ".web")
BUILT = ("Request", "Select", "Verdict", "Thresholds")
# Members of public classes that only the package itself calls.
INTERNAL = ("Attempt.__init__", "LogFormatter.line", "Select.is_bulk")
ONE_REQUEST = """
import http.client, os
server = http.client.HTTPConnection(os.environ["RETRYLEDGER_URL"].split("/")[2])
server.request("GET", "/")
server.getresponse()
"""
RETURNED = (
    "services.audit:Audit",
    "services.audit:Group",
    "services.history:History",
    "services.history:Entry",
    "domain.job:Episode",
    "services.erasure:Erased",
    "worker.submit_now:Submitted",
    "worker.work_report:WorkReport",
    "domain.simulation.simulator:Simulation",
    "domain.simulation.simulator:Send",
    "domain.simulation.worst_case:Bound",
    "services.log_replay:Replay",
    "projections.loops.verdicts:Loop",
    "projections.loops.verdicts:WhatIf",
    "adapters.store.backup:Transferred",
    "testing:Received",
)


def arguments(name, function):
    """A positional argument is pinned with its place, and an optional one as optional."""
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name != "self" and not parameter.name.startswith("_"):
            position = "" if parameter.kind == parameter.KEYWORD_ONLY else f" at {place}"
            optional = "" if parameter.default is parameter.empty else " optional"
            yield f"python {name}({parameter.name}){position}{optional}"


def members(name, value):
    yield f"python {name}"
    if value is Job:
        promised = re.search(
            r"A `Job` has(.*?)\(with", (ROOT / "docs/reference/api.md").read_text(), re.S
        )
        known = {*dir(Job), *Job.__dataclass_fields__}
        yield from (f"python {name}.{n}" for n in re.findall(r"`(\w+)`", promised[1]) if n in known)
    elif inspect.isfunction(value):
        yield from arguments(name, value)
    elif issubclass(value, enum.Enum):
        yield from (f"python {name}.{member.name} = {member.value}" for member in value)
    elif issubclass(value, pydantic.BaseModel):
        yield from (f"python {name}.{field}" for field in value.model_fields)
        if hasattr(value, "of"):
            yield from arguments(f"{name}.of", value.of)
    elif issubclass(value, Exception):
        yield from (f"python {name} is a {base.__name__}" for base in value.__bases__)
    else:
        fields = (
            [f.name for f in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
        )
        for member in [*fields, *(n for n in vars(value) if n != "of")]:
            if not member.startswith("_"):
                yield f"python {name}.{member}"
            found = vars(value).get(member)
            made_by_users = member == "__init__" and (not fields or value.__name__ in BUILT)
            if inspect.isfunction(found) and (made_by_users or not member.startswith("_")):
                yield from arguments(f"{name}.{member}", found)


def python_names():
    for suffix in MODULES:
        module = importlib.import_module(f"retryledger{suffix}")
        for name in module.__all__:
            yield from members(f"{module.__name__}.{name}", getattr(module, name))
    for home, name in (entry.split(":") for entry in RETURNED):
        yield from members(
            f"returned {name}", getattr(importlib.import_module(f"retryledger.{home}"), name)
        )


def flags():
    for name, command in typer.main.get_command(app).commands.items():
        yield from (
            f"command {name} {flag}" for parameter in command.params for flag in parameter.opts
        )


def served():
    with Ledger(":memory:") as ledger:
        routes = dashboard(ledger, allow_actions=True)._app.routes
        yield from (f"route {route.path}" for route in routes)
        yield from (f"metric {family.name}" for family in collector(ledger).collect())


def paths(prefix, value):
    for item in value if isinstance(value, list) else [value]:
        for key, inner in item.items() if isinstance(item, dict) else ():
            yield f"{prefix}.{key}"
            yield from paths(f"{prefix}.{key}", inner)


def json_fields(cli, server):
    url, log = server.url("/a"), ROOT / "examples/incident/incident.log"
    for args in (
        ["replay", log, "--scenario", "loop.json", "--db", cli.db],
        ["simulate", "loop.json"],
        ["reproduce", "loop.json", "--json", "--", sys.executable, "-c", ONE_REQUEST],
        ["recommend", log],
        ["bound", "--replies", "ok", "--triggers", "none"],
        ["enqueue", url, url],
        ["work", "--once"],
        ["check", url],
        ["jobs"],
        ["history", url],
        ["result", url],
        ["audit", "--loops"],
        ["audit", "--quota", "9999/24h", "--compare", "2025-03-04T12:00:00Z"],
        *([command, url] for command in ("retry", "pause", "resume", "cancel", "forget")),
        ["prune", "--keep", 1],
        ["purge", url],
        ["verify"],
        ["rebuild"],
        ["export", "all.jsonl"],
        ["import", "all.jsonl", "--db", "copy.db"],
    ):
        printed = cli(*args, *([] if "--json" in args else ["--json"])).stdout
        yield from paths(f"json {args[0]} ", json.loads(printed))


def interface(cli, server):
    public = (line for line in python_names() if not any(name in line for name in INTERNAL))
    return {*public, *flags(), *served(), *json_fields(cli, server)}


def test_nothing_released_has_gone_and_nothing_new_is_unpinned(cli, server):
    present, pinned = interface(cli, server), set(PINNED.read_text().splitlines())
    assert sorted(pinned - present) == []
    assert sorted(present - pinned) == []


if __name__ == "__main__":
    sys.path.append(str(ROOT / "tests/support"))
    from processes import Cli
    from servers import Server

    with tempfile.TemporaryDirectory() as folder, closing(Server()) as started:
        new = interface(Cli(Path(folder)), started) - set(PINNED.read_text().splitlines())
    sys.stdout.writelines(f"{line}\n" for line in sorted(new))
