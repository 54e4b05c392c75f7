"""The start of a failed job's last reply, with whatever looks like a secret masked."""

import re
from collections.abc import Iterable
from contextlib import suppress

from markupsafe import Markup

from retryledger.adapters.payloads import Result, load_result
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.job import Job
from retryledger.domain.outcomes import FAILURES
from retryledger.domain.text import plural
from retryledger.domain.urls import MASK, mask_text, secrets_in

_READ, _SHOWN = 16_384, 300

_UNSEEN_HTML = re.compile(r"(?is)<(script|style)\b.*?(?:</\1\s*>|$)")
# A name and the start of its value, as in JSON (escaped or not), XML, a header or a message.
_NAME = re.compile(r"""\b([A-Za-z][\w-]{0,60})\\?["']?\s*(?:[:=]|(?<!/)>)\s*""")
_VALUE = re.compile(
    r"""\\".*?(?:\\"|$)|"(?:[^"\\]|\\.)*"?|'[^']*'?|\[[^\]]*\]?|\{[^}]*\}?"""
    r"|(?i:(?:bearer|basic)\s+)?[^\s,;&<}]+"
)
_LOOKS_PRIVATE = re.compile(
    r"(?i:(?<=\bbearer )|(?<=\bbasic ))(?![a-z]{1,14}\b)[\w.~+/=-]{8,}"
    r"|(?<![\w.+-])[\w.+-]{1,64}@[\w-]+(?:\.[\w-]+)+"  # an e-mail address
    r"|\b(?:[0-9][ -]?){12,18}[0-9]\b"  # a card number
    r"|\b(?:[sr]k|whsec|gh[pousr]|xox[a-z])[_-][\w-]{8,}"  # the prefixes of well-known API keys
    r"|(?<![\w+=-])(?=[\w+=-]*[0-9])(?=[\w+=-]*[A-Za-z])[\w+=-]{20,}",  # anything like a token
    re.ASCII,
)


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
    text = _LOOKS_PRIVATE.sub(MASK, _without_named_secrets(mask_text(text)))
    return text if len(text) <= _SHOWN else text[: _SHOWN - 1] + "…"


def _without_named_secrets(text: str) -> str:
    parts, done = [], 0
    for name in _NAME.finditer(text):
        # In a URL, `code` is a credential. In a reply it is the name of the error.
        secret = name.start() >= done and name[1].lower() != "code" and secrets_in(f"?{name[1]}=x")
        if secret and (value := _VALUE.match(text, name.end())):
            parts += [text[done : name.end()], MASK]
            done = value.end()
    return "".join([*parts, text[done:]])
