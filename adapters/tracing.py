"""OpenTelemetry, where the program uses it: a job's attempts join the trace that enqueued it."""

import re
import sys
from collections.abc import Mapping

_TRACEPARENT = re.compile(r"00-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")


def current_trace(headers: Mapping[str, str]) -> str | None:
    """The `traceparent` among a request's own headers, or else that of the running span."""
    if _TRACEPARENT.fullmatch(given := headers.get("traceparent", "")):
        return given
    if "opentelemetry.trace" not in sys.modules:  # then no span can be running
        return None
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    carrier: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(carrier)
    return carrier.get("traceparent")
