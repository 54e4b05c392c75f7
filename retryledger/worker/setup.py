"""Getting a worker ready, so that whatever is wrong shows before its first claim."""

import asyncio
from dataclasses import dataclass
from functools import partial

from retryledger.adapters.config.settings import Config
from retryledger.adapters.http.sender import Sender
from retryledger.adapters.store.queries import due
from retryledger.adapters.store.store import Store
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.commands import send
from retryledger.domain.errors import InvalidInput
from retryledger.domain.identity import DEFAULT_KIND
from retryledger.handlers import Handler
from retryledger.services.context import AnyLedger, context_of
from retryledger.services.limiter import Limiter
from retryledger.worker.handler_runner import load_handlers


@dataclass(frozen=True)
class Setup:
    """A configuration with its hooks loaded and its kinds ready to send."""

    config: Config
    sender: Sender
    handlers: dict[str, dict[str, Handler]]
    endpoint_hosts: dict[str, str]
    """`host:port` for each kind that has an endpoint."""
    endpoints: dict[str, str]
    """The same endpoints as events show them: with no value from the environment but the host."""

    def limiter(self, transaction: Transaction) -> Limiter:
        return Limiter(transaction, self.config, self.endpoint_hosts)


async def opened(ledger: AnyLedger) -> tuple[Store, Setup]:
    """Opening the ledger and importing its hooks are kept off the event loop."""

    def open() -> tuple[Store, Setup]:
        context = context_of(ledger)
        return context.store, set_up(context.config, Sender(context.config, context.client))

    return await asyncio.to_thread(open)


def set_up(config: Config, sender: Sender) -> Setup:
    for kind in (None, *config.kinds):
        policy = config.policy_for(kind)
        if policy.guarded and kind is None:
            raise InvalidInput(
                f"the policy {policy.name} is for guards; give it to their kinds only"
            )
        if policy.guarded:  # guards may share the file, and their jobs are never a worker's
            continue
        if policy.max_attempts is None and policy.budget is None:
            raise InvalidInput(
                f"the policy {policy.name} has neither max_attempts nor a budget, so it can loop "
                "without end; it is for simulation only"
            )
    hosts = {name: host for name in config.kinds if (host := sender.prepared(name).host)}
    endpoints = {name: _shown(config.kinds[name].endpoint or "", hosts[name]) for name in hosts}
    return Setup(config, sender, load_handlers(config), hosts, endpoints)


def _shown(template: str, host: str) -> str:
    if template.startswith("$"):  # the whole URL is secret, and its scheme shows only in the port
        return f"{'http' if host.endswith(':80') else 'https'}://{host}/"
    scheme, _, rest = template.partition("://")
    return f"{scheme}://{host}/{rest.partition('?')[0].partition('/')[2]}"


def is_unknown(kind: due.KindDue, config: Config) -> bool:
    """Sent without its settings, a job would go unsigned, or to the wrong place."""
    if kind.name in config.kinds or kind.name == DEFAULT_KIND:
        return config.policy_for(kind.name).guarded  # such a policy puts no bound on a worker
    return kind.configured or bool(config.kinds)


def start_schedules(store: Store, config: Config) -> None:
    """Jobs that finished before their kind had its present `every` or `cron` follow it now."""

    def page(transaction: Transaction, kind: str, after_id: str) -> list[str]:
        policy = config.policy_for(kind)
        ids = due.finished(transaction.session, kind, after_id, 1000, resting=not policy.cron)
        for job in transaction.jobs(ids, wait=False).values():
            if job.payload and not (job.guarded or job.claim):
                transaction.append(send.advance(job, transaction.now, policy))
        return ids

    for kind in store.read(lambda transaction: due.kinds(transaction.session)):
        if config.policy_for(kind.name).recurs and not is_unknown(kind, config):
            ids = [""]
            while ids := store.write(partial(page, kind=kind.name, after_id=ids[-1])):
                pass
