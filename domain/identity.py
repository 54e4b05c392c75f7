"""What makes two requests the same one."""

import re
from collections.abc import Mapping
from functools import lru_cache
from itertools import chain

from retryledger.domain.urls import digest, normalise

DEFAULT_KIND = "default"

_TRACE = (
    "traceparent|tracestate|baggage|correlation-context|b3|x-b3-.*|uber-trace-id|uberctx-.*"
    "|x-amzn-trace-id|x-cloud-trace-context|grpc-trace-bin|sentry-trace|x-datadog-.*|newrelic"
    "|x-newrelic-.*|elastic-apm-traceparent|ot-tracer-.*|ot-baggage-.*|x-instana-.|sw8(-.*)?"
)
_OF_ONE_TRY = (
    "date|.*-date|(.*-)?timestamp|(.*-)?nonce|(.*-)?signature(-input|-256)?|dpop"
    "|(.*-)?(request|correlation|invocation)-?id|(.*-)?idempotency-(key|token)"
    "|amz-sdk-.*|x-stainless-(retry-count|read-timeout|timeout)|x-goog-api-client"
    "|(.*-)?(retry|retries|attempts?)(-count|-num|-number|-attempt|-reason)?|grpc-timeout"
)


@lru_cache(maxsize=512)
def is_trace_header(name: str) -> bool:
    """Whether the header, named in lower case, only says which trace a request belongs to."""
    return re.fullmatch(_TRACE, name) is not None


@lru_cache(maxsize=512)
def changes_each_try(name: str) -> bool:
    """Whether a client gives the header, named in lower case, a new value when it tries again."""
    return is_trace_header(name) or re.fullmatch(_OF_ONE_TRY, name) is not None


def split_trace(headers: Mapping[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """The headers that are part of the request, and those that only trace it."""
    own: dict[str, str] = {}
    tracing: dict[str, str] = {}
    for name, value in headers.items():
        (tracing if is_trace_header(name.lower()) else own)[name] = value
    return own, tracing


def usual_method(has_body: bool) -> str:
    return "POST" if has_body else "GET"


def job_id(
    url: str,
    *,
    kind: str = DEFAULT_KIND,
    key: str | None = None,
    body: bytes = b"",
    method: str | None = None,
    headers: Mapping[str, str] | None = None,
    tag: str | None = None,
    usual: str | None = None,
    coalesce: bool = False,
) -> str:
    """The identity of a job: its kind and key, or else its kind, its tag and all that it sends.

    `usual` is the method that the request would have anyway, so naming that changes nothing.
    With `coalesce`, the body and the headers are left out.
    """
    if key is not None:
        return digest("key", kind, key)
    if method == usual:
        method = None
    if coalesce:
        body, headers = b"", None
    own = split_trace(headers)[0] if headers else {}
    if not (method or tag or own):  # as in format 1, which had none of these
        return digest("url", kind, normalise(url), body)
    named = chain.from_iterable(sorted(own.items()))
    return digest("url", kind, normalise(url), body, method or "", tag or "", *named)
