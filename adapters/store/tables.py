"""The tables that do not come from events. Changing one needs a step in migrations.MIGRATIONS."""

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
HELD_TAGS = Table("held_tags", "tag:text at:int", key="tag")
# The tags and hosts that are paused. A pause is no event, so that a purge leaves no trace of it.
PAUSES = Table("pauses", "field text, value text, at bigint", key="field, value")
# Requests from callers' own transactions: see inbox.py.
INBOX = Table(
    "inbox",
    "id:text at:int job_id:text kind:text configured:int url:text tag:text request:text "
    "payload:blob",
    key="id",
    indexes=("(at, id)", "(job_id)"),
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

OWN = (META, BLOBS, GATES, LEASES, HELD_TAGS, PAUSES, INBOX, GUARD_LIMITS, URL_BUDGETS)
