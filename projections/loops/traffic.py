"""What a URL or a User-Agent says about a request. None of it decides a verdict alone."""

import re
from urllib.parse import unquote

from retryledger.projections.loops.thresholds import READS
from retryledger.projections.submission import Submission, is_url

# These patterns are written so that both Python and Polars can run them.
ASSET = (
    r"(?i)^[^?]*\.(ico|png|jpe?g|gif|svg|webp|avif|bmp|css|m?js|map|woff2?|ttf|otf|eot|webmanifest)"
    r"(\?|$)|/manifest\.json$|/\.well-known/appspecific/"
)
BY_HAND = (
    r"(?i)^(mozilla|opera|curl|postman|insomnia|httpie|thunder|bruno|apifox|okhttp|dart|dalvik)"
    r"|cfnetwork"
)
"""Browsers, phone apps and API consoles: a person may be behind each request."""

_ROBOT = re.compile(r"(?i)bot\b|spider|crawl|headless|monitor|uptime")
_SHARED = re.compile(
    r"(?i)(/(completions|embeddings|messages|responses|graphql|rpc|jsonrpc|api/(chat|generate)"
    r"|_bulk|_search|admin-ajax\.php)/?|:(stream)?(generate|embed)Content)(\?|$)"
)
_NAMES_A_PAGE = re.compile(r"(?i)[?&][^=&]+=https?(:|%3A)")
_NAMES_A_RECORD = re.compile(r"\?|/(?!v\d+(/|$))[^/]*\d")
_PROBE = re.compile(
    r"(?i)health|/(ping|(ready|live)(z|ness)?|metrics|up)/?(\?|$)"
    r"|probe|prometheus|uptime|heart.?beat|\bcron|\bscheduled (task|job)|periodic"
)


def is_asset(row: Submission) -> bool:
    return row.method in ("GET", None) and is_url(row.url) and bool(re.search(ASSET, row.url))


def serves_many_jobs(row: Submission) -> bool:
    """Whether it names a task, or a well-known endpoint where the body says what the work is."""
    return row.method not in READS and (not is_url(row.url) or bool(_SHARED.search(row.url)))


def is_probe(*words: str | None) -> bool:
    """Whether a URL, User-Agent or message is that of a check or task which a timer runs."""
    return any(_PROBE.search(each) for each in words if each)


def names_a_page(url: str) -> bool:
    """Whether the query holds another URL, which is then the work that is asked for."""
    return bool(_NAMES_A_PAGE.search(url))


def names_a_record(url: str) -> bool:
    """Whether the path holds an id, or there is a query, so that the URL says what the work is."""
    return bool(_NAMES_A_RECORD.search(re.sub(r"^\w+://[^/?]*", "", unquote(url))))


def is_program(row: Submission, agent: str | None) -> bool:
    """Whether the request is known not to have been made by hand."""
    if not is_url(row.url) or row.work:
        return True
    if agent:
        return not re.search(BY_HAND, agent) or bool(_ROBOT.search(agent))
    # With a whole URL and no address, this is a client's own log of what it sent.
    return row.client is None and not row.url.startswith("/")
