"""Getting a worker ready, so that whatever is wrong shows before its first claim."""

from functools import partial

import httpx

from retryledger.adapters.config.settings import Config
from retryledger.adapters.http.sender import Sender
from retryledger.adapters.store.queries import due
from retryledger.adapters.store.store import Store
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.commands import send
from retryledger.domain.errors import InvalidInput
from retryledger.worker.batch import Desk
from retryledger.worker.handler_runner import load_handlers


def set_desk(config: Config, client: httpx.AsyncClient | None) -> Desk:
    for kind in (None, *config.kinds):
        policy = config.policy_for(kind)
        if policy.max_attempts is None and policy.budget is None:
            raise InvalidInput(
                f"the policy {policy.name} has neither max_attempts nor a budget, so it can loop "
                "without end; it is for simulation only"
            )
    return Desk(config, Sender(config, client), load_handlers(config))


def start_schedules(store: Store, config: Config) -> None:
    """Jobs that finished before their kind had `every` recur from now on."""

    def page(transaction: Transaction, kind: str, after_id: str) -> list[str]:
        ids = due.resting(transaction.session, kind, after_id, 1000)
        for job in transaction.jobs(ids).values():
            if job.payload:
                transaction.append(send.advance(job, transaction.now, config.policy_for(kind)))
        return ids

    for kind in store.read(lambda transaction: due.kinds(transaction.session)):
        if config.policy_for(kind.name).every and (
            kind.name in config.kinds or not kind.configured
        ):
            ids = [""]
            while ids := store.write(partial(page, kind=kind.name, after_id=ids[-1])):
                pass
