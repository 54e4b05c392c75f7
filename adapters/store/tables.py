"""The tables that do not come from events. Changing one needs a step in migrations.MIGRATIONS."""

from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.limits import LIMITS
from retryledger.projections.tables import Table

META = Table("meta", "name text, value bigint", key="name")
# Payloads, results and poll tickets: beside the events, so that they can be erased.
BLOBS = Table(
    "blobs", "job_id text, ref text, role text, at bigint, data bytea", key="job_id, ref", wide=True
)
# The tags and hosts that are paused. A pause is no event, so that a purge leaves no trace of it.
PAUSES = Table("pauses", "field text, value text, at bigint", key="field, value")
# Requests from callers' own transactions: see inbox.py.
INBOX = Table(
    "inbox",
    """
    id text,
    at bigint,
    job_id text,
    kind text,
    configured bigint,
    url text,
    tag text,
    request text,
    payload bytea,
    line text  -- its ordering key, shortened for the index
    """,
    key="id",
    indexes=("(at, id)", "(job_id)", "(line) WHERE line IS NOT NULL"),
    wide=True,
)

OWN = (META, BLOBS, PAUSES, INBOX, LIMITS)


def secret(session: Session) -> bytes:
    """The ledger's own random key for the digests in masked URLs."""
    rows = session.execute("SELECT value FROM rl_meta WHERE name LIKE 'secret%' ORDER BY name")
    return b"".join(part.to_bytes(8, signed=True) for (part,) in rows)


def set_secret(session: Session, key: bytes) -> None:
    """Its 16 bytes, in an exclusive write."""
    parts = (int.from_bytes(key[start : start + 8], signed=True) for start in (0, 8))
    session.upsert(META, [(f"secret_{number}", part) for number, part in enumerate(parts)])
