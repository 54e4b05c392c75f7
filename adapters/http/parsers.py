"""The checks behind a kind's `parse` setting. Each raises if the body does not parse."""

import asyncio
import json
import re
from collections.abc import Awaitable, Callable
from pathlib import Path

import httpx

from retryledger.adapters.config.hooks import call, load_hook
from retryledger.adapters.config.kinds import Hook
from retryledger.adapters.payloads import legacy_codec

Check = Callable[[httpx.Response], Awaitable[None]]

_DECLARES_ENCODING = re.compile(
    rb"\xef\xbb\xbf|\xff\xfe|\xfe\xff|<\?xml[^>]{0,200}encoding\s*=\s*.([\w.:-]*)"
)


def parser(parse: Hook, code_dir: Path | None) -> Check:
    built_in = {"json": _json, "xml": _xml}.get(parse) if isinstance(parse, str) else None
    if built_in is None:
        hook = load_hook(parse, code_dir)
        return lambda response: call(hook, response.content)
    # Parsing takes several times a body's size, and threads would not make it faster.
    one_at_a_time = asyncio.Lock()

    async def check(response: httpx.Response) -> None:
        async with one_at_a_time:
            await asyncio.to_thread(built_in, response)

    return check


def _json(response: httpx.Response) -> None:
    json.loads(response.content)


def _xml(response: httpx.Response) -> None:
    from lxml import etree  # slow to import, and few kinds need it

    # A document that declares its encoding is believed before the server's header.
    document, encoding = response.content, None
    declared = _DECLARES_ENCODING.match(document)
    label = (declared[1] or b"").decode() if declared else response.charset_encoding
    if codec := legacy_codec(label or ""):
        document, encoding = document.decode(codec, "replace").encode(), "utf-8"
    elif label and not declared:
        document, encoding = response.text.encode(), "utf-8"
    try:
        etree.fromstring(document, etree.XMLParser(encoding=encoding, resolve_entities=False))
    except etree.XMLSyntaxError as error:  # its message quotes the document
        line, column = error.position
        raise ValueError(f"not well-formed XML, at line {line}, column {column}") from None
