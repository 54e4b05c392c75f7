"""Keeping the credentials of a request out of whatever is said about it."""

import logging
from collections.abc import Iterable
from contextvars import ContextVar
from urllib.parse import quote, quote_plus

from retryledger.domain.urls import MASK, mask_text

# The secrets of the request that this task is making.
current: ContextVar[tuple[str, ...]] = ContextVar("retryledger_secrets", default=())


def learn(secrets: Iterable[str]) -> None:
    if found := tuple(secrets):
        current.set(current.get() + found)


def learn_header(name: str, value: str) -> None:
    """A reply may quote only the token of `Bearer token`, or the value of one cookie."""
    parts = []
    if name.endswith("authorization"):
        parts = value.split()[-1:]
    elif name == "cookie":
        parts = [pair.partition("=")[2].strip() for pair in value.split(";")]
    learn([value, *parts])


def scrubbed(text: str, secrets: Iterable[str] | None = None) -> str:
    known = current.get() if secrets is None else secrets
    for secret in sorted(known, key=len, reverse=True) if text else ():
        if len(secret) >= 4:  # anything shorter would blank out ordinary words
            for spelling in (secret, quote(secret, safe=""), quote_plus(secret)):
                text = text.replace(spelling, MASK)
    return text


def filter_httpx_log() -> None:
    """httpx logs each URL whole. Records of other people's requests are left as they are."""
    logging.getLogger("httpx").addFilter(_hide)


def _hide(record: logging.LogRecord) -> bool:
    if current.get():
        record.msg, record.args = mask_text(scrubbed(record.getMessage())), ()
    return True
