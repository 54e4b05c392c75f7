"""Reading a reply's body, up to a size that counts after decompression."""

import zlib

import httpx

_TOO_LARGE = "the reply is larger than max_reply_bytes"
_ENCODINGS = ("gzip", "x-gzip", "deflate")


class Unreadable(Exception):
    """The body is too large, or cannot be decompressed."""


async def read_body(response: httpx.Response, encodings: str, limit: int) -> bytes:
    if response.is_stream_consumed:  # a mock transport, or an auth flow that had to read it
        return _within(response.content, limit)
    # httpx would inflate each chunk whole, however large it grew.
    body = bytearray()
    assert isinstance(response.stream, httpx.AsyncByteStream)
    async for chunk in response.stream:
        body += chunk
        if len(body) > limit + 65_536:  # compression can also make a body slightly longer
            raise Unreadable(_TOO_LARGE)
    data = bytes(body)
    for encoding in reversed(encodings.lower().split(",")):
        if data and encoding.strip() in _ENCODINGS:
            data = _inflated(data, limit)
        elif data and encoding.strip() in ("br", "zstd", "compress"):
            raise Unreadable(f"the reply uses {encoding.strip()}, which was not offered")
    return _within(data, limit)


def _inflated(data: bytes, limit: int) -> bytes:
    # gzip or zlib by its header; else the bare stream that some servers send as "deflate".
    for window in (zlib.MAX_WBITS | 32, -zlib.MAX_WBITS):
        body, rest = b"", data
        try:
            for _ in range(1000):  # gzip allows members one after another
                stream = zlib.decompressobj(window)
                body = _within(body + stream.decompress(rest, limit + 1 - len(body)), limit)
                rest = stream.unused_data.lstrip(b"\0")
                if not stream.eof:
                    raise Unreadable("the compressed reply is cut short")
                if not rest:
                    return body
        except zlib.error:
            continue
    raise Unreadable("the reply cannot be decompressed")


def _within(data: bytes, limit: int) -> bytes:
    if len(data) > limit:
        raise Unreadable(_TOO_LARGE)
    return data
