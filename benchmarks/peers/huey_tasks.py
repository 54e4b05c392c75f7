"""What `huey_consumer huey_tasks.queue` loads. It syncs every commit, as retryledger does."""

import os
from itertools import count

import httpx
from huey import SqliteHuey
from huey.signals import SIGNAL_COMPLETE, SIGNAL_ERROR

queue = SqliteHuey(filename=os.environ["BENCH_DB"], fsync=True)
http, finished = httpx.Client(trust_env=False), count(1)


@queue.task(name="post")
def post(url: str, body: object) -> None:
    http.post(url, json=body).raise_for_status()


@queue.signal(SIGNAL_COMPLETE)
def leave_when_drained(*_: object) -> None:
    """The consumer has no option for this. Leaving at once spares it the cost of stopping."""
    if next(finished) == int(os.environ["BENCH_JOBS"]):
        os._exit(0)


@queue.signal(SIGNAL_ERROR)
def leave_on_error(*_: object) -> None:
    os._exit(1)


if __name__ == "__main__":
    import json
    import sys

    from huey_tasks import post, queue  # under the name by which the consumer knows the task

    queue.storage.conn.execute("PRAGMA synchronous = OFF")  # filling it is not timed
    post.map(map(tuple, json.load(sys.stdin)))
