"""The command, run in the test's own process, which spares a second of imports for each call."""

import gc
import json
import sys
from typing import NamedTuple

import pytest

from retryledger.cli import main


class Done(NamedTuple):
    stdout: str
    stderr: str


class Command:
    """It is called as `processes.Cli` is."""

    def __init__(self, folder, monkeypatch, capfd):
        self.folder, self.db = folder, str(folder / "ledger.db")
        self._monkeypatch, self._capfd = monkeypatch, capfd
        monkeypatch.chdir(folder)
        for tuning in ("set_threshold", "freeze"):  # other tests share this process
            monkeypatch.setattr(gc, tuning, lambda *_: None)

    def __call__(self, *args, expect=0):
        self._monkeypatch.setenv("RETRYLEDGER_DB", self.db)
        self._monkeypatch.setattr(sys, "argv", ["retryledger", *map(str, args)])
        self._capfd.readouterr()
        with pytest.raises(SystemExit) as exited:
            main()
        done = Done(*self._capfd.readouterr())
        assert (exited.value.code or 0) == expect, done.stderr
        return done

    def json(self, *args, **options):
        return json.loads(self(*args, "--json", **options).stdout)

    def configure(self, text):
        (self.folder / "retryledger.toml").write_text(text)
