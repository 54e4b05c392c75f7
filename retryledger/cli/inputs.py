"""From the command line's text to the library's arguments."""

from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from retryledger.adapters.config.settings import load_config
from retryledger.domain.errors import InvalidInput
from retryledger.domain.time import after, seconds
from retryledger.ledger import Ledger
from retryledger.services.lookup import Select, Target


def existing(db: str, config: Path | None) -> Ledger:
    """For commands that have nothing to do with a new ledger: a typo must not create one."""
    return Ledger(db, config=load_config(config), create=False)


def target(text: str, kind: str | None, key: str | None) -> Target:
    return Select(url=text, kind=kind, key=key) if kind or key else text


def moment(text: str | None, *, ages: bool = True) -> datetime | None:
    if text is None:
        return None
    try:
        found = datetime.fromisoformat(text.strip().upper().removesuffix(" UTC"))
        return found.astimezone(UTC) if found.tzinfo else found.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        pass
    if not ages:
        raise InvalidInput(f"{text!r} is not a time; write one such as 2026-03-14T09:30:00Z")
    # A bare number could be an age, a year or Unix seconds.
    if not text.strip().replace(".", "").isdecimal():
        with suppress(InvalidInput):
            return after(datetime.now(UTC), -seconds(text.removesuffix("ago")))
    raise InvalidInput(f"{text!r} is not a time; write 2026-03-14T09:30:00Z, or an age like 24h")
