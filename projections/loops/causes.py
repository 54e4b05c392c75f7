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
    r"too many requests|rate.?limit(?!er)|flood",
    "send less often than the server's rate limit allows",
    (429,),
)
_NO_VALUE = Cause(
    r"[/=](undefined|null|None|NaN)([/?&]|$)",
    "mend the caller, which builds this URL from a value that is missing",
    pattern=Pattern.MISSING_ROUTE,
    lasts=True,
)
_CAUSES = (
    Cause(
        r"webhook is active",
        "delete the webhook or stop polling: one token cannot have both",
        pattern=Pattern.COMPETING_POLLERS,
    ),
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
        "add the route, or point the caller at one that exists",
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
        r"|no such host|lookup \S+ on|unknown.?host|nodename nor|(not|to).resolve",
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
        r"(cannot|n't|unable to|could not|failed to|error) (connect|reach|dial|establish)"
        r"|could not be established|bad gateway",
        "restore the service, or the way to it: it cannot be reached",
        (502,),
    ),
)


def cause_of(rows: Rows) -> Cause | None:
    if re.search(_NO_VALUE.words, rows.first.url):
        return _NO_VALUE
    status, words = rows.commonest("status"), rows.commonest("cause") or ""
    for cause in _CAUSES:
        if status in cause.statuses or (words and re.search(cause.words, words, re.IGNORECASE)):
            return cause
    polls = status == 409 and re.search(r"(?i)updates|poll", rows.first.url + words)
    return _POLLERS if polls else None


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
