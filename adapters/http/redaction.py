"""Keeping the credentials of a request out of whatever is said about it."""

import html
import json
import logging
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from urllib.parse import quote, quote_plus

from retryledger.adapters.payloads import Payload
from retryledger.domain.masking import MASK, mask_header, mask_text

# They describe a request and carry no credentials, so they may go to any origin.
HARMLESS_HEADERS = frozenset(
    {"accept", "accept-encoding", "accept-language", "cache-control", "range", "user-agent"}
    | {"content-encoding", "content-language", "content-type", "idempotency-key"}
)

# The secrets of the request that this task is making.
current: ContextVar[tuple[str, ...]] = ContextVar("retryledger_secrets", default=())


def learn(secrets: Iterable[str]) -> None:
    if found := tuple(secrets):
        current.set(current.get() + found)


def of_job(payload: Payload) -> Iterator[str]:
    """A job's own headers never go into events, whatever their names."""
    for name, value in payload.headers.items():
        yield from _quotable(name, value)


def credentials_in(headers: Mapping[str, str]) -> Iterator[str]:
    """The values of those headers whose names say that they are secret."""
    for name, value in headers.items():
        if mask_header(name, value) == MASK:
            yield from _quotable(name.lower(), value)


def _quotable(name: str, value: str) -> Iterator[str]:
    """A reply may quote only the token of `Bearer token`, or the value of one cookie."""
    if name not in HARMLESS_HEADERS:
        yield value
    if name.endswith("authorization"):
        yield from value.split()[-1:]
    elif name == "cookie":
        yield from (pair.partition("=")[2].strip() for pair in value.split(";"))


def scrubbed(text: str, secrets: Iterable[str] | None = None) -> str:
    known = current.get() if secrets is None else secrets
    for secret in sorted(known, key=len, reverse=True) if text else ():
        if len(secret) >= 4:  # anything shorter would blank out ordinary words
            for spelling in _spellings(secret):
                text = text.replace(spelling, MASK)
    return text


def _spellings(secret: str) -> Iterable[str]:
    """As it is, and as a URL, a JSON string or a page would quote it."""
    in_json = json.dumps(secret)[1:-1]
    in_url = quote(secret, safe=""), quote(secret), quote_plus(secret)
    return dict.fromkeys(
        (secret, *in_url, in_json, in_json.replace("/", "\\/"), html.escape(secret))
    )


def filter_httpx_log() -> None:
    """httpx logs each URL whole. Records of other people's requests are left as they are."""
    logging.getLogger("httpx").addFilter(_hide)


def _hide(record: logging.LogRecord) -> bool:
    if current.get():
        record.msg, record.args = mask_text(scrubbed(record.getMessage())), ()
    return True
