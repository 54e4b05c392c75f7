from typing import Any

from django.core.management.base import BaseCommand, CommandParser
from shop.webhooks import ledger


class Command(BaseCommand):
    help = "Send the webhooks. Any number of these may run at once."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--once", action="store_true", help="Send what is due, then stop.")

    def handle(self, *args: Any, **options: Any) -> None:
        ledger().work(once=options["once"])
