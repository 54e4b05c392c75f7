"""The placeholders in a kind's settings: `{url}`, `{body}`, `{ticket}` and `${ENV_NAME}`."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from retryledger.domain.errors import InvalidInput

_PLACEHOLDER = re.compile(r"\$\{([A-Za-z_][A-Za-z0-9_]*)\}|\{(url|body|ticket)\}")


def fill(template: Any, values: Mapping[str, str], escape: Callable[[str], str] = str) -> Any:
    """Fill every string in `template`, in one pass: what a caller sent is never expanded."""
    if isinstance(template, str):
        return _PLACEHOLDER.sub(
            lambda found: environment(found[1]) if found[1] else escape(values.get(found[2], "")),
            template,
        )
    if isinstance(template, Mapping):
        return {name: fill(value, values, escape) for name, value in template.items()}
    if isinstance(template, list | tuple):
        return [fill(value, values, escape) for value in template]
    return template


def environment(name: str) -> str:
    value = os.environ.get(name, "").strip()  # secrets read from files often end in a newline
    if not value:
        raise InvalidInput(f"the environment variable {name} is not set")
    return value


def variables(template: Any) -> set[str]:
    return {found[1] for found in _placeholders(template) if found[1]}


def fields(template: Any) -> set[str]:
    return {found[2] for found in _placeholders(template) if found[2]}


def _placeholders(template: Any) -> Iterator[re.Match[str]]:
    if isinstance(template, str):
        yield from _PLACEHOLDER.finditer(template)
    elif isinstance(template, Mapping | list | tuple):
        for value in template.values() if isinstance(template, Mapping) else template:
            yield from _placeholders(value)
