"""Choosing the hook for a client, with no import of a library that the program does not use."""

import sys

from retryledger.adapters.clients import aiohttp_hook, httpx_hook, requests_hook
from retryledger.adapters.clients.intercepted import Checkpoint
from retryledger.domain.errors import InvalidInput

_CLIENTS = (
    ("httpx", ("Client", "AsyncClient"), httpx_hook.install),
    ("httpx2", ("Client", "AsyncClient"), httpx_hook.install),
    ("requests", ("Session",), requests_hook.install),
    ("aiohttp", ("ClientSession",), aiohttp_hook.install),
)


def install(client: object, checkpoint: Checkpoint) -> None:
    """A client that already has a guard gets this one instead."""
    for name, classes, hook in _CLIENTS:
        library = sys.modules.get(name)
        if library and any(isinstance(client, getattr(library, each)) for each in classes):
            return hook(client, library, checkpoint)
    given = f"the class {client.__name__}" if isinstance(client, type) else type(client).__name__
    raise InvalidInput(
        f"cannot guard {given}: give an httpx or httpx2 client, a requests.Session or an "
        "aiohttp.ClientSession. An SDK takes a guarded client as its `http_client`, "
        "`guard_all` covers every client at once, and `attempt` guards any other call"
    )
