from client import optimize

from retryledger.testing import reproduce


def test_the_march_loop_cannot_come_back():
    run = reproduce("loop.json", optimize, max=100)
    assert run.submissions <= 10, run.summary
