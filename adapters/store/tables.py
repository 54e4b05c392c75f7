"""The tables that do not come from events. Changing one needs a step in migrations.MIGRATIONS."""

from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.limits import LIMITS
from retryledger.projections.tables import Table

META = Table("meta", "name text, value bigint", key="name")
# Payloads, results and poll tickets: beside the events, so that they can be erased.
BLOBS = Table(
    "blobs", "job_id text, ref text, role text, at bigint, data bytea", key="job_id, ref", wide=True
)
GATES = Table("gates", "name:text open_until:int snapshot:text", key="name", wide=True)
URL_BUDGETS = Table(
    "url_budgets", "name:text idle_at:int snapshot:text", "name", ("(idle_at)",), wide=True
)
LEASES = Table("leases", "name:text token:text expires_at:int", key="name")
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
# Where guarded endpoints and hosts stand. Guards delete a row once it has been idle for a while.
GUARD_LIMITS = Table(
    "guard_limits",
    "id:text kind:text url_key:text updated_at:int expires_at:int snapshot:text",
    key="id",
    indexes=("(updated_at)", "(url_key)"),
    wide=True,
)

OWN = (META, BLOBS, GATES, LEASES, PAUSES, INBOX, GUARD_LIMITS, URL_BUDGETS, LIMITS)


def secret(session: Session) -> bytes:
    """The ledger's own random key for the digests in masked URLs."""
    rows = session.execute("SELECT value FROM rl_meta WHERE name LIKE 'secret%' ORDER BY name")
    return b"".join(part.to_bytes(8, signed=True) for (part,) in rows)


def set_secret(session: Session, key: bytes) -> None:
    """Its 16 bytes, in an exclusive write."""
    parts = (int.from_bytes(key[start : start + 8], signed=True) for start in (0, 8))
    session.upsert(META, [(f"secret_{number}", part) for number, part in enumerate(parts)])
