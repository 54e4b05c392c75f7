"""Real retry libraries with known settings. Each runs in a process of its own:

    python real_clients.py CASE SERVER LOG

A client logs as its library's documentation suggests, and nothing is added for replay's sake.
"""

import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

from failing_server import HANG, Cue

LOOP_SECONDS = 30
"""A client that would never stop is cut off after this long."""

log = logging.getLogger("app")


@dataclass(frozen=True)
class Case:
    name: str
    run: Callable[[str], None]
    cue: Cue
    verdict: str
    """`loop`, `storm` or `none`."""
    cause: str | None
    """The pattern that a loop's findings must name."""
    never: tuple[str, ...]
    """Patterns that would be false."""


CASES: dict[str, Case] = {}


def case(cue, verdict="none", cause=None, never=()):
    def add(run):
        name = run.__name__.replace("_", "-")
        CASES[name] = Case(name, run, cue, verdict, cause, never)
        return run

    return add


def cut_off():
    def stop():
        logging.shutdown()
        os._exit(0)

    timer = threading.Timer(LOOP_SECONDS, stop)
    timer.daemon = True
    timer.start()


def together(call, count):
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(call, range(count)))


def fetch(url, method="GET", **retry):
    import urllib3

    logging.getLogger("urllib3").setLevel(logging.DEBUG)
    retries = urllib3.Retry(status_forcelist=[429, 500, 503], allowed_methods=None, **retry)
    with suppress(urllib3.exceptions.HTTPError):
        urllib3.request(method, url, retries=retries)


@case(Cue(503))
def urllib3_backs_off(server):
    fetch(f"{server}/report", total=8, backoff_factor=0.1)


@case(Cue(429, end=19, retry_after=2))
def urllib3_obeys_retry_after(server):
    fetch(f"{server}/report", total=12)


@case(Cue(503))
def urllib3_outage_without_retries(server):
    for number in range(40):
        fetch(f"{server}/items/{number}", total=0)
        time.sleep(0.2)


@case(Cue(503, start=12, end=15))
def urllib3_polls(server):
    for _ in range(28):
        fetch(f"{server}/status", total=0)
        time.sleep(1)


@case(Cue(500), "loop", "no_backoff", never=("nested_retries", "ignored_rate_limit"))
def urllib3_never_waits(server):
    fetch(f"{server}/orders/7/sync", "POST", total=300)


@case(Cue(503), "loop", "nested_retries")
def urllib3_inside_a_loop(server):
    cut_off()
    while True:
        fetch(f"{server}/report", total=3, backoff_factor=0.1)
        time.sleep(4)


@case(Cue(503), "storm")
def urllib3_many_at_once(server):
    together(lambda n: fetch(f"{server}/items/{n}", total=4, backoff_factor=0.5), 30)


def retried(url, inner=0, **settings):
    import requests
    import tenacity
    import urllib3

    session = requests.Session()
    if inner:
        retries = urllib3.Retry(inner, status_forcelist=[503], allowed_methods=None)
        session.mount("http://", requests.adapters.HTTPAdapter(max_retries=retries))
        logging.getLogger("urllib3").setLevel(logging.DEBUG)

    @tenacity.retry(before_sleep=tenacity.before_sleep_log(log, logging.WARNING), **settings)
    def submit():
        session.post(url, json={"order": 7}).raise_for_status()

    with suppress(tenacity.RetryError):
        submit()


@case(Cue(500))
def tenacity_backs_off(server):
    from tenacity import stop_after_attempt, wait_exponential

    retried(f"{server}/orders", wait=wait_exponential(0.05), stop=stop_after_attempt(10))


@case(Cue(500))
def tenacity_backs_off_with_full_jitter(server):
    from tenacity import stop_after_attempt, wait_random_exponential

    retried(f"{server}/orders", wait=wait_random_exponential(0.06), stop=stop_after_attempt(10))


@case(Cue(500), "loop", "no_cap", never=("nested_retries",))
def tenacity_never_stops(server):
    from tenacity import wait_fixed

    cut_off()
    retried(f"{server}/orders", wait=wait_fixed(1))


# Neither log shows the header, so neither can show that it was ignored.
@case(Cue(429, retry_after=60), "loop", "no_cap", never=("nested_retries", "ignored_rate_limit"))
def tenacity_ignores_retry_after(server):
    from tenacity import wait_fixed

    cut_off()
    retried(f"{server}/orders", wait=wait_fixed(2))


