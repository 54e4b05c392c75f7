"""The pure model of a job: no I/O, clock or randomness.

Commands take a job, the time and a policy, and return a Step. Store its events wherever you
like, under a unique (job id, version), and `fold` them to get the job back.
"""

from retryledger.domain.codec import dump_event, load_event
from retryledger.domain.commands.control import cancel, hit, pause, resume
from retryledger.domain.commands.enqueue import create, request
from retryledger.domain.commands.send import advance, claim, record
from retryledger.domain.commands.step import Step
from retryledger.domain.descriptions import explain
from retryledger.domain.events import Event
from retryledger.domain.evolve import fold
from retryledger.domain.identity import job_id
from retryledger.domain.job import Claim, Job
from retryledger.domain.outcomes import Outcome, Reply, outcome_of
from retryledger.domain.policy import Policy
from retryledger.domain.rate_limits import parse_retry_after
from retryledger.domain.replies import Asked, reply_to
from retryledger.domain.states import State

__all__ = [
    "Asked",
    "Claim",
    "Event",
    "Job",
    "Outcome",
    "Policy",
    "Reply",
    "State",
    "Step",
    "advance",
    "cancel",
    "claim",
    "create",
    "dump_event",
    "explain",
    "fold",
    "hit",
    "job_id",
    "load_event",
    "outcome_of",
    "parse_retry_after",
    "pause",
    "record",
    "reply_to",
    "request",
    "resume",
]
