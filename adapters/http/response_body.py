"""Reading a reply's body, up to a size that counts after decompression."""

import zlib
from io import BytesIO

import httpx

_TOO_LARGE = "the reply is larger than max_reply_bytes"
_ENCODINGS = ("gzip", "x-gzip", "deflate")


class Unreadable(Exception):
    """The body is too large, or cannot be decompressed."""


class Body:
    """After an error, `data` still holds as much as could be read."""

    def __init__(self, limit: int) -> None:
        self.data = b""
        self._limit = limit

    async def read(self, response: httpx.Response, encodings: str) -> None:
        if response.is_stream_consumed:  # a mock transport, or an auth flow that had to read it
            self._keep(response.content)
            return
        # httpx would inflate each chunk whole, however large it grew.
        assert isinstance(response.stream, httpx.AsyncByteStream)
        received = BytesIO()  # unlike a bytearray, it hands over its bytes without a copy
        try:
            async for chunk in response.stream:
                received.write(chunk)
                if received.tell() > self._limit + 65_536:  # compression can lengthen a body
                    raise Unreadable(_TOO_LARGE)
        finally:
            self.data = received.getvalue()
        for encoding in map(str.strip, reversed(encodings.lower().split(","))):
            if self.data and encoding in _ENCODINGS:
                self._inflate()
            elif self.data and encoding in ("br", "zstd", "compress"):
                raise Unreadable(f"the reply uses {encoding}, which cannot be decompressed")
        self._keep(self.data)

    def _inflate(self) -> None:
        packed = self.data
        # gzip or zlib by its header; else the bare stream that some servers send as "deflate".
        for window in (zlib.MAX_WBITS | 32, -zlib.MAX_WBITS):
            body, rest = b"", packed
            try:
                for _ in range(1000):  # gzip allows members one after another
                    stream = zlib.decompressobj(window)
                    body += stream.decompress(rest, self._limit + 1 - len(body))
                    if len(body) > self._limit:
                        return self._keep(body)
                    rest = stream.unused_data.lstrip(b"\0")
                    if not stream.eof and window < 0:
                        break  # plain text can look like the start of a bare stream
                    if not stream.eof:
                        self.data = body
                        raise Unreadable("the compressed reply is cut short")
                    if not rest:
                        return self._keep(body)
            except zlib.error:
                continue
        raise Unreadable("the reply cannot be decompressed")

    def _keep(self, data: bytes) -> None:
        self.data = data[: self._limit]
        if len(data) > self._limit:
            raise Unreadable(_TOO_LARGE)
