"""What the programs share: a loopback server each, and a way to run several at once.

The programs name nothing of retryledger's. `python FILE NAME...` prints what each came to.
"""

import json
import os
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "NO_PROXY": "*"}


class Api(ThreadingHTTPServer):
    """`answer(request)` gives a status, or a status, a body and headers."""

    request_queue_size = 256

    def __init__(self, answer, starts_in=0):
        """Until it starts, it keeps its port and refuses connections."""
        super().__init__(("127.0.0.1", 0), _Handler, bind_and_activate=False)
        self.server_bind()
        self.answer, self.arrivals = answer, []
        self.url = f"http://127.0.0.1:{self.server_port}"
        if not starts_in:
            self.server_activate()
        threading.Thread(target=self._serve, args=(starts_in,), daemon=True).start()

    def _serve(self, starts_in):
        time.sleep(starts_in)
        self.server_activate()
        self.serve_forever(60)

    def handle_error(self, *_):
        pass  # a client that has timed out has closed its connection


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1

    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        self.server.arrivals.append(time.monotonic())
        self.age = self.server.arrivals[-1] - self.server.arrivals[0]
        answer = self.server.answer(self)
        status, body, headers = (answer, {}, {}) if isinstance(answer, int) else answer
        if not isinstance(body, bytes):
            body, headers = (
                json.dumps(body).encode(),
                {"Content-Type": "application/json"} | headers,
            )
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_POST = do_PUT = do_HEAD = do_DELETE = do_GET

    def handle_expect_100(self):
        super().handle_expect_100()
        self.wfile.flush()
        return True

    def log_message(self, *_):
        pass


def blip(seconds, status=503):
    return Api(lambda request: status if request.age < seconds else 200)


def together(function, items):
    items = list(items)
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))


def s3(api, tries=1):
    import boto3
    from botocore.config import Config

    config = Config(
        retries={"mode": "standard", "total_max_attempts": tries},
        request_checksum_calculation="when_required",
    )
    session = boto3.Session("dummy", "dummy", region_name="us-east-1")
    return session.client("s3", endpoint_url=api.url, config=config)


def chat(api, **options):
    """A function that asks a model through the openai SDK, and gives its answer."""
    import openai

    client = openai.OpenAI(api_key="dummy", base_url=api.url, **options)

    def ask(text, model="m"):
        messages = [{"role": "user", "content": text}]
        return client.chat.completions.create(model=model, messages=messages).model

    return ask


def completion(request):
    return 200, {"model": json.loads(request.body)["model"], "choices": []}, {}


def main(programs):
    def timed(name):
        began = time.monotonic()
        try:
            result = programs[name]()
        except Exception:
            result = {"crashed": traceback.format_exc()}
        return name, {"result": result, "seconds": time.monotonic() - began}

    print(json.dumps(dict(together(timed, sys.argv[1:]))))
