"""Sends the orders that a worker hands over.

Importing this is cheap. httpx and aiohttp are loaded only once there is something to send.
"""

import asyncio
from collections.abc import Sequence
from typing import TYPE_CHECKING

from retryledger.adapters.config.addresses import Addresses
from retryledger.adapters.config.settings import Config
from retryledger.adapters.http.orders import FullReply, Order
from retryledger.adapters.http.prepared_kind import PreparedKind
from retryledger.domain.errors import InvalidInput

if TYPE_CHECKING:
    import httpx

    from retryledger.adapters.http.client import Client


class Sender:
    is_apart = False
    """Whether the requests are made in another process."""

    def __init__(self, config: Config, client: "httpx.AsyncClient | None" = None) -> None:
        """Imports hooks: build it off the event loop."""
        if client is not None:
            import httpx

            if not isinstance(client, httpx.AsyncClient):
                raise InvalidInput("the client must be an httpx.AsyncClient")
        self._given = client
        self._is_loaded = False
        # A connection that one kind was allowed to open must not serve a stricter kind.
        self._clients: dict[Addresses, Client] = {}
        self._plain = PreparedKind(config, None)
        self._kinds = {}
        for name in config.kinds:
            try:
                self._kinds[name] = PreparedKind(config, name)
            except InvalidInput as error:
                raise InvalidInput(f"kinds.{name}: {error}") from None

    def prepared(self, kind: str) -> PreparedKind:
        return self._kinds.get(kind, self._plain)

    async def load(self) -> None:
        """Do the slow imports and load the certificates, so that no request's time goes on it."""
        if not self._is_loaded:
            await asyncio.to_thread(self._import)
            self._is_loaded = True

    def send(self, orders: Sequence[Order]) -> list[asyncio.Future[FullReply]]:
        """Start the requests. Cancelling a future abandons its request."""
        from retryledger.adapters.http.attempt import Delivery

        kinds = [self.prepared(order.kind) for order in orders]
        return [
            asyncio.create_task(Delivery(self._client(kind.addresses), kind, order).run())
            for kind, order in zip(kinds, orders, strict=True)
        ]

    async def close(self) -> None:
        while self._clients:
            await self._clients.popitem()[1].close()

    def _import(self) -> None:
        from retryledger.adapters.http import attempt, client  # noqa: F401

        if self._given is None:
            client.default_transport()

    def _client(self, addresses: Addresses) -> "Client":
        if (client := self._clients.get(addresses)) is None:
            from retryledger.adapters.http.client import Client

            client = self._clients[addresses] = Client(self._given, addresses)
        return client
