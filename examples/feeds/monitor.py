"""All the code that the feed monitor needs. retryledger.toml names these two functions."""

from io import BytesIO
from typing import Any
from urllib.parse import urljoin

import feedparser

from retryledger.handlers import Completion, Skip


def parse(body: bytes) -> Any:
    """Raising here makes the fetch a `parsing` failure."""
    feed = feedparser.parse(BytesIO(body))  # bare bytes could be taken for a file's name
    if not feed.entries and (feed.bozo or not feed.get("version")):
        raise ValueError(feed.get("bozo_exception", "this is not a feed"))
    return feed


def item_links(completion: Completion) -> list[str]:
    if completion.result is None:
        raise Skip("the feed was erased")
    entries = parse(completion.result.body).entries
    # A feed that has moved links from where it is now.
    return [
        urljoin(completion.result.url or "", entry.link) for entry in entries if "link" in entry
    ]
