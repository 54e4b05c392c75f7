"""Scenarios for people who have no incident of their own yet."""

from retryledger.domain.outcomes import Outcome
from retryledger.domain.simulation.scenario import Phase, Scenario


def _recovering(note: str, phase: Phase, seconds: float) -> Scenario:
    recovery = Phase(at=seconds, outcome=Outcome.OK, status=200)
    return Scenario(note=note, phases=(phase, recovery), successes=(seconds,))


READY = {
    "outage": _recovering(
        "The server answers 503 for 30 minutes, and then recovers.",
        Phase(outcome=Outcome.HTTP_5XX, status=503),
        1800,
    ),
    "down": Scenario(
        note="The server answers 500, and never recovers.",
        phases=(Phase(outcome=Outcome.HTTP_5XX, status=500),),
    ),
    "rate-limit": _recovering(
        "The server answers 429 with Retry-After: 60 for 10 minutes, and then recovers.",
        Phase(outcome=Outcome.HTTP_429, status=429, retry_after=60),
        600,
    ),
    "hang": Scenario(
        note="The server reads each request, and never answers.",
        phases=(Phase(outcome=Outcome.TIMEOUT),),
    ),
    "drop": Scenario(
        note="The server reads each request, and closes the connection without an answer.",
        phases=(Phase(outcome=Outcome.CONNECTION),),
    ),
    "soft-limit": Scenario(
        note='The server answers 200 with a body that says "rate limited", and never recovers.',
        phases=(
            Phase(
                outcome=Outcome.HTTP_429, status=200, body={"ok": False, "error": "rate limited"}
            ),
        ),
    ),
}
