"""Stored values as a person would say them."""

import re
import unicodedata
from contextlib import suppress
from http import HTTPStatus
from urllib.parse import unquote

from retryledger.domain.outcomes import Outcome

_WORDS: dict[str, str] = {
    Outcome.OK: "succeeded",
    Outcome.DEGRADED: "succeeded with warnings",
    Outcome.PENDING: "accepted, and not yet done",
    Outcome.UNKNOWN: "not known",
    Outcome.TIMEOUT: "timed out",
    Outcome.CONNECTION: "the connection failed",
    Outcome.HTTP_429: "rate limited",
    Outcome.HTTP_5XX: "server error",
    Outcome.HTTP_4XX: "request refused",
    Outcome.PARSING: "the reply could not be parsed",
    Outcome.BLOCKED: "blocked by bot protection",
    Outcome.AUTHENTICATION: "not authorised",
    Outcome.UNEXPECTED: "unexpected result",
    Outcome.REMOTE_FAILED: "the server reported that the work failed",
    Outcome.CLAIM_EXPIRED: "no reply was stored, as when a worker dies",
}
_TOLD_BY_STATUS = {Outcome.OK, Outcome.HTTP_429, Outcome.HTTP_5XX, Outcome.HTTP_4XX}
_STARTS_WITH_OUTCOME = re.compile(rf"^(?:{'|'.join(Outcome)}) (was|is) ")

_ENCODED = re.compile(r"(?:%[89A-F][0-9A-F])+")
_PUNYCODE = re.compile(r"(?<![^/.@])xn--[a-z0-9-]+")
_BLANK_LETTERS = "\u034f\u115f\u1160\u17b4\u17b5\u2800\u3164\uffa0\ufffd"


def cause(outcome: str, status: int | None) -> str:
    """Such as "503 Service Unavailable", or "timed out"."""
    words = _WORDS.get(outcome, outcome)
    if status:
        with suppress(ValueError):
            line = f"{status} {HTTPStatus(status).phrase}"
            return line if outcome in _TOLD_BY_STATUS else f"{line}: {words}"
    return f"{status}: {words}" if status else words


def plainly(reason: str) -> str:
    """A job's reason, for a place where the cause that it begins with has just been said."""
    return _STARTS_WITH_OUTCOME.sub(r"that \1 ", reason)


def readable(url: str) -> str:
    """The URL with its non-Latin letters shown, as in a browser's address bar.

    Whatever could disguise one URL as another stays encoded: spaces, invisible characters, copies
    of ASCII punctuation, and a host label that mixes Latin letters with another script.
    """
    found = re.match(r"(?:[^/]*//)?[^/]*", url)
    origin = found[0] if found else ""
    return _ENCODED.sub(_letters, _PUNYCODE.sub(_label, origin) + url[len(origin) :])


def _letters(found: re.Match[str]) -> str:
    text = unquote(found[0])
    return text if all(map(_is_visible, text)) else found[0]


def _is_visible(character: str) -> bool:
    category = unicodedata.category(character)
    if category[0] in "PS" and unicodedata.normalize("NFKC", character).isascii():
        return False
    return character not in _BLANK_LETTERS and (category[0] in "LMNP" or category == "So")


def _label(found: re.Match[str]) -> str:
    try:
        text = found[0].encode().decode("idna")
    except UnicodeError:
        return found[0]
    latin = {unicodedata.name(c, "").startswith("LATIN") for c in text if c.isalpha()}
    return text if len(latin) == 1 and all(map(_is_visible, text)) else found[0]
