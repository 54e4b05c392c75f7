"""A program that retries with no wait, against a server of its own that is down.

It names nothing of retryledger. Run it as it is, and then with `retryledger run --` in front.
"""

import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx


class Down(BaseHTTPRequestHandler):
    requests = 0

    def do_GET(self) -> None:
        Down.requests += 1
        self.send_error(503)

    def log_message(self, format: str, *args: object) -> None:
        pass


server = HTTPServer(("127.0.0.1", 0), Down)
threading.Thread(target=server.serve_forever, daemon=True).start()

with httpx.Client(base_url=f"http://127.0.0.1:{server.server_port}") as client:
    end = time.monotonic() + 2
    while client.get("/report").is_error and time.monotonic() < end:
        pass

print(f"The server got about {round(Down.requests, -1):,} requests in 2 s.")
