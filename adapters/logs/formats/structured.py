"""Structured logs whose fields we know. Each turns a record into fields, or None to skip it."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from retryledger.adapters.logs.fields import plain
from retryledger.adapters.logs.json_records import Record, as_text
from retryledger.adapters.logs.replies import network_error
from retryledger.domain.outcomes import Outcome


class Dialect(NamedTuple):
    name: str
    read: Callable[[Record], Record | None]
    caveat: str | None = None


def _at(value: Any, *path: str | int) -> Any:
    for step in path:
        try:
            value = value[step]
        except (LookupError, TypeError):
            return None
    return value


def _traefik(record: Record) -> Record | None:
    if "RequestPath" not in record:
        return None
    nanoseconds = as_text(record.get("Duration"))
    return {
        "time": record.get("StartUTC") or record.get("StartLocal") or record.get("time"),
        "url": record["RequestPath"],
        "host": record.get("RequestHost") and (record.get("RequestAddr") or record["RequestHost"]),
        "scheme": record.get("RequestScheme"),
        "method": record.get("RequestMethod"),
        "status": record.get("DownstreamStatus", record.get("OriginStatus")),
        "client": record.get("ClientHost") or record.get("ClientAddr"),
        "duration": nanoseconds and f"{nanoseconds}ns",
        "retry_after": record.get("downstream_Retry-After") or record.get("origin_Retry-After"),
    }


def _caddy(record: Record) -> Record | None:
    request = record.get("request")
    if not isinstance(request, dict) or "uri" not in request or "ts" not in record:
        return None
    # Errors and proxy debugging quote the request too, and would count it twice.
    if not str(record.get("logger", "http.log.access")).startswith("http.log.access"):
        return None
    return {
        "time": record["ts"],
        "url": request["uri"],
        "host": request.get("host"),
        "scheme": "https" if "tls" in request else "http",
        "method": request.get("method"),
        "status": record.get("status"),
        "client": request.get("client_ip")
        or request.get("remote_ip")
        or request.get("remote_addr"),
        "duration": record.get("duration"),
        "retry_after": _at(record, "resp_headers", "Retry-After", 0),
    }


def _har(entry: Record) -> Record | None:
    url = _at(entry, "request", "url")
    never_left = entry.get("_fromCache") or str(url).startswith(("data:", "blob:"))
    if "startedDateTime" not in entry or never_left:
        return None
    headers = _at(entry, "response", "headers")
    waits = (
        _at(header, "value")
        for header in (headers if isinstance(headers, list) else ())
        if str(_at(header, "name")).lower() == "retry-after"
    )
    return {
        "time": entry["startedDateTime"],
        "url": url,
        "method": _at(entry, "request", "method"),
        "status": _at(entry, "response", "status"),
        # Other errors, such as an ad blocker's, are no failure of the server.
        "outcome": network_error(str(_at(entry, "response", "_error"))),
        "duration_ms": entry.get("time"),
        "retry_after": next(waits, None),
        "payload": _at(entry, "request", "postData", "text"),
    }


_RAPIDLOAD_MESSAGES = [
    (re.compile(message), outcome)
    for message, outcome in (
        (r"(?:requeue|giving up)-> *(?P<kind>cpcss|uucss) job processing failed", "remote_failed"),
        (r"(?:requeue|giving up)-> *unexpected response from api", "unexpected"),
        (r"fetched data stored status failed|submit failed, requeued", "unexpected"),
        (r"requeue-> *(?P<kind>uucss) requeue due to warnings", "degraded"),
        (r"requeue-> *(?P<kind>critical css) file not found", "ok"),
    )
]


def _rapidload(record: Record) -> Record | None:
    for message, outcome in _RAPIDLOAD_MESSAGES:
        if found := message.match(str(record.get("log")).strip()):
            kind = found.groupdict().get("kind")
            return {
                "time": record.get("time"),
                "url": record.get("url"),
                "kind": "cpcss" if kind == "critical css" else kind,
                "method": "POST",
                "outcome": outcome,
            }
    return None


_FETCH_ERRORS = {
    "TimeoutError": Outcome.TIMEOUT,
    "ConnectionError": Outcome.CONNECTION,
    "ParsingError": Outcome.PARSING,
    "BlockedError": Outcome.BLOCKED,
    "AuthenticationError": Outcome.AUTHENTICATION,
    "UnexpectedResponseError": Outcome.UNEXPECTED,
}


def _source_monitor(record: Record) -> Record | None:
    row = {plain(name): as_text(value) for name, value in record.items()}
    error = row.get("errorclass") or ""
    if not row.keys() >= {"sourceid", "success", "startedat"} or error.endswith("AutoPause"):
        return None
    known = (outcome for name, outcome in _FETCH_ERRORS.items() if error.endswith(name))
    return {
        "time": row["startedat"],
        "url": row.get("feedurl"),
        "id": row["sourceid"],
        "method": "GET",
        "status": row.get("httpstatus"),
        "outcome": next(known, row["success"]),
        "duration_ms": row.get("durationms"),
    }


def _worker(record: Record) -> Record | None:
    """Claims and results both; `claims.settle` pairs them once every file is read."""
    if record.get("logger") != "retryledger" or record.get("stage") not in ("claim", "result"):
        return None
    names = ("time", "stage", "job", "claim", "url", "kind", "method", "payload")
    reply = ("outcome", "status", "duration", "retry_after")
    return {name: record.get(name) for name in names + reply}


HAR = Dialect("har", _har)
WORKER = Dialect("retryledger", _worker)
SOURCE_MONITOR = Dialect("source-monitor", _source_monitor)
DIALECTS = {
    dialect.name: dialect
    for dialect in (
        WORKER,
        Dialect("traefik", _traefik),
        Dialect("caddy", _caddy),
        HAR,
        SOURCE_MONITOR,
        Dialect(
            "rapidload",
            _rapidload,
            "RapidLoad logs no submissions, so they are inferred from its failures and requeues; "
            "successes that caused no requeue are missing",
        ),
    )
}
