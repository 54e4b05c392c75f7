"""Replaced by `limiter.py`."""

from datetime import datetime

from retryledger.adapters.config.settings import Config
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.outcomes import Reply
from retryledger.services.limiter import Limiter, Subject, Wait


def is_paced(config: Config, url: str) -> bool:
    return Limiter.applies(config, "default", url)


def admit(transaction: Transaction, config: Config, url: str) -> Wait | None:
    limiter = Limiter(transaction, config)
    wait = limiter.admit(Subject("default", url))
    limiter.save()
    return wait


def report(
    transaction: Transaction, config: Config, url: str, kind: str, reply: Reply, at: datetime
) -> None:
    limiter = Limiter(transaction, config)
    limiter.answered(Subject("default", url), reply, at)
    limiter.save()


class HostLimiter:
    def __init__(self, transaction: Transaction, config: Config) -> None:
        self._limiter = Limiter(transaction, config)

    def wait(self, host: str) -> Wait | None:
        return self._limiter.wait(Subject("default", f"https://{host}/", poll=True))
