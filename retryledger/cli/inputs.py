"""From the command line's text to the library's arguments."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from retryledger.adapters.config.settings import load_config
from retryledger.domain.time import read_moment
from retryledger.ledger import Ledger
from retryledger.services.lookup import One, Select, Target


def existing(db: str, config: Path | None) -> Ledger:
    """Open a ledger that has to exist already, so that a mistyped path does not create one."""
    return Ledger(db, config=load_config(config), create=False)


def target(text: str, kind: str | None, key: str | None) -> Target:
    return One.of(url=text, kind=kind, key=key)


def selection(urls: list[str] | None, every: bool, **filters: Any) -> list[Select]:
    """One URL can have many jobs, such as webhooks, and it takes --all to mean them all."""
    if states := filters.get("state"):
        filters["state"] = [state.lower() for state in states]
    filters |= {name: moment(filters.get(name)) for name in ("since", "until")}
    if urls and not every:
        return [One.of(url=url, **filters) for url in urls]
    return [Select.of(url=urls, **filters)]


def moment(text: str | None, *, ages: bool = True) -> datetime | None:
    return None if text is None else read_moment(text, datetime.now(UTC) if ages else None)
