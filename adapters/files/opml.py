"""The feeds in an OPML subscription list."""

import re
from html.parser import HTMLParser
from typing import NamedTuple

from retryledger.domain.errors import InvalidInput

# Exporters often leave & unescaped, and an HTML parser would read `&region=` as `®ion=`.
_BARE_AMPERSAND = re.compile(r"&(?!(?:amp|lt|gt|quot|apos|#[0-9]+|#x[0-9A-Fa-f]+);)")
_FEED_TYPES = ("rss", "atom")
_LINK_TYPES = ("link", "include", "source")  # these lead to pages or to other lists


class Outline(NamedTuple):
    line: int
    url: str | None
    problem: str = ""
    """Why there is no URL."""


def read_opml(text: str, name: str) -> list[Outline]:
    """Real exports are often not well-formed XML, so a forgiving parser reads them."""
    if "<!ENTITY" in text:
        raise InvalidInput(f"{name} declares XML entities, which are not read")
    parser = _Outlines()
    parser.feed(_BARE_AMPERSAND.sub("&amp;", text))
    parser.close()
    if parser.root != "opml":
        raise InvalidInput(f"{name} is XML, but not OPML")
    if not parser.ended:
        last = text.rstrip().count("\n") + 1
        parser.found.append(Outline(last, None, "the file is cut short: it has no </opml>"))
    return parser.found


class _Outlines(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.found: list[Outline] = []
        self.root: str | None = None
        self.ended = False
        self._commented: list[bool] = []  # for each outline that is open

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.root = self.root or tag
        if tag != "outline":
            return
        values = {key: (value or "").strip() for key, value in attrs}
        kind = values.get("type", "").lower()
        self._commented.append(values.get("iscomment", "").lower() == "true")
        if any(self._commented) or kind == "source":
            return
        line = self.getpos()[0]
        if url := values.get("xmlurl") or (kind not in _LINK_TYPES and values.get("url")):
            self.found.append(Outline(line, url))
        elif "xmlurl" in (self.get_starttag_text() or "").lower() or kind in _FEED_TYPES:
            self.found.append(Outline(line, None, "the outline has no xmlUrl that can be read"))
        elif "htmlurl" in values and kind not in _LINK_TYPES:
            self.found.append(Outline(line, None, "the outline has no xmlUrl"))

    def handle_endtag(self, tag: str) -> None:
        self.ended |= tag == "opml"
        if tag == "outline" and self._commented:
            self._commented.pop()

    def handle_data(self, data: str) -> None:
        if "xmlurl=" in data.lower():
            problem = "a stray quote or > ends the outline before its xmlUrl"
            self.found.append(Outline(self.getpos()[0], None, problem))