@case(Cue(503), "loop", "nested_retries")
def tenacity_over_urllib3(server):
    from tenacity import stop_after_attempt, wait_fixed

    retried(f"{server}/orders", inner=3, wait=wait_fixed(4), stop=stop_after_attempt(5))


def asker(server, **settings):
    import openai

    client = openai.OpenAI(base_url=f"{server}/v1", api_key="unused", **settings)

    def ask(number):
        with suppress(openai.APIError):
            question = {"role": "user", "content": f"question {number}"}
            client.chat.completions.create(model="m", messages=[question])

    return ask


@case(Cue())
def openai_healthy(server):
    ask = asker(server)
    together(lambda caller: [ask((caller, n)) or time.sleep(0.5) for n in range(15)], 4)


@case(Cue(429, end=12, retry_after=5))
def openai_callers_wait_as_told(server):
    together(asker(server, max_retries=5), 12)


@case(Cue(500), "storm")
def openai_callers_all_retry(server):
    together(asker(server, max_retries=4), 20)


@case(Cue(500), "loop", "nested_retries", never=("ignored_rate_limit",))
def openai_inside_a_loop(server):
    ask = asker(server)
    cut_off()
    while True:
        ask(1)
        time.sleep(4)


@case(Cue(HANG), "loop", "nested_retries", never=("ignored_rate_limit",))
def openai_times_out_inside_a_loop(server):
    ask = asker(server, timeout=0.3)
    cut_off()
    while True:
        ask(1)
        time.sleep(4)


def celery(urls, retries, countdown):
    import requests
    from celery import Celery

    app = Celery(broker="memory://")
    app.conf.broker_transport_options = {"polling_interval": 0.02}
    app.conf.worker_prefetch_multiplier = 0
    app.conf.worker_timer_precision = 0.02

    @app.task(name="shop.tasks.deliver", bind=True, max_retries=retries)
    def deliver(task, url):
        try:
            requests.post(url, timeout=5).raise_for_status()
        except requests.RequestException as error:
            raise task.retry(exc=error, countdown=countdown(task.request.retries)) from None

    logging.getLogger().handlers.clear()
    for url in urls:
        deliver.delay(url)
    cut_off()
    options = ["--pool=solo", "--loglevel=INFO", "--hostname=worker@shop"]
    app.worker_main(["worker", *options, f"--logfile={sys.argv[3]}"])


@case(Cue(503))
def celery_backs_off(server):
    celery([f"{server}/hooks/7"], 8, lambda retries: 0.1 * 2**retries)


@case(Cue(503))
def celery_outage_without_retries(server):
    celery([f"{server}/hooks"] * 30, 0, lambda _: 0)


@case(Cue(503), "loop", "no_backoff", never=("nested_retries",))
def celery_never_stops(server):
    celery([f"{server}/hooks/7"], None, lambda _: 2)


@case(Cue(503), "storm")
def celery_tasks_all_retry(server):
    celery([f"{server}/hooks/{number}" for number in range(20)], 4, lambda _: 2)


def crawl(urls, **settings):
    import scrapy
    from scrapy.crawler import CrawlerProcess

    class Shop(scrapy.Spider):
        name = "shop"
        start_urls = urls

        def parse(self, response):
            pass

    logging.getLogger().handlers.clear()
    process = CrawlerProcess({"LOG_FILE": sys.argv[3], "TELNETCONSOLE_ENABLED": False} | settings)
    process.crawl(Shop)
    process.start()


@case(Cue(503, only="7"))
def scrapy_retries_a_few_pages(server):
    crawl([f"{server}/page/{number}" for number in range(120)], DOWNLOAD_DELAY=0.05)


@case(Cue(503, only="/page/3"), "loop", "no_backoff", never=("nested_retries",))
def scrapy_keeps_retrying_one_page(server):
    crawl([f"{server}/page/{number}" for number in range(5)], RETRY_TIMES=40, DOWNLOAD_DELAY=0.5)


@case(Cue(503), "storm")
def scrapy_retries_every_page(server):
    crawl([f"{server}/page/{number}" for number in range(30)], RETRY_TIMES=4, DOWNLOAD_DELAY=0.05)


if __name__ == "__main__":
    name, server, path = sys.argv[1:]
    layout = "%(asctime)s - %(name)s - %(levelname)s - %(message)s"
    logging.basicConfig(filename=path, level=logging.INFO, format=layout)
    CASES[name].run(server)
