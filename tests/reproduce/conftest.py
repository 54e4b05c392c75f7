import json
from datetime import UTC, datetime, timedelta

import pytest
from typer.testing import CliRunner

from retryledger.cli import application


@pytest.fixture
def log(tmp_path):
    """Writes (second, path, status) rows, each perhaps with more fields, as JSON Lines."""

    def line(at, path, status, more=None):
        time = datetime(2025, 3, 4, tzinfo=UTC) + timedelta(seconds=at)
        url = f"https://api.example{path}"
        fields = {"time": time.isoformat(), "method": "POST", "url": url, "status": status}
        return json.dumps(fields | (more or {})) + "\n"

    def write(rows):
        path = tmp_path / "app.log"
        path.write_text("".join(line(*row) for row in sorted(rows, key=lambda row: row[0])))
        return path

    return write


@pytest.fixture
def outage_log(log):
    """30 minutes in which 5 jobs each retry every 10 s: 905 requests."""
    seconds = range(0, 1801, 10)
    return log((at, f"/orders/{n}", 503 if at < 1800 else 200) for n in range(5) for at in seconds)


@pytest.fixture
def command():
    """Runs a command in this process, and returns its output."""

    def run(*args):
        done = CliRunner().invoke(application(), list(map(str, args)), catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return json.loads(done.stdout) if "--json" in args else done.stdout

    return run
