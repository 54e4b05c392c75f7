"""A recommended policy as settings to paste, for this product or another retry library."""

import json
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from retryledger.domain.errors import InvalidInput
from retryledger.domain.hosts import host_pattern
from retryledger.domain.policy import Policy
from retryledger.domain.time import spoken
from retryledger.projections.recommendation.search import Advice

_TIMES = ("base_delay", "max_delay", "change_interval", "retry_after_min", "deferral_limit")
_CIRCUIT_FAILURES = 20
_CELERY_VISIBILITY_TIMEOUT = 3600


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


def _tenacity(advice: Advice, policy: Policy) -> tuple[str, list[str]]:
    first, longest = round(policy.base_delay), round(policy.max_delay)
    most = round(policy.retry_after_max)
    code = f"""
import random

import tenacity


def _reply(error):
    \"\"\"The status and headers in an error from httpx, requests, aiohttp, urllib or an SDK.\"\"\"
    reply = getattr(error, "response", error)
    status = getattr(reply, "status_code", None) or getattr(reply, "status", None)
    return status, getattr(reply, "headers", None) or {{}}


def _worth_retrying(error):
    status, _ = _reply(error)
    final = status in range(400, 500) and status not in {tuple(_client_statuses(policy))}
    return isinstance(error, Exception) and not final


def _wait(state):
    backoff = tenacity.wait_exponential(multiplier={first}, max={longest})(state)
    asked = str(_reply(state.outcome.exception())[1].get("Retry-After", ""))
    told = min(float(asked), {most}) if asked.replace(".", "", 1).isdecimal() else 0
    return max(backoff, told) * random.uniform(1, {1 + policy.jitter:g})


# Put @retry_policy on a sync or async function that raises when its request fails.
retry_policy = tenacity.retry(
    stop=tenacity.stop_after_attempt({policy.max_attempts}),
    wait=_wait,
    retry=tenacity.retry_if_exception(_worth_retrying),
    reraise=True,
)
"""
    return code, [
        "Retry-After as a date. A number of seconds is obeyed, but uses up an attempt.",
        "Waits that survive a restart: the count is kept in memory.",
    ]


def _urllib3(advice: Advice, policy: Policy) -> tuple[str, list[str]]:
    assert policy.max_attempts
    code = f"""
import urllib3


class _Retry(urllib3.Retry):
    \"\"\"A plain Retry makes its first retry at once, and lets Retry-After shorten a wait.\"\"\"

    def get_backoff_time(self):
        return max(super().get_backoff_time(), self.backoff_factor)

    def get_retry_after(self, response):
        return max(super().get_retry_after(response) or 0, self.get_backoff_time())


# For urllib3 2: urllib3.PoolManager(retries=retry_policy)
# For requests: session.mount("https://", HTTPAdapter(max_retries=retry_policy))
retry_policy = _Retry(
    total={policy.max_attempts - 1},
    backoff_factor={round(policy.base_delay)},
    backoff_max={round(policy.max_delay)},
    backoff_jitter={policy.base_delay * policy.jitter:g},
    status_forcelist=[{", ".join(map(str, _client_statuses(policy)))}, *range(500, 600)],
    allowed_methods=None,  # POST too, so the server must be able to take one twice
    respect_retry_after_header=True,
)
"""
    return code, [
        "A Retry-After that costs no attempt. It is obeyed, but uses one up.",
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
    if policy.max_delay >= _CELERY_VISIBILITY_TIMEOUT:
        limits.append(
            f"On Redis or SQS, a wait beyond the broker's visibility_timeout: the task would be "
            f"delivered twice. Set that above {spoken(policy.max_delay)}."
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
