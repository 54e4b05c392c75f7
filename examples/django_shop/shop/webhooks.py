"""All that the shop needs to send webhooks. It has no outbox or queue of its own."""

from functools import cache

from django.conf import settings
from django.db import close_old_connections, connection

from retryledger import Config, Job, Kind, Ledger, Select
from shop.models import Customer, Order


def secret_for(job: Job) -> str:
    """The worker asks before each attempt, so a new secret takes effect at once."""
    close_old_connections()
    return str(Customer.objects.get(pk=str(job.tag).removeprefix("customer-")).webhook_secret)


@cache
def ledger() -> Ledger:
    config = Config(
        kinds={"webhook": Kind(policy="webhook", once=True, sign=secret_for)},
        public_only=not settings.DEBUG,  # customers choose the URLs
    )
    return Ledger(settings.LEDGER_DB, config=config)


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
    ledger().purge(Select(tag=f"customer-{customer.pk}"))
    customer.delete()
