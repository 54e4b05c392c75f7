"""RapidLoad's API says in the body how a job went, even when the status is 200.

A verdict's detail goes into an event, which `forget` does not erase, so none here quotes the body.
The body itself is kept apart: `ledger.result(job, last_reply=True)` reads it.
"""

from typing import Any

import httpx

from retryledger import Verdict

STILL_WORKING = ("waiting", "delayed", "created", "stalling", "active")


def submitted(response: httpx.Response) -> Verdict | None:
    if response.is_client_error:
        return None  # the status decides: a 4xx is not retried, whatever its body says
    body = response.json()
    if verdict := _finished(body):
        return verdict
    if body.get("id"):
        return Verdict("pending", ticket=str(body["id"]))
    return _not_understood(response)


def polled(response: httpx.Response) -> Verdict | None:
    if response.is_client_error:
        return None
    body = response.json()
    if verdict := _finished(body):
        return verdict
    if body.get("state") in STILL_WORKING:
        return Verdict("pending")
    if body.get("state") == "failed":
        return Verdict("remote_failed", "the job failed in the remote queue")
    return _not_understood(response)


def _finished(body: dict[str, Any]) -> Verdict | None:
    if body.get("errors"):
        return Verdict("remote_failed", "the reply lists errors")
    if body.get("completed"):
        warnings = (body.get("meta") or {}).get("warnings")
        return Verdict("degraded", "the reply lists warnings") if warnings else Verdict("ok")
    return None


def _not_understood(response: httpx.Response) -> Verdict | None:
    """`{"message": "rate limited"}` with a 200 lands here. Ignoring it is what made the loop."""
    return Verdict("unexpected", "neither a result nor a job id") if response.is_success else None
