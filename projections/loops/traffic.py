"""What a URL or a User-Agent says about a request. None of it decides a verdict alone."""

import re

import polars as pl

from retryledger.projections.loops.frames import FAILED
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
_CACHE_BUSTER = r"([?&])(_|_?t|_?ts|_?dc|timestamp|time|cb|nocache|r|rnd|rand|random)=[\w.%~-]{6,}"


def is_asset(row: Submission) -> bool:
    return row.method in ("GET", None) and is_url(row.url) and bool(re.search(ASSET, row.url))


def is_shared_endpoint(url: str) -> bool:
    """Whether the URL is of a well-known kind where the body says what the work is."""
    return bool(_SHARED.search(url))


def names_a_page(url: str) -> bool:
    """Whether the query holds another URL, which is then the work that is asked for."""
    return bool(_NAMES_A_PAGE.search(url))


def names_a_record(url: str) -> bool:
    """Whether the path holds an id, or there is a query, so that the URL says what the work is."""
    return bool(_NAMES_A_RECORD.search(re.sub(r"^\w+://[^/?]*", "", url)))


def is_program(row: Submission, agent: str | None) -> bool:
    """Whether the request is known not to have been made by hand."""
    if not is_url(row.url) or row.work or row.attempt or row.wait is not None:
        return True
    if agent:
        return not re.search(BY_HAND, agent) or bool(_ROBOT.search(agent))
    # With a whole URL and no address, this is a client's own log of what it sent.
    return row.client is None and not row.url.startswith("/")


def without_cache_busters(frame: pl.DataFrame, fewest: int) -> pl.DataFrame:
    """Take URLs that keep failing, and differ only in a timestamp or a nonce, as one job."""

    def plain(urls: pl.DataFrame) -> pl.DataFrame:
        text = pl.col("url").cast(pl.String)
        return urls.filter(text.str.contains(_CACHE_BUSTER)).with_columns(
            plain=text.str.replace_all(_CACHE_BUSTER, "${1}${2}=*")
        )

    failing = frame.lazy().filter(FAILED, pl.col("work").is_null()).select("url").unique()
    common = plain(failing.collect()).filter(pl.len().over("plain") >= fewest)["plain"].unique()
    if common.is_empty():
        return frame
    names = plain(frame.select("url").unique()).filter(pl.col("plain").is_in(common.implode()))
    renamed = (
        frame.select("url")
        .join(names.cast(pl.Categorical), "url", "left", maintain_order="left")
        .get_column("plain")
    )
    return frame.with_columns(pl.coalesce(renamed, name).alias(name) for name in ("job", "url"))
