"""Other people's text, made fit for a terminal, an event or a header."""

import re

from retryledger.domain.errors import InvalidInput
from retryledger.domain.masking import mask, mask_text
from retryledger.domain.urls import ID, normalise

TOKEN = r"^[!#$%&'*+.^_`|~0-9A-Za-z-]+$"
"""What HTTP allows as a method or a header's name."""

# Control codes, bidirectional overrides, line separators and lone surrogates.
_UNSAFE = r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"


def printable(text: str) -> str:
    """Spell out whatever a terminal would obey or a database would refuse."""
    if text.isprintable():
        return text
    return re.sub(_UNSAFE, lambda found: found[0].encode("unicode_escape").decode(), text)


def storable(text: str, limit: int = 300) -> str:
    """A message fit for an event, which can never be erased: masked, printable and short."""
    text = text and printable(mask_text(text[: limit * 20]))
    return text if len(text) <= limit else text[: limit - 1] + "…"


def shown_url(url: str, secret: bytes | None = None) -> str:
    """A URL as events hold it. `secret` is the ledger's own: see `mask`."""
    return printable(mask(normalise(url), secret))


def guarded_url(url: str, secret: bytes | None) -> str:
    """A guard's URL may be a route, whose braces normalising would encode."""
    return shown_url(url, secret).replace("%7Bid%7D", ID)


def shown_key(key: str, secret: bytes | None = None) -> str:
    """A job's key or ordering key as events hold it."""
    return printable(mask_text(key, secret))


def check_header(name: object, value: object) -> None:
    """Refuse a header that cannot be sent. No message quotes it, since it may be a credential."""
    if not (isinstance(name, str) and re.fullmatch(TOKEN, name)):
        raise InvalidInput("a header's name may hold only letters, digits and signs such as -")
    if not (isinstance(value, str) and re.fullmatch(r"[\t -~]*", value)):
        raise InvalidInput(f"the header {name} must be printable ASCII text on one line")
    if name.lower() in ("content-length", "transfer-encoding"):
        raise InvalidInput(f"the header {name} is worked out from the body; leave it out")


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
