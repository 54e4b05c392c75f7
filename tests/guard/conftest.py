import socket

import pytest
from guard_loops import Clock, settings

from retryledger import Ledger


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def shut_port():
    """It refuses connections, and no other test can take it."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@pytest.fixture
def open_ledger(tmp_path, clock):
    """Opens ledgers on the test's clock, and checks their projections afterwards."""
    opened = []

    def open_one(db=None, hosts=None, kinds=None, **policy):
        config = settings(hosts=hosts or {}, kinds=kinds or {}, **policy)
        opened.append(Ledger(db or tmp_path / "ledger.db", config=config, clock=clock))
        return opened[-1]

    yield open_one
    for ledger in opened:
        with ledger:
            ledger.audit()
            assert ledger.verify() == {}


@pytest.fixture
def ledger(open_ledger):
    return open_ledger()
