"""The tables that do not come from events. Changing one needs a step in schema.MIGRATIONS."""

from retryledger.projections.read_models import Table

META = Table("meta", "name:text value:int", key="name")
# Payloads, results and poll tickets: beside the events, so that they can be erased.
BLOBS = Table("blobs", "job_id:text ref:text role:text at:int data:blob", key="job_id, ref")
GATES = Table("gates", "name:text open_until:int snapshot:text", key="name")
LEASES = Table("leases", "name:text token:text expires_at:int", key="name")

OWN = (META, BLOBS, GATES, LEASES)
