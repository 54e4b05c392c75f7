"""The copy of a reply that is kept beside the events, and asking whether it is still current."""

import re
from dataclasses import replace

import httpx

from retryledger.adapters.http.client import Returned
from retryledger.adapters.http.redaction import scrubbed
from retryledger.adapters.http.request_builder import Outgoing
from retryledger.adapters.payloads import Result, dump_result

_LONGEST_FAILURE = 65_536
_KEPT_HEADERS = ("content-type", "etag", "last-modified", "link", "location")
_EXPLAINS_FAILURE = re.compile(r"retry|rate-?limit|request-?id|^www-authenticate$")
_CONDITIONS = (("etag", "if-none-match"), ("last-modified", "if-modified-since"))


def of_success(received: Returned, secrets: tuple[str, ...]) -> bytes:
    headers = {name: value for name, value in received.headers.items() if name in _KEPT_HEADERS}
    url, whole = _stored_url(received.sent.url, secrets), received.error is None
    return dump_result(Result(received.status, headers, received.body, url, whole))


def of_failure(received: Returned) -> bytes:
    """An error page often quotes the credentials that it rejected, so they are blanked."""
    headers = {
        name: scrubbed(value)
        for name, value in received.headers.items()
        if name in _KEPT_HEADERS or _EXPLAINS_FAILURE.search(name)
    }
    # Blank first and cut afterwards, or the cut could leave half of a secret.
    body = scrubbed(received.body[: 2 * _LONGEST_FAILURE].decode("latin-1")).encode("latin-1")
    whole = received.error is None and max(len(received.body), len(body)) <= _LONGEST_FAILURE
    url = _stored_url(received.sent.url, None)
    return dump_result(Result(received.status, headers, body[:_LONGEST_FAILURE], url, whole))


def unless_unchanged(outgoing: Outgoing, last: Result, secrets: tuple[str, ...]) -> Outgoing:
    """The request, made conditional if `last` is a whole copy of what it asks for."""
    if outgoing.method != "GET" or not last.complete:
        return outgoing
    if last.url != _stored_url(outgoing.url, secrets):
        return outgoing
    conditions = {
        condition: value
        for validator, condition in _CONDITIONS
        if (value := last.headers.get(validator)) and value.isascii() and value.isprintable()
    }
    return replace(outgoing, headers=conditions | outgoing.headers)


def _stored_url(url: httpx.URL, secrets: tuple[str, ...] | None) -> str:
    return scrubbed(str(url.copy_with(userinfo=b"") if url.userinfo else url), secrets)
