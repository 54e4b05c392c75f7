"""A Celery worker, and one task that is retried at once until it works."""

import os
import signal
import sys

import requests
from celery import Celery, signals

from retryledger import Ledger, NotDue

ledger = Ledger()
app = Celery(broker="memory://", broker_transport_options={"polling_interval": 0.02})
WORKER = os.getpid()


@app.task(bind=True, max_retries=None, name="deliver")
def deliver(self, order):
    try:
        with ledger.attempt("deliver", key=order):
            requests.post(sys.argv[1], json=order, timeout=10).raise_for_status()
    except NotDue as refusal:
        raise self.retry(eta=refusal.run_at) from None
    except requests.HTTPError:
        raise self.retry(countdown=0) from None
    os.kill(WORKER, signal.SIGTERM)


@signals.worker_ready.connect
def begin(**_):
    deliver.delay(7)


app.worker_main(["worker", "--pool=threads", "--concurrency=2", "--without-heartbeat"])
