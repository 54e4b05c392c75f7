"""Choosing the hook for a client, with no import of a library that the program does not use."""

import sys

from retryledger.adapters.clients import aiohttp_hook, httpx_hook, urllib3_hook
from retryledger.adapters.clients.exchange import Checkpoint
from retryledger.domain.errors import InvalidInput


def install(client: object, checkpoint: Checkpoint) -> None:
    """A client that already has a guard gets this one instead."""
    for name in ("httpx", "httpx2"):
        library = sys.modules.get(name)
        if library and isinstance(client, library.Client | library.AsyncClient):
            return httpx_hook.install(client, library, checkpoint)
    if (library := sys.modules.get("requests")) and isinstance(client, library.Session):
        return urllib3_hook.install(client, checkpoint)
    if (library := sys.modules.get("aiohttp")) and isinstance(client, library.ClientSession):
        return aiohttp_hook.install(client, library, checkpoint)
    given = f"the class {client.__name__}" if isinstance(client, type) else type(client).__name__
    raise InvalidInput(
        f"cannot guard {given}: give an httpx or httpx2 client, a requests.Session or an "
        "aiohttp.ClientSession. An SDK takes a guarded client as its `http_client`, "
        "`guard_all` covers every client at once, and `attempt` guards any other call"
    )
