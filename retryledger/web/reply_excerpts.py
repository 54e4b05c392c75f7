"""The start of a failed job's last reply, with whatever looks like a secret masked."""

import re
from collections.abc import Iterable
from contextlib import suppress

from markupsafe import Markup

from retryledger.adapters.payloads import Result, load_result
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.job import Job
from retryledger.domain.masking import mask_private
from retryledger.domain.outcomes import FAILURES
from retryledger.domain.text import plural

_READ, _SHOWN = 16_384, 300

_UNSEEN_HTML = re.compile(r"(?is)<(script|style)\b.*?(?:</\1\s*>|$)")


def excerpts(transaction: Transaction, jobs: Iterable[Job]) -> dict[str, str]:
    """By job id. A job has one only if its last reply was a failure, and is still stored."""
    found = {}
    for job in jobs:
        reply = job.last_reply
        failed = reply and reply.outcome in FAILURES
        if data := reply and failed and transaction.blob(job.id, reply.result):
            with suppress(ValueError, LookupError, TypeError):  # `verify` reports a damaged one
                found[job.id] = excerpt(load_result(data))
    return found


def excerpt(result: Result) -> str:
    text = Result(result.status, result.headers, result.body[:_READ]).text
    if text.count("\ufffd") + text.count("\0") > max(3, len(text) // 10):
        return f"({plural(len(result.body), 'byte')}, not text)"
    if re.match(r"(?i)\s*<(!doctype html|html)", text):
        text = Markup(_UNSEEN_HTML.sub(" ", text).replace("<", " <")).striptags()
    # Masking comes before the cut, which could otherwise leave half of a secret.
    text = " ".join(text.replace("\\/", "/").split())
    text = mask_private(text)
    return text if len(text) <= _SHOWN else text[: _SHOWN - 1] + "…"
