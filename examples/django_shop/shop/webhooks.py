"""All that the shop needs to send webhooks. It has no outbox or queue of its own."""

from functools import cache

from asgiref.sync import sync_to_async
from django.conf import settings
from django.db import close_old_connections, connection

from retryledger import Config, Job, Kind, Ledger, Select
from shop.models import Customer, Order


@sync_to_async  # on one thread, or each request in flight would open a database connection
def secret_for(job: Job) -> str:
    """The worker asks before each attempt, so a new secret takes effect at once."""
    close_old_connections()
    return str(Customer.objects.get(pk=str(job.tag).removeprefix("customer-")).webhook_secret)


def ledger() -> Ledger:
    """It is in the same database as the orders, whose name changes while tests run."""
    name = connection.settings_dict["NAME"]
    on_server = connection.vendor == "postgresql"
    return _opened(f"postgresql:///{name}" if on_server else f"{name}?shared=true")


@cache
def _opened(db: str) -> Ledger:
    config = Config(
        kinds={"webhook": Kind(policy="webhook", once=True, sign=secret_for)},
        public_only=not settings.DEBUG,  # customers choose the URLs
    )
    return Ledger(db, config=config)


def announce(order: Order) -> None:
    """The webhook is sent if, and only if, the transaction around this call commits."""
    ledger().enqueue(
        order.customer.webhook_url,
        kind="webhook",
        key=f"order.created:{order.pk}",
        tag=f"customer-{order.customer.pk}",
        json={"type": "order.created", "data": {"id": order.pk, "total": order.total}},
        connection=connection,
    )


def erase(customer: Customer) -> None:
    """Call it outside any transaction, since a purge makes commits of its own."""
    ledger().purge(Select(tag=f"customer-{customer.pk}"))
    customer.delete()
