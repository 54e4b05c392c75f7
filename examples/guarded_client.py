"""A retry loop with no cap and no wait, run against a failing server with and without a guard."""

import logging
import tempfile
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import tenacity

from retryledger import Ledger


class StandIn(BaseHTTPRequestHandler):
    """It answers with `status`, and counts the requests."""

    status, count = 500, 0

    def do_POST(self) -> None:
        StandIn.count += 1
        self.send_response(self.status)
        self.end_headers()

    def log_message(self, format: str, *args: object) -> None:
        pass


def hammer(client: httpx.Client, url: str) -> int:
    """Retry for two seconds, and return how many requests the server got."""

    @tenacity.retry(stop=tenacity.stop_after_delay(2))
    def charge() -> None:
        client.post(url).raise_for_status()

    before = StandIn.count
    with suppress(tenacity.RetryError):
        charge()
    return StandIn.count - before


def main() -> None:
    logging.getLogger("retryledger").setLevel(logging.ERROR)
    server = ThreadingHTTPServer(("127.0.0.1", 0), StandIn)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}/charge"

    with httpx.Client() as client:
        print(f"Without a guard, the server got {hammer(client, url):,} requests.")
    StandIn.count = 0

    with (
        tempfile.TemporaryDirectory() as folder,
        Ledger(f"{folder}/ledger.db") as ledger,
        ledger.guard(httpx.Client()) as client,  # the one line that is new
    ):
        print(f"With a guard, it got {hammer(client, url)}.")

        StandIn.status = 200
        print(f"Once the server is back, calls get status {client.post(url).status_code}.")
        print(f"The audit equals the server's count: {ledger.audit().submissions == StandIn.count}")


if __name__ == "__main__":
    main()
