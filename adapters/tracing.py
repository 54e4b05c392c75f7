"""OpenTelemetry, where the program uses it: a job's attempts join the trace that enqueued it."""

import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from retryledger.domain.job import Job
from retryledger.domain.outcomes import FAILURES, Reply

_TRACEPARENT = re.compile(r"00-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")


def current_trace(headers: Mapping[str, str]) -> str | None:
    """The `traceparent` among a request's own headers, or else that of the running span."""
    if _TRACEPARENT.fullmatch(given := headers.get("traceparent", "")):
        return given
    if not in_use():
        return None
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    carrier: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(carrier)
    return carrier.get("traceparent")


@contextmanager
def attempt_span(job: Job, headers: dict[str, str]) -> Iterator[Any]:
    """A span within the trace that the headers name. They are changed to name the span."""
    assert job.claim
    from opentelemetry import trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    propagator = TraceContextTextMapPropagator()
    method = "GET" if job.claim.poll_deadline else job.claim.method or "HTTP"
    attributes: dict[str, str | int] = {
        "http.request.method": method,
        "url.full": job.claim.endpoint or job.url,
        "retryledger.job": job.id,
        "retryledger.kind": job.kind,
        "retryledger.attempt": job.episode.submissions if job.episode else 1,
    }
    with trace.get_tracer("retryledger").start_as_current_span(
        method, propagator.extract(headers), trace.SpanKind.CLIENT, attributes
    ) as span:
        propagator.inject(headers)
        yield span


def record(span: Any, reply: Reply) -> None:
    from opentelemetry.trace import StatusCode

    if reply.status:
        span.set_attribute("http.response.status_code", reply.status)
    if reply.outcome in FAILURES:
        span.set_attribute("error.type", str(reply.status or reply.outcome))
        span.set_status(StatusCode.ERROR)


def in_use() -> bool:
    """A program that has not imported it has no tracer, and need not wait for the import."""
    return "opentelemetry.trace" in sys.modules
