"""A clock to move by hand, and ways to press on a guard."""

from datetime import UTC, datetime, timedelta

from retryledger import Config, NotDue, Policy


class Clock:
    def __init__(self):
        self.now = datetime.now(UTC)

    def __call__(self):
        return self.now

    def wait(self, seconds):
        self.now += timedelta(seconds=seconds)

    def until(self, moment):
        return (moment - self.now).total_seconds()


def settings(hosts=None, kinds=None, **policy):
    """With no pauses, which would be real, and patience for a busy machine."""
    policy = {"jitter": 0, "refusal_pause": 0, "store_timeout": 20} | policy
    return Config(policy=Policy.of("guard", **policy), hosts=hosts or {}, kinds=kinds or {})


def refusal(call):
    """The NotDue that the call raises, or None if it is made."""
    try:
        call()
    except NotDue as error:
        return error
    return None


def hammer(call, clock, seconds=4, step=0.125):
    """Make the call at every step of the clock, and return the refusals."""
    refusals = []
    for _ in range(round(seconds / step)):
        refusals += filter(None, [refusal(call)])
        clock.wait(step)
    return refusals


def fail(ledger, name="work", key=None, error=ConnectionResetError):
    """One attempt that fails, unless it is refused."""
    try:
        with ledger.attempt(name, key=key):
            raise error
    except NotDue:
        raise
    except Exception:
        return


def succeed(ledger, name="work", key=None):
    with ledger.attempt(name, key=key):
        pass
