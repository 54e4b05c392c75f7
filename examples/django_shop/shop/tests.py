from django.test import TransactionTestCase

from retryledger import Select
from shop import webhooks
from shop.models import Customer


class OrderTest(TransactionTestCase):
    """A plain TestCase never commits, so the ledger would see none of its jobs."""

    def tearDown(self) -> None:
        # Django empties only its own tables, and cannot drop a database that is still open.
        webhooks.ledger().purge(webhooks.ledger().jobs())
        webhooks.ledger().close()

    def test_only_an_order_that_is_saved_is_announced(self) -> None:
        customer = Customer.objects.create(webhook_url="https://api.example/hooks", credit=100)
        for total in (30, 900):
            self.client.post(f"/customers/{customer.pk}/orders/{total}")
        jobs = webhooks.ledger().jobs(Select(tag=f"customer-{customer.pk}"))
        assert [job.state for job in jobs] == ["queued"]
