"""The tags that are paused. A job that is asked for under one of them is paused at once."""

from datetime import datetime

from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.tables import HELD_TAGS
from retryledger.domain.time import to_micros


def held_among(session: Session, tags: list[str]) -> set[str]:
    rows = session.execute("SELECT tag FROM rl_held_tags WHERE tag = ANY(?)", tags) if tags else []
    return {tag for (tag,) in rows}


def held(session: Session) -> list[str]:
    return [tag for (tag,) in session.execute("SELECT tag FROM rl_held_tags ORDER BY tag")]


def hold(session: Session, tag: str, now: datetime) -> None:
    session.upsert(HELD_TAGS, [(tag, to_micros(now))])


def release(session: Session, tag: str | None) -> None:
    """With no tag, release them all."""
    if tag is None:
        session.execute("DELETE FROM rl_held_tags")
    else:
        session.execute("DELETE FROM rl_held_tags WHERE tag = ?", tag)
