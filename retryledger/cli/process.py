"""What the long-running commands, `work` and `serve`, both set up."""

import logging
from socket import socket

from retryledger.adapters.logger import LogFormatter, logger
from retryledger.domain.errors import InvalidInput


def start_logging(format: str, level: str) -> None:
    if format not in ("text", "json"):
        raise InvalidInput("--log-format is text or json")
    if level not in ("debug", "info", "warning", "error"):
        raise InvalidInput("--log-level is info, warning or error")
    handler = logging.StreamHandler()
    handler.setFormatter(LogFormatter(json=format == "json"))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logger.setLevel(level.upper())


def http_url(listener: socket) -> str:
    address, port = listener.getsockname()[:2]
    return f"http://[{address}]:{port}/" if ":" in address else f"http://{address}:{port}/"
