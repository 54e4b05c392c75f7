"""The tags that are paused."""

from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.queries import pauses


def held_among(session: Session, tags: list[str]) -> set[str]:
    return pauses.read(session).tags & set(tags) if tags else set()


def held(session: Session) -> list[str]:
    return list(pauses.read(session).tags)
