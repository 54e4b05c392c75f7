"""A local site with a healthy, a flaky, a blocked and a malformed feed."""

from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from zlib import crc32

FEEDS = ("healthy", "flaky", "blocked", "malformed")

fetches: Counter[str] = Counter()


def feed(name: str, items: int) -> str:
    links = "".join(f"<item><link>/items/{name}-{n}</link></item>" for n in range(items))
    return f'<rss version="2.0"><channel><title>{name}</title>{links}</channel></rss>'


class Site(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        fetches[self.path] += 1
        count = fetches[self.path]
        status, body = {
            "/healthy.xml": (200, feed("healthy", count)),  # one new item at every fetch
            "/flaky.xml": (503, "busy") if count % 2 else (200, feed("flaky", 2)),
            "/blocked.xml": (200, "<html><title>Just a moment...</title></html>"),
            "/malformed.xml": (200, "<rss><channel><tit"),
        }.get(self.path, (200, "an article"))
        etag = f'"{crc32(body.encode())}"'
        if status == 200 and self.headers["if-none-match"] == etag:
            status, body = 304, ""
        self.send_response(status)
        self.send_header("etag", etag)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, format: str, *args: object) -> None:
        pass


def start() -> tuple[str, str]:
    """The site's address, and an OPML list of its feeds."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Site)
    Thread(target=server.serve_forever, daemon=True).start()
    site = f"http://127.0.0.1:{server.server_port}"
    outlines = "".join(f'<outline text="{name}" xmlUrl="{site}/{name}.xml"/>' for name in FEEDS)
    return site, f'<opml version="2.0"><body>{outlines}</body></opml>'
