"""The feeds in an OPML subscription list."""

import re
from collections.abc import Iterator
from html.parser import HTMLParser

from retryledger.domain.errors import InvalidInput

# Exporters often leave & unescaped, and an HTML parser would read `&region=` as `®ion=`.
_BARE_AMPERSAND = re.compile(r"&(?!(?:amp|lt|gt|quot|apos|#[0-9]+|#x[0-9A-Fa-f]+);)")
_COMMENT = r"<!--[\s\S]*?-->"
_ROOT = re.compile(r"<([A-Za-z][\w:.-]*)")
_PIECE = re.compile(
    rf"{_COMMENT}|(?P<end></outline)"
    r"|(?P<start><outline\b.*?)(?=</?outline\b|</body|</opml|(?<=>)\s*<!--|\Z)",
    re.IGNORECASE | re.DOTALL,
)
_FEED_TYPES = ("rss", "atom")
_LINK_TYPES = ("link", "include", "source")  # these lead to pages or to other lists
# What OPML itself says of a feed. Any other attribute is offered as a field of the job.
_DESCRIPTIVE = frozenset({
    *("text", "title", "type", "xmlurl", "htmlurl", "url", "description", "language", "version"),
    *("category", "created", "iscomment", "isbreakpoint"),
})  # fmt: skip


def read_opml(text: str, name: str) -> Iterator[tuple[int, dict[str, str] | str]]:
    """Each feed's line, with its fields or why it has none.

    Real exports are often not well-formed XML, so a forgiving parser reads them. It is given
    one outline at a time, so that an open quote or tag in one cannot swallow the rest.
    """
    if "<!ENTITY" in text:
        raise InvalidInput(f"{name} declares XML entities, which are not read")
    root = _ROOT.search(re.sub(_COMMENT, "", text))
    if not root or root[1].lower() != "opml":
        raise InvalidInput(f"{name} is XML, but not OPML")
    commented: list[bool] = []  # for each outline that is open
    line, counted_to = 1, 0
    for piece in _PIECE.finditer(text):
        if piece["end"]:
            del commented[-1:]
        elif tag := piece["start"]:
            line += text.count("\n", counted_to, piece.start())
            counted_to, values = piece.start(), _Attributes(tag).values
            commented.append(values.get("iscomment", "").lower() == "true")
            if not any(commented) and (outline := _outline(tag, values)):
                yield line, outline
            if tag.rstrip().endswith("/>"):
                commented.pop()
    if not re.search("(?i)</opml", text):
        yield text.rstrip().count("\n") + 1, "the file is cut short: it has no </opml>"


def _outline(tag: str, values: dict[str, str]) -> dict[str, str] | str | None:
    """None for a folder, or anything else that is not meant to be a feed."""
    kind = values.get("type", "").lower()
    if kind == "source":
        return None
    if url := values.get("xmlurl") or (kind not in _LINK_TYPES and values.get("url")):
        return {"url": url} | {name: values[name] for name in values if name not in _DESCRIPTIVE}
    if "xmlurl" in tag.lower() or kind in _FEED_TYPES:
        return "the outline has no xmlUrl that can be read"
    if "htmlurl" in values and kind not in _LINK_TYPES:
        return "the outline has no xmlUrl"
    return None


class _Attributes(HTMLParser):
    def __init__(self, tag: str) -> None:
        super().__init__()
        self.values: dict[str, str] = {}
        # Descriptions often hold HTML that was never escaped.
        inside = _BARE_AMPERSAND.sub("&amp;", tag[1:].rpartition(">")[0])
        self.feed(f"<{inside.replace('<', '&lt;').replace('>', '&gt;')}>")

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.values = {key: (value or "").strip() for key, value in attrs}
