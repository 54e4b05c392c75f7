"""The one masker: it hides the secrets in a URL, a header or any text."""

import json
import re
from functools import lru_cache
from urllib.parse import unquote_plus

from retryledger.domain.urls import digest

MASK = "***"
UNKEYED = b""

_PASSWORD = re.compile(r"(?<=://)(?:([^/?#:\s]*):([^/?#\s]*)|([^/?#:\s]+))@")
_PARAMETER = re.compile(r"(?<=[?&;#])([^=&;?#\s]{1,100})=")
_VALUE_END = re.compile(r"[&#\s]")
# Slack, Discord and Telegram. Other tokens in a path cannot be told from ids.
_TOKEN_IN_PATH = re.compile(
    r"/services/T\w+/B\w+/(\w{16,})|/api/webhooks/\d+/([\w-]{16,})|/bot(\d+:[\w-]{16,})"
)
_MASKED = re.compile(r"\*\*\*[0-9a-f]{12}")
_ALREADY = re.compile(r"\*\*\*(?:[0-9a-f]{12})?")
_WORD = re.compile(r"\w+(?:[@.%+\\-]+\w+)*")
_SECRET_WORDS = frozenset(
    {"key", "sig", "auth", "pass", "pwd", "pw", "jwt", "otp", "hmac", "sid", "session", "bearer"}
)
_SECRET_PARTS = re.compile(
    "token|secret|passw|passphrase|signature|credential|authorization|sessi(?:on)?_?id"
    "|(?:api|app|access|auth|private|license|subscription)key|^code$|^appid$"
)
_URL_IN_TEXT = re.compile(r"(?:\b[A-Za-z][A-Za-z0-9+.-]{0,20}://|[/?])[^\s\"<>]+")


def mask(url: str, secret: bytes | None = UNKEYED) -> str:
    """Hide the secrets in a URL. Masking twice changes nothing.

    Each becomes `***`. Given a ledger's `secret`, a keyed digest of the whole URL follows, so that
    distinct URLs stay distinct, and yet nobody without the ledger can test a guess.
    """
    spans = _secret_spans(url)
    if not spans:
        return url
    stand_in = MASK
    if secret is not None:
        stand_in += digest(secret, url, length=12) if secret else digest(url, length=12)
    for start, end in reversed(spans):
        url = url[:start] + stand_in + url[end:]
    return url


def is_masked(url: str) -> bool:
    return _MASKED.search(url) is not None


def secrets_in(url: str) -> list[str]:
    return [url[start:end] for start, end in _secret_spans(url)]


def mask_text(text: str, secret: bytes | None = None) -> str:
    """Mask every URL quoted in a message."""
    return _URL_IN_TEXT.sub(lambda found: mask(found[0], secret), text)


def mask_header(name: str, value: str) -> str:
    return MASK if "cookie" in name.lower() or _is_secret(name) else mask_text(value)


def _secret_spans(url: str) -> list[tuple[int, int]]:
    if "@" not in url and "=" not in url and not _TOKEN_IN_PATH.search(url):
        return []
    # A user name with no password is usually a token.
    spans = [
        found.span(2 if found[2] else 3 if found[3] else 1) for found in _PASSWORD.finditer(url)
    ]
    spans += [found.span(found.lastindex or 0) for found in _TOKEN_IN_PATH.finditer(url)]
    end, hidden = 0, False
    for found in _PARAMETER.finditer(url):
        # A parameter may lie inside another's value, which is then scanned only once.
        outermost = found.end() > end
        if outermost:
            stop = _VALUE_END.search(url, found.end())
            end, hidden = stop.start() if stop else len(url), False
        if not hidden and (
            _is_secret(found[1]) or (outermost and _nests_secret(url[found.end() : end]))
        ):
            spans.append((found.end(), end))
            hidden = True
    kept: list[tuple[int, int]] = []
    for start, end in sorted(spans):
        if kept and start < kept[-1][1]:
            kept[-1] = (kept[-1][0], max(end, kept[-1][1]))
        elif end > start:
            kept.append((start, end))
    return [span for span in kept if not _ALREADY.fullmatch(url, *span)]


def _nests_secret(value: str) -> bool:
    """A percent-encoded URL inside a parameter can carry secrets of its own."""
    if "%" not in value:
        return False
    inner = unquote_plus(value)
    return inner != value and (
        _PASSWORD.search(inner) is not None or any(map(_is_secret, _PARAMETER.findall(inner)))
    )


@lru_cache(maxsize=4096)
def _is_secret(name: str) -> bool:
    name = unquote_plus(name)
    words = re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    return not _SECRET_WORDS.isdisjoint(words) or _SECRET_PARTS.search(name.lower()) is not None


def without_quotes(text: str, source: str, *, keep_plain: bool = False) -> str:
    """A message less the words that it shares with `source`, such as the reply that it is about.

    With `keep_plain`, only those go that look like a name, an address or a number.
    """
    source = source.casefold()

    def unquoted(found: re.Match[str]) -> str:
        word = found[0]
        plain = word.isalpha() and (word.islower() or (found.start() == 0 and word.istitle()))
        if len(word) < 3 or (keep_plain and plain):
            return word
        spellings = (word, json.dumps(word)[1:-1], *word.split("\\"))
        quoted = any(len(each) > 2 and each.casefold() in source for each in spellings)
        return "…" if quoted else word

    return re.sub("…(?: …)+", "…", _WORD.sub(unquoted, text[:2000]))
