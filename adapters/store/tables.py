"""The tables that do not come from events. Changing one needs a step in migrations.MIGRATIONS."""

from retryledger.projections.read_models import Table

META = Table("meta", "name:text value:int", key="name")
# Payloads, results and poll tickets: beside the events, so that they can be erased.
BLOBS = Table("blobs", "job_id:text ref:text role:text at:int data:blob", key="job_id, ref")
GATES = Table("gates", "name:text open_until:int snapshot:text", key="name")
URL_BUDGETS = Table("url_budgets", "name:text idle_at:int snapshot:text", "name", ("(idle_at)",))
LEASES = Table("leases", "name:text token:text expires_at:int", key="name")
# The tags that are paused. A pause is not an event, so that purging a tag leaves no trace of it.
HELD_TAGS = Table("held_tags", "tag:text at:int", key="tag")
# Requests from callers' own transactions: see inbox.py.
INBOX = Table(
    "inbox",
    "id:text at:int job_id:text kind:text configured:int url:text tag:text request:text "
    "payload:blob",
    key="id",
    indexes=("(at, id)", "(job_id)"),
)
# Where guarded endpoints and hosts stand. Guards delete a row once it has been idle for a while.
GUARD_LIMITS = Table(
    "guard_limits",
    "id:text kind:text url_key:text updated_at:int expires_at:int snapshot:text",
    key="id",
    indexes=("(updated_at)", "(url_key)"),
)

OWN = (META, BLOBS, GATES, LEASES, HELD_TAGS, INBOX, GUARD_LIMITS, URL_BUDGETS)
