"""Requests to an ASGI app with no socket in between."""

import asyncio
import html
import re
from unittest.mock import patch
from urllib.parse import urlencode

import httpx

from retryledger.web import dashboard, readings


def fetch(app, path="/", method="GET", peer="127.0.0.1", **options):
    async def ask():
        transport = httpx.ASGITransport(app, client=(peer, 50_000))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            return await client.request(method, path, **options)

    # On a busy machine a page would otherwise come without its slow parts.
    with patch.object(readings, "_PATIENCE", 60):
        return asyncio.run(ask())


def read(ledger, path="/", **query):
    reply = fetch(dashboard(ledger), f"{path}?{urlencode(query)}")
    assert reply.status_code == 200, reply.text
    return words(reply.text)


def words(markup):
    """What a reader sees of a page."""
    body = re.sub(r"<svg.*?</svg>", "", markup.partition("<main>")[2], flags=re.S)
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", body)).split())


def links(markup):
    return [html.unescape(href) for href in re.findall(r'<a [^>]*href="([^"]*)"', markup)]


def crawl(app, start="/"):
    """Every page that links lead to, by its address. Other time ranges are left out."""
    pages, waiting = {}, [httpx.URL("http://localhost").join(start)]
    while waiting:
        url = waiting.pop().copy_with(fragment=None)
        if str(url) not in pages:
            reply = fetch(app, url, follow_redirects=True)
            assert reply.status_code == 200, (url, reply.text)
            pages[str(url)] = reply.text
            waiting += map(
                reply.url.join, (link for link in links(reply.text) if "since=" not in link)
            )
    return pages
