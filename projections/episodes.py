"""Episodes read from a history, where the stored ones do not apply."""

from collections.abc import Iterable, Iterator

from retryledger.domain.events import Event
from retryledger.domain.evolve import evolve
from retryledger.domain.job import Episode, Job
from retryledger.domain.outcomes import FAILURES, SUCCESSES
from retryledger.domain.time import from_micros


def fold_episodes(events: Iterable[Event]) -> tuple[Job | None, list[Episode]]:
    job, episodes = None, {}
    for event in events:
        job = evolve(job, event)
        if job.episode:
            episodes[job.episode.number] = job.episode
    return job, list(episodes.values())


def observed_episodes(sightings: Iterable[tuple[int, str]]) -> Iterator[Episode]:
    """A log shows no decisions, so its episodes are its runs of failures, each to a success.

    Each sighting is a time in microseconds and an outcome.
    """
    number = started = submissions = failures = 0

    def episode(ended: int | None) -> Episode:
        return Episode(
            number=number,
            started_at=from_micros(started),
            submissions=submissions,
            failures=failures,
            ended_at=None if ended is None else from_micros(ended),
            ending=None if ended is None else "succeeded",
        )

    for at, outcome in sightings:
        failed = outcome in FAILURES
        if not submissions:
            if not failed:
                continue
            number, started = number + 1, at
        submissions, failures = submissions + 1, failures + failed
        if outcome in SUCCESSES:
            yield episode(at)
            submissions = failures = 0
    if submissions:
        yield episode(None)
