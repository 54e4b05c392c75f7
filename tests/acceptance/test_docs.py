"""The README and the manual run as written, with api.example pointed at a loopback server."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from retryledger import Config, Kind, Policy, bound
from retryledger.domain.machine import diagram
from retryledger.domain.simulation.worst_case import REPLIES

ROOT = Path(__file__).parents[2]
PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    ROOT / "CHANGELOG.md",
    *sorted((ROOT / "docs").rglob("*.md")),
]
CALL_TESTS = (
    "\nfor name in [n for n in list(globals()) if n.startswith('test_')]: globals()[name]()"
)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.slow
def test_the_examples_run(page, tmp_path, server):
    """`console` blocks run, and print at least the lines shown, where `...` is any text."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    env |= {"RETRYLEDGER_DB": "retryledger.db", "RETRYLEDGER_TOKEN": "made-up-for-the-test"}
    env["PYTEST_ADDOPTS"] = ""  # a page shows what pytest prints by default

    def run(*command):
        done = subprocess.run(
            command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=120
        )
        assert done.returncode == 0, (command, done.stderr)
        return done.stdout.splitlines()

    text = page.read_text().replace("https://api.example", server.url(""))
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", text, re.S | re.M):
        if language == "python":
            run(sys.executable, "-c", block + CALL_TESTS)
        elif language == "toml":
            Config(**tomllib.loads(block))
        elif language == "console":
            for step in re.split(r"^\$ ", block, flags=re.M)[1:]:
                command, *shown = step.splitlines()
                printed = run("bash", "-c", command)
                assert [line for line in shown if not is_among(line, printed)] == [], printed


def is_among(line, printed):
    pattern = ".*".join(map(re.escape, line.split("...")))
    return any(re.fullmatch(pattern, each) for each in printed)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_source_files_that_are_named_exist(page):
    folders = "domain|adapters|projections|retryledger|tests|benchmarks"
    named = re.findall(rf"`((?:{folders})/[\w/.-]*)`", page.read_text())
    assert [path for path in named if not (ROOT / path).exists()] == []


def test_the_state_diagram_is_the_real_table():
    assert f"```mermaid\n{diagram()}\n```" in (ROOT / "docs/reference/jobs.md").read_text()


@pytest.mark.parametrize(("model", "page"), [(Policy, "policies.md"), (Kind, "kinds.md")])
def test_every_setting_is_documented(model, page):
    text = (ROOT / "docs/reference" / page).read_text()
    assert [name for name in model.model_fields if f"`{name}`" not in text] == []


def test_the_table_of_bounds_is_what_the_search_finds():
    table = (
        (ROOT / "docs/reference/policies.md")
        .read_text()
        .partition("| Bound |")[2]
        .partition("\n\n")[0]
    )
    rows = [line.replace("`", "").strip("| ").split(" | ") for line in table.splitlines()[2:]]
    assert len(rows) == 7
    for policy, replies, triggers, most in rows:
        found = bound(
            policy,
            replies=REPLIES if replies == "all" else [replies],
            triggers=[] if triggers == "none" else triggers.split(","),
        ).max_submissions
        assert ("none" if found is None else f"{found:,}") == most
