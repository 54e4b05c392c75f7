"""Logs that `make accuracy` recorded, so that every test run checks what real clients write."""

import importlib
from pathlib import Path

import pytest

HERE = Path(__file__).parent
LOGS = sorted((HERE / "logs").glob("*.log"))
assert LOGS


@pytest.fixture
def score(monkeypatch):
    monkeypatch.syspath_prepend(HERE)
    return importlib.import_module("score")


@pytest.mark.parametrize("log", LOGS, ids=lambda log: log.stem)
def test_a_real_clients_log_gives_its_known_cause(score, log):
    assert score.mistake(score.CASES[log.name.partition(".")[0]], log) is None


def test_the_score_notices_a_wrong_verdict(score):
    looping = HERE / "logs" / "celery-never-stops.client.log"
    assert score.mistake(score.CASES["celery-backs-off"], looping) == "the verdict is loop"
