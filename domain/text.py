"""Keeping other people's text harmless."""

import re

from retryledger.domain.masking import mask_text

# Control codes, bidirectional overrides, line separators and lone surrogates.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out whatever a terminal would obey or a database would refuse."""
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def storable(text: str, limit: int = 300) -> str:
    """A message fit for an event, which can never be erased: masked, printable and short."""
    text = text and printable(mask_text(text[: limit * 20]))
    return text if len(text) <= limit else text[: limit - 1] + "…"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
