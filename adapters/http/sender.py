"""Sends the orders that a worker hands over.

Importing this is cheap. httpx and aiohttp are loaded only once there is something to send.
"""

from typing import TYPE_CHECKING

from retryledger.adapters.config.addresses import Addresses
from retryledger.adapters.config.settings import Config
from retryledger.adapters.http.orders import Answer, Order
from retryledger.adapters.http.prepared_kind import PreparedKind
from retryledger.domain.errors import InvalidInput

if TYPE_CHECKING:
    import httpx

    from retryledger.adapters.http.client import Client


class Sender:
    def __init__(self, config: Config, client: "httpx.AsyncClient | None" = None) -> None:
        """Imports hooks: build it off the event loop."""
        if client is not None:
            import httpx

            if not isinstance(client, httpx.AsyncClient):
                raise InvalidInput("the client must be an httpx.AsyncClient")
        self._given = client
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

    def load(self) -> None:
        """Do the slow imports and load the certificates, so that no request's time goes on it."""
        from retryledger.adapters.http import attempt, client  # noqa: F401

        if self._given is None:
            client.default_transport()

    async def close(self) -> None:
        while self._clients:
            await self._clients.popitem()[1].close()

    async def send(self, order: Order) -> Answer:
        from retryledger.adapters.http.attempt import Attempt
        from retryledger.adapters.http.client import Client

        prepared = self.prepared(order.kind)
        if (client := self._clients.get(prepared.addresses)) is None:
            client = self._clients[prepared.addresses] = Client(self._given, prepared.addresses)
        return await Attempt(client, prepared, order).run()
