"""Four processes, forked with the ledger open, each in a bare retry loop over openai for 4 s."""

import multiprocessing
import sys
from contextlib import suppress

import httpx2
import openai
import tenacity

from retryledger import Ledger

ledger = Ledger()
http = ledger.guard(httpx2.Client(verify=False))
completions = openai.OpenAI(
    base_url=sys.argv[1], api_key="k", http_client=http, max_retries=0
).chat.completions
fork = multiprocessing.get_context("fork")
together = fork.Barrier(4)


@tenacity.retry(stop=tenacity.stop_after_delay(4))
def ask():
    completions.create(model="m", messages=[])


def hammer():
    together.wait()
    with suppress(tenacity.RetryError):
        ask()


processes = [fork.Process(target=hammer) for _ in range(4)]
for process in processes:
    process.start()
for process in processes:
    process.join()
sys.exit(max(process.exitcode for process in processes))
