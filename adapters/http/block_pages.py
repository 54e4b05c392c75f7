"""Recognising a page that stands in for the content: a challenge, a captcha or a login wall."""

import re

import httpx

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


def block_page(response: httpx.Response) -> str | None:
    """What sort of wall the reply is, if it is one."""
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
