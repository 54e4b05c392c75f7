"""The one masker: it hides the secrets in a URL, a header or any text.

A secret is known by its shape, such as the prefix of a vendor's keys, or by its context: the name
that it is given, or the kind of path that it lies in. Words that explain an error are kept.
"""

import json
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from urllib.parse import unquote_plus

from retryledger.domain.urls import digest

MASK = "***"
UNKEYED = b""
"""In place of a ledger's secret, it gives the spelling that formats 1 and 2 stored, to look up."""
MAY_HOLD_SECRET = r"[@=]|[A-Za-z0-9_:.-]{16}|/hooks/catch/"
"""A URL in which this pattern finds nothing needs no masking. Polars can run it too."""

Span = tuple[int, int]

# A pattern stays text unless it is matched from a position, so that `re` compiles it on first use.
# Compiling them all would slow the start of every command.

# Shapes

_KEY = (
    r"(?a)(?<![A-Za-z0-9])(?:"
    r"(?:[sr]k[_-](?:live|test|proj|ant)|whsec|gh[pousr]|github_pat|shp(?:at|ss|ca))[_-][\w+=-]{8,}"
    r"|(?:sk|xox[a-z]|xapp|glpat|xkeysib)-(?=[\w-]{0,40}[0-9A-Z])[\w-]{12,}"
    r"|(?:hf|npm|gsk|r8)_[A-Za-z0-9]{30,}|(?:AKIA|ASIA)[A-Z0-9]{16}|AIza[\w-]{30,}"
    r"|(?:ya29|SG)\.[\w.-]{20,}|eyJ[\w-]{8,2000}\.[\w-]{2,}\.[\w-]*"
    r"|(?:bot)?[0-9]{8,10}:AA[\w-]{30,})"
    r"|(?<=PRIVATE KEY-----)(?!\*)[^-]{16,}"
)
# Long enough to be a token with no context. An id's prefix, as in `cus_`, does not count.
_LONG = r"(?a)(?<![A-Za-z0-9])(?![a-z]+[_-])[A-Za-z0-9][\w-]{31,}"
_TURN = r"(?=[a-z][A-Z]|[A-Z]{2}[a-z]|[A-Za-z][0-9]|[0-9][A-Za-z])"
_RUN = r"[A-Za-z0-9]{16,}"
_WORDS = r"[0-9]+|[A-Z]?[a-z]{2,23}(?:[A-Z][a-z]{1,23})*[0-9]?"
_UUID = r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
_MIXED = r"(?=.*[a-z][A-Z])(?=.*[A-Za-z][0-9]+[A-Za-z])[\w+/=.-]{20,}"
_PLAIN_WORD = r"[A-Za-z][a-z]{0,14}(?:[_-][a-z]{1,17}){0,3}|[A-Z_]{1,24}"
_ALREADY = re.compile(r"\*\*\*[0-9a-f]{0,12}")
_PRIVATE = (
    r"(?a)(?<![\w.+-])[\w.+-]{1,64}@[\w-]+(?:\.[\w-]+)+"  # an e-mail address
    r"|\b(?:[0-9][ -]?){12,18}[0-9]\b"  # a card number
    # Anything like a token, unless it begins a host's name.
    r"|(?<![\w+-])(?=[\w+-]*?(?:[0-9][A-Za-z]|[A-Za-z][0-9]))[\w+-]{20,}+=*(?!\.[\w-]+\.[a-z]{2})"
)

# Names

_SECRET_WORDS = frozenset(
    {"key", "sig", "auth", "pass", "pwd", "pw", "jwt", "otp", "hmac", "sid", "session", "bearer"}
    | {"pin", "cvv", "cvc", "assertion", "verifier"}
)
_SECRET_PARTS = (
    "token|secret|passw|passphrase|signature|credential|authorization|sessi(?:on)?_?id|samlresponse"
    "|(?:api|app|access|auth|private|license|subscription)key|(?<!mon|don|tur|hoc|joc|hot)key$"
    "|^(?:(?:pass|access|auth|reset|login|verification|confirmation)[_-]?)?code$|^appid$"
)
_NAMES_A_THING = (
    r"(?i)(?:ids?|cursor|hash|sha[0-9]*|digest|etag|version|rev|ref|commit|after|before|from|to"
    r"|page|schema|name|file|path|url|uri|address|q|query|v)$"
)

# In a URL

