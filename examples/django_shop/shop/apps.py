from django.apps import AppConfig
from django.db.models.signals import post_migrate


class ShopConfig(AppConfig):
    name = "shop"

    def ready(self) -> None:
        from shop.webhooks import ledger

        # Opening a ledger creates or upgrades its tables, which belongs with the migrations.
        post_migrate.connect(lambda **_: ledger(), sender=self, weak=False)
