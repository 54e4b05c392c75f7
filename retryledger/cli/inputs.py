"""From the command line's text to the library's arguments."""

from datetime import UTC, datetime
from pathlib import Path

from retryledger.adapters.config.settings import load_config
from retryledger.domain.time import read_moment
from retryledger.ledger import Ledger
from retryledger.services.lookup import Select, Target


def existing(db: str, config: Path | None) -> Ledger:
    """Open a ledger that has to exist already, so that a mistyped path does not create one."""
    return Ledger(db, config=load_config(config), create=False)


def target(text: str, kind: str | None, key: str | None) -> Target:
    return Select(url=text, kind=kind, key=key) if kind or key else text


def moment(text: str | None, *, ages: bool = True) -> datetime | None:
    return None if text is None else read_moment(text, datetime.now(UTC) if ages else None)
