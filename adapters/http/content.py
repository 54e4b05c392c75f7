"""Checks of what a reply holds: whether it parses, and whether it is a wall in place of a page."""

import asyncio
import json
import re
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING
from xml.parsers import expat

from retryledger.adapters.config.hooks import call, load_hook
from retryledger.adapters.config.kinds import Hook

if TYPE_CHECKING:
    from httpx import Response

Check = Callable[["Response"], Awaitable[None]]

_STATUSES_OF_WALLS = (200, 202, 403, 503)
_HEAD = 100_000
# A block page has little text. An article that happens to carry a captcha or a login box has more.
_MOST_WALL_TEXT = 1200

_HTML = re.compile(r"<!doctype\s+html|<html[\s>]|<head[\s>]|<body[\s>]")
_XML_DOCUMENT = re.compile(r"<(?:rss|feed|rdf:rdf|urlset|opml)[\s>]")
_TITLE = re.compile(r"<title[^<>]*>([^<]{0,300})")
_INVISIBLE = re.compile(r"<(script|style)\b.*?(?:</\1|\Z)|<[^<>]*>", re.S)

_CHALLENGE_TITLE = re.compile(
    "just a moment|attention required|checking your browser|access denied|are you a (?:robot|human)"
    "|security check|pardon our interruption|ddos-guard"
)
_CHALLENGE = re.compile("cf_chl_opt|cf-browser-verification|_incapsula_resource")
_CAPTCHA = re.compile("g-recaptcha|h-captcha|cf-turnstile|px-captcha|captcha-delivery")
_PASSWORD_BOX = re.compile(r"""<input[^<>]{0,500}type\s*=\s*["']?password""")


def parser(parse: Hook, code_dir: Path | None) -> Check:
    """The check behind a kind's `parse` setting. It raises if the body does not parse."""
    known: dict[str, Callable[[bytes], object]] = {"json": json.loads, "xml": _xml}
    built_in = known.get(parse) if isinstance(parse, str) else None
    if built_in is None:
        hook = load_hook(parse, code_dir)
        return lambda response: call(hook, response.content)
    # Parsing takes several times a body's size, and threads would not make it faster.
    one_at_a_time = asyncio.Lock()

    async def check(response: "Response") -> None:
        async with one_at_a_time:
            await asyncio.to_thread(built_in, response.content)

    return check


def _xml(document: bytes) -> None:
    """Given text, expat ignores the declared encoding, and it could read few of those anyway."""
    from retryledger.adapters.text import text_of  # slow to import, and few kinds need it

    expat.ParserCreate(namespace_separator=" ").Parse(text_of(document), True)


def block_page(response: "Response") -> str | None:
    """What sort of wall the reply is, if it is one."""
    if response.status_code not in _STATUSES_OF_WALLS:
        return None
    if response.headers.get("cf-mitigated") == "challenge":
        return "a challenge page"
    page = response.content[:_HEAD].decode("latin-1").lower()
    start = page[:2000].lstrip("\xef\xbb\xbf \t\r\n")
    if not start.startswith("<") or _XML_DOCUMENT.search(start) or not _HTML.search(start):
        return None
    if len(" ".join(_INVISIBLE.sub(" ", page).split())) > _MOST_WALL_TEXT:
        return None
    title = _TITLE.search(page)
    if _CAPTCHA.search(page):
        return "a captcha"
    if _CHALLENGE.search(page) or (title and _CHALLENGE_TITLE.search(title[1])):
        return "a challenge page"
    return "a login wall" if _PASSWORD_BOX.search(page) else None
