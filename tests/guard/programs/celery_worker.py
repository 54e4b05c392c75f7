"""A prefork Celery worker, and one task that is retried at once until it works."""

import os
import signal
import sys
import tempfile

import requests
from celery import Celery, signals

from retryledger import Ledger, NotDue
from retryledger.guarding import recorder

recorder.CALLS_EVERY = 3600  # so that only the child's exit stores its healthy call
ledger = Ledger()
folders = ("data_folder_in", "data_folder_out", "control_folder")
options = dict.fromkeys(folders, tempfile.mkdtemp(dir=".")) | {"polling_interval": 0.02}
app = Celery(broker="filesystem://", broker_transport_options=options)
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
    ledger.guard(requests.Session()).get(sys.argv[1])
    os.kill(WORKER, signal.SIGTERM)


@signals.worker_ready.connect
def begin(**_):
    deliver.delay(7)


app.worker_main(["worker", "--pool=prefork", "--concurrency=2", "--without-heartbeat"])
