"""Events as stored: a topic such as `claimed.v1`, and JSON.

To change an event's shape, add the step from its present version to UPGRADES. Its version
rises by itself, and stored events are upgraded as they are read, never rewritten.
"""

import json
from collections.abc import Callable
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_json

from retryledger.domain.errors import StoreError
from retryledger.domain.events import TYPES, Event

Upgrade = Callable[[dict[str, Any]], dict[str, Any]]

# For each type, the steps from version 1 onwards.
UPGRADES: dict[str, list[Upgrade]] = {}

_VERSION = {"version"}
_SAID_BY_PLACE = {"created": {"version", "job_id"}}


def dump_event(event: Event, *, placed: bool = False) -> tuple[str, bytes]:
    """The event's topic and data. If it is `placed`, what its place says is left out."""
    topic = f"{event.type}.v{len(UPGRADES.get(event.type, ())) + 1}"
    said = _SAID_BY_PLACE.get(event.type, _VERSION) if placed else None
    return topic, event.__pydantic_serializer__.to_json(event, exclude=said, exclude_defaults=True)


def load_event(topic: str, data: bytes, place: tuple[str, int] | None = None) -> Event:
    """`place` is the id of the event's stream and its version there."""
    name, _, number = topic.rpartition(".v")
    steps = UPGRADES.get(name, [])
    if name not in TYPES or not number.isdecimal() or not 1 <= int(number) <= len(steps) + 1:
        raise StoreError(f"the event {topic!r} is from a newer retryledger; upgrade to read it")
    if place and not data.startswith(b'{"version"'):
        job = b'"job_id":%b,' % to_json(place[0]) if name == "created" else b""
        data = b'{"version":%d,%b%b' % (place[1], job, data[1:])
    try:
        for step in steps[int(number) - 1 :]:
            data = json.dumps(step(json.loads(data))).encode()
        return TYPES[name].model_validate_json(data)
    except (ValidationError, json.JSONDecodeError) as error:
        raise StoreError(f"a stored {topic!r} event is damaged") from error
