"""What went wrong by the log's own account, and what would mend that."""

import re
from collections.abc import Collection
from typing import NamedTuple

from retryledger.domain.replies import REDIRECTS
from retryledger.projections.loops.rows import Rows
from retryledger.projections.loops.verdicts import Pattern


class Cause(NamedTuple):
    words: str
    mend: str
    statuses: Collection[int] = ()
    pattern: Pattern = Pattern.FAILING_SCHEDULE
    """What the loop is called if its failures do not cause the next try."""
    lasts: bool = False
    """No wait cures it."""


_POLLERS = Cause(
    r"other (getUpdates|long poll)|conflict.{0,30}replaced"
    r"|(another|other|second) (bot )?(poller|instance)|only one (bot )?instance",
    "stop the second poller: run one process for each token",
    pattern=Pattern.COMPETING_POLLERS,
)
_RATE_LIMIT = Cause(
    r"too many requests|(?<![/-])rate.?limit(?!er)|flood|ip.?ban",
    "send less often than the server's rate limit allows",
    (429,),
)
_NO_VALUE = Cause(
    r"[/=](undefined|null|None|NaN)([/?&]|$)",
    "mend the caller, which builds this URL from a value that is missing",
    pattern=Pattern.MISSING_ROUTE,
    lasts=True,
)
_WEBHOOK = Cause(
    r"webhook is active",
    "delete the webhook or stop polling: one token cannot have both",
    pattern=Pattern.COMPETING_POLLERS,
)
# The first that fits wins. Later words are vaguer, and often only wrap an earlier cause.
_CAUSES = (
    _WEBHOOK,
    _POLLERS,
    Cause(
        r"too.?many.?redirects|redirect loop|exceeded \d+ redirects",
        "mend the redirect, which leads back to where it came from",
        REDIRECTS,
        Pattern.REDIRECT_LOOP,
    ),
    Cause(
        r"insufficient.(quota|credit|balance|funds)|exceeded your current quota|credit balance",
        "raise the quota or add credit",
        (402,),
        lasts=True,
    ),
    _RATE_LIMIT,
    Cause(
        r"unauthori[sz]ed|unauthenticated|forbidden|access.(denied|refused)|NOAUTH|WRONGPASS"
        r"|(invalid|expired|incorrect|bad|wrong|missing|improper).{0,12}"
        r"(token|key|credential|password|grant|session|otp)"
        r"|(token|key|session|jwt).{0,12}(expired|invalid|revoked)|(auth\w*|login).(fail|error)",
        "mend the credentials, or give them the rights that they lack",
        (401, 403, 407),
        Pattern.BAD_CREDENTIALS,
        lasts=True,
    ),
    Cause(
        r"\b404 (page )?not found",
        "add the route, file or record that is missing, or correct the caller's URL",
        (404, 405, 410, 501),
        Pattern.MISSING_ROUTE,
        lasts=True,
    ),
    Cause(
        r"bad request",
        "mend the request, which the server refuses as it is",
        (400, 413, 415, 422),
        lasts=True,
    ),
    Cause(
        r"ENOTFOUND|EAI_AGAIN|getaddrinfo|name resolution|NameResolution|name or service not known"
        r"|no such host|lookup [\w.-]+( on|:)|unknown.?host|nodename nor|no address associated"
        r"|does not resolve|(not|to) resolve (host|address|'?[\w-]+\.\w)",
        "correct the host's name, or restore DNS: the name does not resolve",
    ),
    Cause(r"certificate|x509", "mend the server's certificate, or the client's trust in it"),
    Cause(
        r"refused|connect call failed|拒绝|отверг|recusad|refusée|verweigert|rechazad",
        "start the service or correct its address: nothing is listening there",
    ),
    Cause(
        r"(network|host) (is )?(unreachable|down)|no route to host|E(NET|HOST)UNREACH",
        "restore the network path to the host",
    ),
    Cause(
        r"already (in use|used)|EADDRINUSE",
        "stop the other process that holds this port or name, or choose another",
    ),
    Cause(
        r"(cannot|n't|unable to|could not|failed to|error) (connect|reach|dial|establish)"
        r"|could not be established|bad gateway|connect(ion)? ?(error(?!=)|fail|time)",
        "restore the service, or the way to it: it cannot be reached",
        (502,),
    ),
    Cause(
        r"ENOENT|no such file|file.{0,80}(not found|does not exist)",
        "create the missing file, or correct its path",
    ),
    Cause(
        r"has no attribute|is not (defined|a function)|cannot read propert|NullPointer",
        "mend the bug in the program that this error shows",
    ),
    Cause(
        r"timed.?out|time-?out(?!s| ?[=:] ?\d)|deadline exceeded|超时",
        "find why no answer comes in time, or allow it longer",
        (408, 504),
    ),
    Cause(
        r"(connection|socket|stream|\bws)\b.{0,30}\b(reset|lost|closed|aborted|terminated|broken)"
        r"|lost connection|\bdisconnected|hang up|broken pipe|ECONNRESET|EPIPE",
        "find what ends the connection: the service, a proxy or the network",
    ),
    Cause(
        r"internal server error|service unavailable", "mend what makes the server fail", (500, 503)
    ),
)


UNKNOWN = Cause("", "mend what makes each call fail")


def cause_of(rows: Rows) -> Cause | None:
    if re.search(_NO_VALUE.words, rows.first.url):
        return _NO_VALUE
    status = rows.commonest("status")
    words = rows.commonest("cause") or rows.commonest("message") or ""
    if status == 409 and re.search(r"(?i)updates|poll", rows.first.url + words):
        return _WEBHOOK if re.search(_WEBHOOK.words, words) else _POLLERS
    for cause in _CAUSES:
        if status in cause.statuses or (words and re.search(cause.words, words, re.IGNORECASE)):
            return cause
    return None


def named_in(*sentences: str) -> re.Match[str] | None:
    """The words by which any of these sentences names a known cause. The most specific wins."""
    found = (re.search(it.words, text, re.IGNORECASE) for it in _CAUSES for text in sentences)
    return next(filter(None, found), None)


def mend(rows: Rows) -> str | None:
    cause = cause_of(rows)
    return cause.mend if cause else None


def rate_limited(rows: Rows) -> bool:
    return cause_of(rows) is _RATE_LIMIT


def pollers_compete(rows: Rows) -> bool:
    cause = cause_of(rows)
    return cause is not None and cause.pattern == Pattern.COMPETING_POLLERS
