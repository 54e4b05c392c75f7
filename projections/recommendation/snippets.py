"""A recommended policy as settings to paste, for this product or another retry library."""

import json
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from retryledger.domain.errors import InvalidInput
from retryledger.domain.limits import host_pattern
from retryledger.domain.policy import Policy
from retryledger.domain.time import spoken
from retryledger.projections.recommendation.search import Advice

_TIMES = ("base_delay", "max_delay", "change_interval", "retry_after_min", "deferral_limit")
_CIRCUIT_FAILURES = 20
_URLLIB3_REDIRECTS = 3  # that it follows by default
_COSTS_AN_ATTEMPT = "A Retry-After that costs no attempt. It is obeyed, but uses one up."
_IMPORTS = """import time
from contextlib import suppress
from datetime import datetime, timezone
from email.utils import parsedate_to_datetime"""

LONGEST_WAITS = {"celery": 1200.0}
"""With default settings, SQS and RabbitMQ deliver a task again if it is held for 30 minutes."""


@dataclass(frozen=True)
class Snippet:
    code: str
    """A whole file's worth, with `cannot_express` in its comments."""
    cannot_express: tuple[str, ...]


def snippet(advice: Advice, target: str) -> Snippet:
    policy = advice.recommended.policy
    code, limits = TARGETS[target](advice, policy)
    if target != "toml":
        limits += _beyond_any_library(advice, policy)
    comments = [_comment(line) for line in advice.lines()]
    comments += (_comment(note) for note in advice.notes)
    if limits:
        comments += ["#", f"# What {target} cannot express:"]
        comments += (_comment(limit, "- ") for limit in limits)
    return Snippet("\n".join(comments) + "\n\n" + code.strip() + "\n", tuple(limits))


def _toml(advice: Advice, policy: Policy) -> tuple[str, list[str]]:
    lines = ["[policy]"]
    for name, value in advice.recommended.settings.items():
        lines.append(f"{name} = {json.dumps(_duration(value) if name in _TIMES else value)}")
    for host in advice.hosts:
        try:
            table = f"[hosts.{json.dumps(host_pattern(host), ensure_ascii=False)}]"
        except (InvalidInput, ValueError):  # a log may hold anything in a host's place
            continue
        lines += ["", table, f"circuit_failures = {_CIRCUIT_FAILURES}"]
    return "\n".join(lines), []


def _reads_retry_after(policy: Policy) -> str:
    return f"""
def _seconds(retry_after):
    \"\"\"Retry-After may hold seconds, a Unix time, an HTTP date or an ISO 8601 time.\"\"\"
    for read in (float, parsedate_to_datetime, datetime.fromisoformat):
        with suppress(ValueError, OverflowError):
            asked = read(retry_after.strip())
            if isinstance(asked, datetime):
                asked = asked.replace(tzinfo=asked.tzinfo or timezone.utc).timestamp()
            wait = asked - time.time() if asked > 1e8 else asked
            return min(max(0, wait), {round(policy.retry_after_max)})
    return 0
""".strip()


def _tenacity(advice: Advice, policy: Policy) -> tuple[str, list[str]]:
    first, longest = round(policy.base_delay), round(policy.max_delay)
    code = f"""
import random
import re
{_IMPORTS}

import tenacity

# Errors with no reply are retried if they are of these sorts. Add any of your own.
_PASSING = "Connect|Timeout|Network|ProtocolError|URLError|MaxRetry|Chunked|Payload|IncompleteRead"


def _reply(error):
    \"\"\"The status and headers in an error from httpx, requests, aiohttp, urllib or an SDK.\"\"\"
    reply = getattr(error, "response", None)
    if isinstance(reply, dict):  # boto3, whose services may throttle with status 400
        about, code = reply.get("ResponseMetadata", {{}}), str(reply.get("Error", {{}}).get("Code"))
        throttled = re.search("Throttl|ThroughputExceeded|RequestLimitExceeded|TooManyReq", code)
        return 429 if throttled else about.get("HTTPStatusCode"), about.get("HTTPHeaders", {{}})
    reply = error if reply is None else reply
    statuses = (getattr(reply, name, None) for name in ("status_code", "http_status", "status"))
    return next(filter(None, statuses), None), getattr(reply, "headers", None) or {{}}


{_reads_retry_after(policy)}


def _worth_retrying(error):
    if status := _reply(error)[0]:
        return status in {tuple(_client_statuses(policy))} or status in range(500, 600)
    return any(re.search(_PASSING, sort.__name__) for sort in type(error).__mro__)


def _wait(state):
    backoff = tenacity.wait_exponential(multiplier={first}, max={longest})(state)
    _, headers = _reply(state.outcome.exception())
    asked = _seconds(headers.get("Retry-After") or headers.get("retry-after") or "")
    return max(backoff, asked) * random.uniform(1, {1 + policy.jitter:g})


# Put @retry_policy on a sync or async function that raises when its request fails.
# Turn off the retries of any SDK that it calls, or the two will multiply.
retry_policy = tenacity.retry(
    stop=tenacity.stop_after_attempt({policy.max_attempts}),
    wait=_wait,
    retry=tenacity.retry_if_exception(_worth_retrying),
    reraise=True,
)
"""
    return code, [_COSTS_AN_ATTEMPT, "Waits that survive a restart: the count is kept in memory."]


