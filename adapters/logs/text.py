"""Turning the bytes of a file into text."""

import codecs
from collections.abc import Iterable, Iterator

from charset_normalizer import from_bytes

from retryledger.domain.errors import InvalidInput

UTF_8 = "utf-8"
_SAMPLE_BYTES = 4 << 20
# Single-byte encodings cannot be told apart on mostly ASCII text, so only the commonest is listed.
_CANDIDATES = [
    *("utf_8", "cp1252"),
    *("utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"),
]


def guess_encoding(head: bytes) -> str:
    """The encoding of a file whose first bytes, as many as are at hand, are `head`."""
    if len(head) > _SAMPLE_BYTES:
        # A sample that ends inside a character would rule its encoding out.
        ends = range(_SAMPLE_BYTES, 0, -4)
        head = head[: next((end for end in ends if head[end - 2 : end].isascii()), len(head))]
    found = from_bytes(head, cp_isolation=_CANDIDATES, preemptive_behaviour=False).best()
    return known_encoding(found.encoding) if found and found.encoding != "ascii" else UTF_8


def known_encoding(name: str) -> str:
    """Python's own name for a text encoding."""
    try:
        b"\n\0\0\0".decode(name, "replace")
        return codecs.lookup(name).name
    except (LookupError, ValueError):
        raise InvalidInput(
            f"--encoding {name!r} is not a text encoding; use a name such as utf-8 or cp1251"
        ) from None


def as_utf8(chunks: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    """The same text in UTF-8. Bytes that mean nothing in `encoding` become U+FFFD."""
    decoder = codecs.getincrementaldecoder(encoding)("replace")
    for chunk in chunks:
        # Copying is the main cost of a large log, and nearly all of them are ASCII.
        unchanged = encoding == UTF_8 and chunk.isascii() and not decoder.getstate()[0]
        yield chunk if unchanged else decoder.decode(chunk).encode(errors="replace")
    yield decoder.decode(b"", final=True).encode(errors="replace")