_PASSWORD = r"(?<=://)(?:([^/?#:\s]*):([^/?#\s]*)|([^/?#:\s]+))@"
_PARAMETER = re.compile(r"(?<=[?&;#])([^=&;?#\s]{1,100})=")
_VALUE_END = re.compile(r"[&#\s]")
_ODD_HOOKS = (  # Slack, Discord, Telegram and Zapier, whose tokens may look like words
    r"/services/T\w+/B\w+/(\w{16,})|/api/(?:v\d+/)?webhooks/\d+/([\w-]{16,})|/bot(\d+:[\w-]{16,})"
    r"|/hooks/catch/\d+/(\w+)"
)
# Where the URL is itself the credential, so that even a UUID further on is a secret.
_CAPABILITY = (
    r"(?i)[/._-](?:(?:incoming|web)?hook(?:s|b2)?|(?:api|access)?(?:key|token)|secret|reset|verify"
    r"|confirm|invite|magic|activate|unsubscribe|ping|infura|alchemy)(?=[/._-])"
)
_TRIGGER = re.compile(
    r"(?i)/(?:triggers?|workflows|integrations?|callback|notify|push|heartbeat|auth)(?=/)"
)
_SEGMENT = re.compile(r"(?<=/)[^/;]{16,}")
_PATH = re.compile(r"(?:[^/?#]*//[^/?#]*)?([^?#]*)")

# In text

_URL_IN_TEXT = r"(?:\b[A-Za-z][A-Za-z0-9+.-]{0,20}://|[/?])[^\s\"<>]*[^\s\"<>'`),.;:\]}\\]"
_SURE = (
    "passw(?:or)?d|passphrase|passcode|pwd|secret|token|credentials?|authorization|cookie|signature"
    "|(?:api|app|access|account|auth|private|secret|license|signing|subscription)[ _-]?key|jwt|otp"
    r"|\bm?pin|_pin|(?<![a-z])(?:pass|pw)(?==)"
)
_NAMED = (
    rf"(?i)(?:(?P<sure>{_SURE})(?:s(?=\W{{1,5}}\[\W)|[12]|[_-]?(?:confirmation|value|base))?"
    r"|key|(?<![a-z])(?:auth|sig|sid|pass|hmac)|session(?:[_-]?id)?)"
    r"""(?:\\*["']?\]?[ \t]*(?P<sign>=>|[:=]|>(?=[^<]{1,200}</)"""
    r"""|(?<=["']),(?= *b?\\*["'](?![^,:]{1,60}["']:)))[ \t]*"""  # a pair, not JSON's next name
    r"|(?: (?:is|was|provided|given|used):?)? (?P<bare>))"
)
_VALUE = re.compile(
    r"""b?\\"(.*?)(?:\\"|$)|b?"((?:[^"\\]|\\.)*)|b?'((?:[^'\\]|\\.)*)|[\[{]([^\]}]*)"""
    r"""|([^\s,;&<"'\\)\]}]+)"""
)
_SCHEME = re.compile(  # a vendor's own is known by what follows it
    r"(?i)(?:bearer|basic|negotiate|ntlm|apikey|bot|token) +"
    r"|[a-z-]{2,20} +(?=[\w.+/-]{0,40}[0-9])(?=[\w.+/-]{16})"
)
_AFTER_SCHEME = r"(?i:\b(?:bearer|basic) +| -u +[^\s:]{1,64}:)([\w.~+/!@#$%-]{6,}+=*+)(?!\w)"
_IN_LOGIN = (  # also a URL whose slashes are escaped, or whose password is not
    r"/\\?/[\w.%-]{0,64}:(?![0-9]*[/\\?#,\"'])([^\s@]{1,200})@|\w:([^\s:@]{1,200})@(?:tcp|unix)\("
    r"""|, ?response="?([0-9a-f]{32,})"""
)
_PASSWORD_END = re.compile(
    r"""[\s"'<]|[,;&](?:[A-Z]\w+ )?[\w-]{1,40}=|[,;&)\]}\\]{1,4}(?:[\s"']|$)"""
)
# A link in a chain of errors, the name of an error, or that of a header.
_NAMES_WHY = re.compile(
    r"(?:[a-z]{1,6}|[a-z]*/[a-z/._-]+)[0-9]{0,3}: |(?:[A-Z][a-z]+){2,}(?![\w-])|X-[A-Za-z-]+(?!\w)"
)
_COOKIES = re.compile(r"""[^\s=;"']+=[^\s;"']*(?:; ?[^\s=;"']+=[^\s;"']*)*""")
_SAYS_WHY = (
    r"(?i)none|null|nil|true|false|undefined|\[?(?:filtered|redacted)\]?|required|missing|empty"
    r"|invalid|incorrect|wrong|expired|revoked|unknown|denied|failed|mismatch|unauthori[sz]ed"
    r"|forbidden|timeout|[\w.]*(?:error|exception)|eof|[0-9]{1,3}|\W*"
    r"|\W?(?:is|has|must|can't|cannot|does|this field) [\w ().,']+\W?"  # as a form's errors read
)
_WORD = r"\w+(?:[@.%+\\-]+\w+)*"
_KEY_OR_ID = r"[\w:./@-]+"  # however random it looks, its owner must be able to read it back
_is_one_word = re.compile(r"[\w.-]{0,14}").fullmatch  # shorter than any real key
_may_hold_secret = re.compile(MAY_HOLD_SECRET).search


