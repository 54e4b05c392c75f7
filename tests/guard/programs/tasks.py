"""Celery tasks, and a program that hands them to a real prefork worker."""

import json
import subprocess
import sys
import time

import requests
from celery import Celery
from kombu.transport.sqlalchemy import Transport
from stage import Api

app = Celery("tasks", broker="sqla+sqlite:///queue.db")
Transport.polling_interval = 0.02
app.conf.worker_prefetch_multiplier = 0


@app.task(autoretry_for=(requests.RequestException,), max_retries=5, default_retry_delay=1)
def deliver(url, number):
    requests.post(url, json=number).raise_for_status()


@app.task(autoretry_for=(requests.RequestException,), max_retries=None, default_retry_delay=0)
def spin(url):
    requests.post(url).raise_for_status()


def _work(api, is_done, children):
    command = [sys.executable, "-m", "celery", "-A", "tasks", "-q", "worker", f"-c{children}"]
    options = ["--without-mingle", "--without-gossip", "--without-heartbeat", "--logfile=log"]
    with subprocess.Popen([*command, *options], stdout=sys.stderr) as worker:
        while worker.poll() is None and not (api.arrivals and is_done()):
            time.sleep(0.05)
        worker.terminate()


def thirty_tasks_through_a_blip():
    delivered = set()
    api = Api(lambda r: 503 if r.age < 3 else delivered.add(r.body) or 200)
    for number in range(30):
        deliver.delay(api.url, number)
    _work(api, lambda: len(delivered) == 30 or time.monotonic() - api.arrivals[0] > 20, 2)
    return len(delivered), len(api.arrivals), api.arrivals[-1] - api.arrivals[0]


def one_task_that_retries_at_once():
    api = Api(lambda _: 500)
    spin.delay(api.url)
    _work(api, lambda: time.monotonic() - api.arrivals[0] > 5, 1)
    return sum(at - api.arrivals[0] < 5 for at in api.arrivals)


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]]()))
