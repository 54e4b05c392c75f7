"""Bytes become text here, for every file that people hand us."""

import codecs
import os
from collections.abc import Iterable, Iterator

from charset_normalizer import from_bytes

from retryledger.domain.errors import InvalidInput

StrPath = str | os.PathLike[str]

UTF_8 = "utf-8"
# Single-byte encodings cannot be told apart on mostly ASCII text, so only the commonest is listed.
_CANDIDATES = [
    *("utf_8", "cp1252"),
    *("utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"),
]


def encoding_of(data: bytes, named: str | None = None) -> str:
    """Python's name for the encoding that the user `named`, or else for that of `data`."""
    if named is None:
        found = from_bytes(data, cp_isolation=_CANDIDATES, preemptive_behaviour=False).best()
        named = found.encoding if found and found.encoding != "ascii" else UTF_8
    try:
        b"\n\0\0\0".decode(named, "replace")  # base64 is a codec too, but not of text
        return codecs.lookup(named).name
    except (LookupError, ValueError):
        raise InvalidInput(f"--encoding {named!r} is not an encoding, such as cp1251") from None


def decoded(chunks: Iterable[bytes], encoding: str) -> Iterator[str]:
    """The text of a stream. A byte that `encoding` does not have becomes U+FFFD."""
    return codecs.iterdecode(chunks, encoding, "replace")


def text_of(data: bytes, encoding: str | None = None) -> str:
    """The text of a whole file, without its byte-order mark."""
    return "".join(decoded([data], encoding_of(data, encoding))).removeprefix("\ufeff")
