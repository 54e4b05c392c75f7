"""The shop uses SQLite, or PostgreSQL if PGDATABASE and libpq's other variables are set."""

import os
from typing import Any

DEBUG = os.environ.get("SHOP_DEBUG") == "1"
SECRET_KEY = os.environ.get("SHOP_SECRET_KEY", "only-for-this-example")
ALLOWED_HOSTS = ["localhost", "127.0.0.1"]
INSTALLED_APPS = ["shop"]
ROOT_URLCONF = "shop.views"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

DATABASES: dict[str, dict[str, Any]]
if name := os.environ.get("PGDATABASE"):
    DATABASES = {"default": {"ENGINE": "django.db.backends.postgresql", "NAME": name}}
else:
    DATABASES = {
        "default": {
            "ENGINE": "django.db.backends.sqlite3",
            "NAME": "shop.db",
            # A transaction that read first could not write once a worker had written.
            "OPTIONS": {"transaction_mode": "IMMEDIATE"},
            # The ledger could not reach a test database that was in memory.
            "TEST": {"NAME": "test_shop.db"},
        }
    }
