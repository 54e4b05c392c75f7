"""A local stand-in for RapidLoad's API. The last part of a page's URL picks its behaviour."""

import json
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import parse_qs

DONE = {"completed": True, "data": {"css": "h1{margin:0}"}}
ON_SUBMIT = {
    "ready": (200, DONE),
    "warned": (200, DONE | {"meta": {"warnings": ["a stylesheet was missing"]}}),
    "slow": (200, {"id": "slow"}),
    "broken": (200, {"id": "broken"}),
    "invalid": (422, {"errors": [{"code": 422, "detail": "the page cannot be loaded"}]}),
    "limited": (200, {"message": "rate limited"}),
}
ON_POLL: dict[str, list[tuple[int, object]]] = {
    "slow": [(200, {"state": "waiting"}), (503, {}), (200, {"state": "active"}), (200, DONE)],
    "broken": [(200, {"state": "failed"})],
}

submissions: Counter[str] = Counter()
polls: Counter[str] = Counter()


class Api(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        form = parse_qs(self.rfile.read(int(self.headers["content-length"])).decode())
        submissions[form["url"][0]] += 1
        self.answer(*ON_SUBMIT[form["url"][0].rpartition("/")[2]])

    def do_GET(self) -> None:
        id = self.path.rpartition("/")[2]
        polls[id] += 1
        self.answer(*ON_POLL[id][: polls[id]][-1])

    def answer(self, status: int, body: object) -> None:
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, format: str, *args: object) -> None:
        pass


def start() -> str:
    server = ThreadingHTTPServer(("127.0.0.1", 0), Api)
    Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}/cpcss"