def _urllib3(advice: Advice, policy: Policy) -> tuple[str, list[str]]:
    assert policy.max_attempts
    retries = policy.max_attempts - 1
    code = f"""
{_IMPORTS}

import urllib3


{_reads_retry_after(policy)}


class _Retry(urllib3.Retry):
    \"\"\"No setting delays the first retry, or accepts a Retry-After such as 1.5.\"\"\"

    def get_backoff_time(self):
        failed = self.history and not self.history[-1].redirect_location
        return max(super().get_backoff_time(), self.backoff_factor if failed else 0)

    def parse_retry_after(self, retry_after):
        return max(_seconds(retry_after), self.get_backoff_time())


# For urllib3 2: urllib3.PoolManager(retries=retry_policy)
# For requests: session.mount("https://", HTTPAdapter(max_retries=retry_policy))
retry_policy = _Retry(
    total={max(retries, _URLLIB3_REDIRECTS)},  # a PoolManager's redirects count too
    connect={retries},
    read={retries},
    status={retries},
    other=0,  # such as a bad certificate
    backoff_factor={round(policy.base_delay)},
    backoff_max={round(policy.max_delay)},
    backoff_jitter={policy.base_delay * policy.jitter:g},
    status_forcelist=[{", ".join(map(str, _client_statuses(policy)))}, *range(500, 600)],
    allowed_methods=None,  # POST too, so the server must be able to take one twice
)
"""
    return code, [
        _COSTS_AN_ATTEMPT,
        "A failure that comes with status 200.",
        "Waits that survive a restart: the calling thread sleeps through them.",
    ]


def _celery(advice: Advice, policy: Policy) -> tuple[str, list[str]]:
    assert policy.max_attempts
    code = f"""
# Use it as @app.task(**retry_policy), on a task that raises when its request fails.
retry_policy = {{
    "autoretry_for": (Exception,),
    "max_retries": {policy.max_attempts - 1},
    "retry_backoff": {round(policy.base_delay)},
    "retry_backoff_max": {round(policy.max_delay)},
    "retry_jitter": False,
}}
"""
    limits = [
        "Retry-After. To obey it, call self.retry(countdown=...) yourself.",
        "Giving up at once by status, as on a 404. Raise an error of your own for those, and "
        "list it in dont_autoretry_for.",
        "Jitter that only adds. Celery's can cut any wait to 0, so it is off, and jobs that "
        "fail together retry together.",
    ]
    longest = LONGEST_WAITS["celery"]
    brokers = "visibility_timeout on SQS or Redis, or consumer_timeout on RabbitMQ"
    if policy.max_delay > longest:  # a quota calls for it
        limits.append(
            f"These waits with a broker's defaults, under which the task would run twice. First "
            f"set {brokers}, above {spoken(policy.max_delay)}."
        )
    elif policy.max_delay == longest:
        limits.append(
            f"Waits much above {spoken(longest)}, so none is longer. A task that waits past "
            f"{brokers}, runs twice."
        )
    return code, limits


def _sidekiq(advice: Advice, policy: Policy) -> tuple[str, list[str]]:
    assert policy.max_attempts
    code = f"""
# In the job's class, after `include Sidekiq::Job`:
sidekiq_options retry: {policy.max_attempts - 1}
sidekiq_retry_in do |count, _exception|
  [{round(policy.base_delay)} * 2**count, {round(policy.max_delay)}].min
end
"""
    return code, [
        "Retry-After, unless your exception carries it and the block returns it.",
        "Giving up at once by status, as on a 404. In Sidekiq 7 or later, return :kill from "
        "the block for those.",
        "Exact waits: Sidekiq adds jitter of its own, and polls for due jobs every few seconds.",
    ]


def _beyond_any_library(advice: Advice, policy: Policy) -> Iterator[str]:
    yield (
        f"The limit of {policy.budget} requests a day for each job. The attempts are counted for "
        "one call, so whatever calls again starts a new count."
    )
    if advice.repeats:
        yield (
            f"Merging repeats of finished work into one every {spoken(policy.change_interval)}. "
            "Retry settings do not stop those repeats, and the figures above depend on it."
        )
    if advice.hosts:
        yield "One circuit for all the jobs of a host, which is what ends a storm."


def _client_statuses(policy: Policy) -> list[int]:
    return sorted({429, *policy.retry_statuses})


def _duration(seconds: int) -> str:
    units = (("d", 86_400), ("h", 3600), ("m", 60), ("s", 1))
    return next(f"{seconds // size}{unit}" for unit, size in units if seconds % size == 0)


def _comment(text: str, bullet: str = "") -> str:
    return textwrap.fill(
        text,
        98,
        initial_indent=f"# {bullet}",
        subsequent_indent="# " + " " * len(bullet),
        break_on_hyphens=False,
    )


TARGETS: dict[str, Callable[[Advice, Policy], tuple[str, list[str]]]] = {
    "toml": _toml,
    "tenacity": _tenacity,
    "urllib3": _urllib3,
    "celery": _celery,
    "sidekiq": _sidekiq,
}
