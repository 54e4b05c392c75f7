"""A TCP proxy on loopback that can put a database far away, or make it fall silent."""

import queue
import re
import socket
import threading
import time
from contextlib import suppress


class Proxy:
    """Passes connections on to `port`. `delay` is the seconds that it adds to a round trip.

    with Proxy(postgres.port, delay=0.02) as proxy:
        Ledger(proxy.url(postgres_db))
    """

    def __init__(self, port, delay=0.0):
        self.delay = delay
        self.round_trips = 0
        """How often a client has spoken after its server had."""
        self._target = port
        self._links = []
        self._silent = False
        self._trigger = None
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=128)
        self.port = self._listener.getsockname()[1]
        _start(self._accept)

    def url(self, url):
        """The same database URL, by way of the proxy."""
        return re.sub(r"(127\.0\.0\.1):\d+", rf"\1:{self.port}", url, count=1)

    def silence(self, *, new=True):
        """Keep connections open and pass nothing on. With `new=False`, later ones work."""
        self._silent = new
        for link in list(self._links):
            link.flowing.clear()

    def silence_at(self, text, *, delivered=False):
        """Silence the next connection that sends these bytes, just before or after it has.

        Returns an event that is set when that happens.
        """
        self._trigger = (text, delivered, happened := threading.Event())
        return happened

    def resume(self, *, old=True):
        """Pass on what was held. With `old=False`, only later connections work."""
        self._silent = False
        for link in list(self._links) if old else ():
            link.flowing.set()

    def cut(self):
        """Close every connection."""
        with suppress(IndexError):
            while True:
                self._links.pop().close()

    def close(self):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _accept(self):
        while True:
            try:
                client, _ = self._listener.accept()
            except OSError:
                return
            try:
                server = socket.create_connection(("127.0.0.1", self._target))
                for end in (client, server):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            except OSError:
                client.close()
                continue
            link = _Link(client, server, flowing=not self._silent)
            self._links.append(link)
            for source, sink in ((client, server), (server, client)):
                on_the_way = queue.SimpleQueue()
                _start(self._receive, source, on_the_way)
                _start(self._deliver, link, sink, on_the_way)

    def _receive(self, source, on_the_way):
        with suppress(OSError):
            while data := source.recv(2**16):
                on_the_way.put((time.monotonic() + self.delay / 2, data))
        on_the_way.put((time.monotonic() + self.delay / 2, b""))

    def _deliver(self, link, sink, on_the_way):
        with suppress(OSError):
            while True:
                due, data = on_the_way.get()
                if (early := due - time.monotonic()) > 0:
                    time.sleep(early)
                link.flowing.wait()
                if not data:
                    break
                if sink is link.server:
                    self._from_client(link, data)
                link.client_spoke = sink is link.server
                sink.sendall(data)
        link.close()
        with suppress(ValueError):
            self._links.remove(link)

    def _from_client(self, link, data):
        self.round_trips += not link.client_spoke
        if (trigger := self._trigger) and trigger[0] in data:
            _, delivered, happened = trigger
            self._trigger = None
            link.flowing.clear()
            happened.set()
            if not delivered:
                link.flowing.wait()


class _Link:
    def __init__(self, client, server, *, flowing):
        self.client, self.server = client, server
        self.client_spoke = False
        self.flowing = threading.Event()
        if flowing:
            self.flowing.set()

    def close(self):
        for end in (self.client, self.server):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
            end.close()
        self.flowing.set()


def _start(function, *args):
    threading.Thread(target=function, args=args, name="proxy", daemon=True).start()
