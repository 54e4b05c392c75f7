"""The feeds in an OPML subscription list.

Feed readers often export ampersands, quotes and HTML unescaped, and an XML parser would refuse the
whole file. So each outline is read by itself, and one that is broken costs only itself.
"""

import html
import re
from collections.abc import Iterator

from retryledger.domain.errors import InvalidInput

_COMMENT = r"<!--[\s\S]*?-->"
_ROOT = re.compile(r"<([A-Za-z][\w:.-]*)")
_PIECE = re.compile(
    rf"{_COMMENT}|(?P<end></outline)"
    r"|(?P<start><outline\b.*?)(?=</?outline\b|</body|</opml|(?<=>)\s*<!--|\Z)",
    re.IGNORECASE | re.DOTALL,
)
_ATTRIBUTE = re.compile(r"""(?<![\w:.-])([\w:.-]+)\s*=\s*(["'])(.*?)\2""", re.DOTALL)
_ENTITY = re.compile(r"&(?:amp|lt|gt|quot|apos|#[0-9]{1,7}|#x[0-9A-Fa-f]{1,6});")
_FEED_TYPES = ("rss", "atom")
_LINK_TYPES = ("link", "include")  # these lead to pages or to other lists
# What OPML itself says of a feed. Any other attribute is offered as a field of the job.
_DESCRIPTIVE = frozenset({
    *("text", "title", "type", "xmlurl", "htmlurl", "url", "description", "language", "version"),
    *("category", "created", "iscomment", "isbreakpoint"),
})  # fmt: skip


def read_opml(text: str, name: str) -> Iterator[tuple[int, dict[str, str] | str]]:
    """Each feed's line, with its fields or why it has none."""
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
            counted_to, values = piece.start(), _attributes(tag)
            commented.append(values.get("iscomment", "").lower() == "true")
            if not any(commented) and (feed := _feed(tag, values)):
                yield line, feed
            if tag.rstrip().endswith("/>"):
                commented.pop()
    if not re.search("(?i)</opml", text):
        yield text.rstrip().count("\n") + 1, "the file is cut short: it has no </opml>"


def _attributes(tag: str) -> dict[str, str]:
    return {
        name.lower(): _ENTITY.sub(lambda entity: html.unescape(entity[0]), value).strip()
        for name, _, value in _ATTRIBUTE.findall(tag)
    }


def _feed(tag: str, values: dict[str, str]) -> dict[str, str] | str | None:
    """None for a folder, or anything else that is not meant to be a feed."""
    kind = values.get("type", "").lower()
    if kind == "source":
        return None
    if url := values.get("xmlurl") or (kind not in _LINK_TYPES and values.get("url")):
        return {name: values[name] for name in values if name not in _DESCRIPTIVE} | {"url": url}
    meant = kind in _FEED_TYPES or ("htmlurl" in values and kind not in _LINK_TYPES)
    return (
        "the outline has no xmlUrl that can be read" if meant or "xmlurl" in tag.lower() else None
    )