def mask(url: str, secret: bytes | None = None) -> str:
    """Hide the secrets in a URL. Masking twice changes nothing.

    Each becomes `***`. Given a ledger's `secret`, a keyed digest of the whole URL follows, so that
    distinct URLs stay distinct, and yet nobody without the ledger can test a guess.
    """
    if not _may_hold_secret(url):
        return url
    return _hidden(url, _in_url(url, by_shape=secret != UNKEYED), secret)


def mask_text(text: str, secret: bytes | None = None) -> str:
    """Hide the secrets in a message, and in each URL that it quotes."""
    if _is_one_word(text):  # as most keys are
        return text
    text = re.sub(_URL_IN_TEXT, lambda found: mask(found[0], secret), text)
    tokens = () if re.fullmatch(_KEY_OR_ID, text) else _tokens(text)
    return _hidden(text, (*_in_text(text), *tokens), secret)


def mask_private(text: str) -> str:
    """For a reply that is shown to others: e-mail addresses, cards and long ids go too."""
    return re.sub(_PRIVATE, MASK, mask_text(text))


def mask_header(name: str, value: str) -> str:
    is_secret = "cookie" in name.lower() or _is_secret(name) or any(_tokens(value))
    return MASK if is_secret else mask_text(value)


def secrets_in(url: str) -> list[str]:
    if not _may_hold_secret(url):
        return []
    return [url[start:end] for start, end in _joined(url, _in_url(url))]


def is_masked(url: str) -> bool:
    if MASK not in url:
        return False
    bare = any(url[start:end] == MASK for start, end in _in_url(url))
    return bare or re.search(r"\*\*\*[0-9a-f]{12}|/\*\*\*(?:[/?]|$)", url) is not None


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

    return re.sub("…(?: …)+", "…", re.sub(_WORD, unquoted, text[:2000]))


def _hidden(text: str, spans: Iterable[Span], secret: bytes | None) -> str:
    if not (joined := _joined(text, spans)):
        return text
    stand_in = MASK
    if secret is not None:
        stand_in += digest(secret, text, length=12) if secret else digest(text, length=12)
    starts, ends = zip(*joined, strict=True)
    return stand_in.join(text[a:b] for a, b in zip((0, *ends), (*starts, None), strict=True))


def _joined(text: str, spans: Iterable[Span]) -> list[Span]:
    """In order and without overlaps, less those that are masked already."""
    kept: list[Span] = []
    for start, end in sorted(spans):
        if kept and start < kept[-1][1]:
            kept[-1] = (kept[-1][0], max(end, kept[-1][1]))
        elif end > start:
            kept.append((start, end))
    return [span for span in kept if not _ALREADY.fullmatch(text, *span)]


def _in_url(url: str, *, by_shape: bool = True) -> Iterator[Span]:
    for found in re.finditer(_PASSWORD, url) if "@" in url else ():
        # A user name with no password is usually a token.
        yield found.span(2 if found[2] else 3 if found[3] else 1)
    yield from (found.span(found.lastindex or 0) for found in re.finditer(_ODD_HOOKS, url))
    yield from _in_query(url, by_shape)
    if by_shape:
        yield from (found.span() for found in re.finditer(_KEY, url))
        yield from _tokens(url.partition("=")[0])  # a parameter's name says what its value is
        yield from _in_path(url)


def _tokens(text: str) -> Iterator[Span]:
    """Long runs that turn between cases and digits far more often than words do.

    Hashes, UUIDs and the ids that are made from them are hexadecimal, and stay.
    """
    for found in re.finditer(_LONG, text):
        run = found[0]
        mixed = run not in (run.lower(), run.upper()) and not re.search("(?i)[0-9a-f]{12}", run)
        if mixed and len(re.findall(_TURN, run)) >= len(run) / 4:
            yield found.span()


def _in_path(url: str) -> Iterator[Span]:
    path = _PATH.match(url)
    assert path  # every part of the pattern is optional
    start, end = path.span(1)
    if not _SEGMENT.search(url, start, end):
        return
    capability = re.search(_CAPABILITY, url[:end])
    if context := capability or _TRIGGER.search(url, start, end):
        for found in _SEGMENT.finditer(url, max(start, context.end()), end):
            if _is_random(found[0]) or (capability and re.search(_UUID, found[0])):
                yield found.span()


