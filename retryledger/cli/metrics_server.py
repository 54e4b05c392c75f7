"""`--metrics-port`, for the commands that keep running."""

from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.registry import Collector

from retryledger.cli.process import http_url
from retryledger.domain.errors import InvalidInput


@contextmanager
def serving_metrics(collector: Collector, host: str | None, port: int) -> Iterator[str]:
    """Yields their address. They are served from threads, so that a scrape holds nothing up."""
    host = (host or "127.0.0.1").strip("[]")
    registry = CollectorRegistry()
    registry.register(collector)
    ProcessCollector(registry=registry)
    try:
        server, _ = start_http_server(port, host, registry)
    except OSError as error:
        raise InvalidInput(
            f"cannot serve metrics on {host}, port {port}: {error.strerror}"
        ) from None
    try:
        yield f"{http_url(server.socket)}metrics"
    finally:
        server.shutdown()
        server.server_close()
