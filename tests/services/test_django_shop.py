"""The Django example, run as its docstring says, on both databases."""

import base64
import json
import os
import subprocess
import sys
from pathlib import Path
from uuid import uuid4

import psycopg
import pytest
from standardwebhooks import Webhook, WebhookVerificationError

MANAGE = Path(__file__).parents[2] / "examples/django_shop/manage.py"
SECRETS = [f"whsec_{base64.b64encode(bytes([n]) * 24).decode()}" for n in (1, 2)]
SHOPPING = """
import json, os
from django.core.management import call_command
from django.test import Client
from shop import webhooks
from shop.models import Customer, Order

call_command("migrate", run_syncdb=True, verbosity=0)
for url, secret in json.loads(os.environ["CUSTOMERS"]):
    Customer.objects.create(webhook_url=url, webhook_secret=secret, credit=100)
client = Client(SERVER_NAME="localhost")
orders = [(1, 30), (1, 30), (1, 900), (2, 5), (3, 7)]
statuses = [client.post(f"/customers/{c}/orders/{total}").status_code for c, total in orders]
webhooks.erase(Customer.objects.get(pk=3))
print(json.dumps([statuses, list(Order.objects.values_list("pk", flat=True))]))
"""


@pytest.fixture(params=["sqlite", "postgres"])
def database(request):
    if request.param == "sqlite":
        return {}
    postgres, name = request.getfixturevalue("postgres"), f"shop_{uuid4().hex}"
    with psycopg.connect(postgres.url(), autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}")
    login = {"PGUSER": "ledger", "PGPASSWORD": postgres.PASSWORD, "PGDATABASE": name}
    return login | {"PGHOST": "127.0.0.1", "PGPORT": str(postgres.port)}


def test_each_saved_order_has_one_signed_webhook_and_no_other_has_any(database, server, tmp_path):
    customers = [(server.url(f"/{n + 1}"), SECRETS[n % 2]) for n in range(3)]
    env = {name: value for name, value in os.environ.items() if not name.startswith("PG")}
    env |= database | {"SHOP_DEBUG": "1", "CUSTOMERS": json.dumps(customers)}

    def manage(*args):
        command = [sys.executable, MANAGE, *args]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, timeout=120)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout

    statuses, saved = json.loads(manage("shell", "-v", "0", "-c", SHOPPING))
    assert statuses == [201, 201, 402, 201, 201]
    manage("test", "shop")  # which must leave the real ledger alone
    manage("send_webhooks", "--once")

    assert server.counts() == {"/1": 2, "/2": 1}
    announced = []
    for seen in server.seen:
        theirs, other = SECRETS if seen.path == "/1" else SECRETS[::-1]
        announced.append(Webhook(theirs).verify(seen.body, dict(seen.headers))["data"]["id"])
        with pytest.raises(WebhookVerificationError):
            Webhook(other).verify(seen.body, dict(seen.headers))
    assert sorted(announced) == sorted(saved)