def _in_query(url: str, by_shape: bool) -> Iterator[Span]:
    end, hidden = 0, False
    for found in _PARAMETER.finditer(url):
        # A parameter may lie inside another's value, which is then scanned only once.
        outermost = found.end() > end
        if outermost:
            stop = _VALUE_END.search(url, found.end())
            end, hidden = stop.start() if stop else len(url), False
        value = url[found.end() : end] if outermost else ""
        if not hidden and (_is_secret(found[1]) or _looks_secret(found[1], value, by_shape)):
            yield found.end(), end
            hidden = True


def _looks_secret(name: str, value: str, by_shape: bool) -> bool:
    if "%" in value:  # a percent-encoded URL or JSON can carry secrets of its own
        value = unquote_plus(unquote_plus(value))
        if re.search(_PASSWORD, value) or any(map(_is_secret, _PARAMETER.findall(value))):
            return True
    if not by_shape or len(value) < 8:
        return False
    if value.startswith(("/", "http")):
        return any((*_in_path(value), *_in_text(value), *_tokens(value.partition("=")[0])))
    if re.search(r'[\s"]', value):
        return any(_in_text(value))
    return len(value) >= 32 and _is_random(value) and not re.search(_NAMES_A_THING, name)


def _in_text(text: str) -> Iterator[Span]:
    yield from (found.span() for found in re.finditer(_KEY, text))
    for found in re.finditer(_AFTER_SCHEME, text):
        if not re.fullmatch(_PLAIN_WORD, found[1].rstrip(".")):
            yield found.span(1)
    yield from (found.span(found.lastindex or 0) for found in re.finditer(_IN_LOGIN, text))
    done = 0
    for name in re.finditer(_NAMED, text):
        if name.start() >= done and (span := _named_value(text, name)):
            yield span
            done = span[1]


def _named_value(text: str, name: re.Match[str]) -> Span | None:
    """What follows a name such as `password`, unless it is words that say what went wrong."""
    sure, sign, start = (name["sure"] or "").lower(), name["sign"], name.end()
    if sure == "cookie" and sign and (cookies := _COOKIES.match(text, start)):
        return cookies.span()
    scheme = _SCHEME.match(text, start) if sure == "authorization" and sign else None
    found = _VALUE.match(text, scheme.end() if scheme else start)
    if found is None:
        return None
    group = found.lastindex or 0
    quoted, value = group < 5, found[group] if group < 5 else found[group].rstrip(".:")
    if MASK in value or re.fullmatch(_SAYS_WHY, value):
        return None
    if not sure:
        secret = bool(sign) and _is_random(value)
    elif not sign:
        secret = " " not in value and (_is_random(value) or _has_letters_and_digits(value))
    elif "pass" in sure and sign == "=" and not quoted:  # it may hold any sign but a space
        end = _PASSWORD_END.search(text, found.start() + 1)
        return found.start(), end.start() if end else len(text)
    elif quoted or scheme or sign != ":":
        secret = True
    elif value.startswith(("http://", "https://")) or (
        sure.startswith(("token", "signature", "cred")) and _NAMES_WHY.match(text, start)
    ):  # masked as a URL
        secret = False
    else:  # a word that begins a sentence is an explanation, and one that stands alone is not
        goes_on = re.compile(r"(?::|'t)? [A-Za-z0-9'\"(]+(?![\w-]*[:=])").match(text, found.end())
        secret = not (re.fullmatch(_PLAIN_WORD, value) and (goes_on or "pass" not in sure))
    return (found.start(group), found.start(group) + len(value)) if secret else None


def _is_random(value: str) -> bool:
    """Whether it looks made by a machine rather than of words."""
    mixed_case = value != value.lower()  # such a token may have dashes anywhere
    runs = re.findall(_RUN, re.sub("[-_]", "", value) if mixed_case and "-" in value else value)
    has_odd_run = any(not re.fullmatch(_WORDS, run) for run in runs)
    return has_odd_run or bool(re.fullmatch(_MIXED, value[:200]))


def _has_letters_and_digits(value: str) -> bool:
    return re.fullmatch(r"(?=.*[A-Za-z])(?=.*[0-9])[^/]{7,}", value[:200]) is not None


@lru_cache(maxsize=4096)
def _is_secret(name: str) -> bool:
    name = unquote_plus(name)
    words = re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    return not _SECRET_WORDS.isdisjoint(words) or re.search(_SECRET_PARTS, name.lower()) is not None
