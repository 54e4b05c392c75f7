import logging
import os
import re
import uuid

import pytest
from hypothesis import HealthCheck, settings
from in_process import Command
from processes import Cli
from servers import Postgres, Server, postgres_bin

from retryledger import Config
from retryledger.testing import Harness

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # boto3 must call nothing but loopback
COLLECTED = re.compile(r"Task was destroyed|\w+ exception was never retrieved|Unclosed ")


@pytest.fixture(autouse=True)
def _logging_as_it_was():
    """A Celery worker or a command that a test runs in this process sets up the log."""
    loggers = [logging.getLogger(), logging.getLogger("retryledger")]
    levels = [logger.level for logger in loggers]
    handlers = set(logging.root.handlers)
    yield
    for handler in set(logging.root.handlers) - handlers:  # its stream is about to be closed
        logging.root.removeHandler(handler)
    for logger, level in zip(loggers, levels, strict=True):
        logger.disabled = False
        logger.setLevel(level)


@pytest.fixture
def caplog(caplog):
    """Leaves out what asyncio logs as it collects garbage, which may be any earlier test's."""

    def keep(record):
        return not (record.name == "asyncio" and COLLECTED.match(str(record.msg)))

    caplog.handler.addFilter(keep)
    yield caplog
    caplog.handler.removeFilter(keep)


@pytest.fixture(scope="session")
def needs():
    """Skip a test that lacks a program, except in CI, which must have installed it."""

    def check(found, name):
        if not found:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
        return found

    return check


@pytest.fixture(scope="session")
def postgres(needs):
    needs(postgres_bin(), "PostgreSQL")
    started = Postgres("fsync=off")
    yield started
    started.close()


@pytest.fixture
def postgres_db(postgres):
    return postgres.url(f"test_{uuid.uuid4().hex}")


def _database(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("postgres_db")
    return ":memory:" if request.param == "memory" else str(tmp_path / "ledger.db")


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def db(request, tmp_path):
    """Every store."""
    return _database(request, tmp_path)


@pytest.fixture(params=["sqlite", "postgres"])
def shared_db(request, tmp_path):
    """Every store that processes can share."""
    return _database(request, tmp_path)


@pytest.fixture
def server():
    started = Server()
    yield started
    started.close()


@pytest.fixture
def cli(tmp_path):
    """The command, on SQLite."""
    made = Cli(tmp_path)
    yield made
    made.close()


@pytest.fixture
def quick_cli(tmp_path, monkeypatch, capfd):
    """The command, on SQLite, in the test's own process."""
    return Command(tmp_path, monkeypatch, capfd)


@pytest.fixture
def any_cli(tmp_path, shared_db):
    """The command, on each store."""
    made = Cli(tmp_path, shared_db)
    yield made
    made.close()


@pytest.fixture
def harness(db):
    """Makes a virtual-clock harness on every store, and checks its projections afterwards."""
    made = []

    def make(replies=(200,), **config):
        config.setdefault("policy", {"jitter": 0})
        made.append(Harness(replies, config=Config(**config), db=db))
        return made[-1]

    yield make
    for one in made:
        with one:
            assert one.ledger.verify() == {}
