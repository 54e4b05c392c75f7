"""The verdicts in words: what happened, when, who did it and what to change.

The terminal and the HTML report both begin with these sentences.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Protocol

from retryledger.domain.text import plural
from retryledger.domain.time import spoken, to_micros
from retryledger.projections.loops.verdicts import (
    Ending,
    Excuse,
    Loop,
    Pattern,
    SetAside,
    Storm,
    Unexplained,
    WhatIf,
)
from retryledger.projections.submission import DEFAULT_KIND, UNDATED_BEFORE, is_url, logged_time

_NAMED = 2
_MUCH = 5  # lines of trouble, from which a verdict that ignores them would mislead
_BRIEF = 50  # characters of a cause that fit into another sentence
_EXPLAINED = (Excuse.BACKED_OFF, Excuse.WAITED_AS_TOLD, Excuse.DIFFERENT_WORK)
_ENDINGS = {
    "recovered": "a success ended it",
    "stopped": "then it stopped, with no success",
    "ongoing": "still going when the record ends",
}


class Verdicts(Protocol):
    """What an `Analysis` and a `Replay` share."""

    @property
    def loops(self) -> Sequence[Loop]: ...
    @property
    def storms(self) -> Sequence[Storm]: ...
    @property
    def set_aside(self) -> Sequence[SetAside]: ...
    @property
    def what_if(self) -> WhatIf: ...
    @property
    def unexplained_lines(self) -> int: ...
    @property
    def unexplained(self) -> Sequence[Unexplained]: ...


@dataclass(frozen=True)
class Incident:
    """A storm, or a loop with those that are much like it."""

    label: str
    """Such as "Loop 3", by which `--loop` can pick it."""
    name: str
    submissions: int
    what: str
    when: str
    who: str | None
    change: str
    loops: Sequence[tuple[int, Loop]] = ()
    """Each with its number, the largest first."""
    message: str | None = None
    cause: str | None = None
    """The log's own words, where `what` and `message` do not already give them."""

    @property
    def wants_a_policy(self) -> bool:
        """Whether its change is a retry setting, and a policy can be tried on it."""
        findings = (it for _, loop in self.loops if loop.identified for it in loop.findings)
        return not self.loops or any(it.setting and it.setting in self.change for it in findings)


def headline(found: Verdicts, submissions: int, timed: bool = True, lines: int = 0) -> str:
    """The verdict in one line. It is a bare "No loops" only if nothing is left in doubt.

    `lines` are those of the logs, if it is of logs.
    """
    total = plural(submissions, "submission")
    loops = [loop for loop in found.loops if not loop.message]
    told = [loop for loop in found.loops if loop.message]
    parts = []
    if loops and found.storms:
        # A loop can be one of a storm's jobs, so their sizes do not add up.
        storms = plural(len(found.storms), "retry storm")
        parts.append(f"{plural(len(loops), 'loop')} and {storms} in {total}")
    elif each := loops or found.storms:
        made = sum(it.submissions for it in each)
        share = "all" if made == submissions else f"{made:,} of"
        parts.append(
            f"{plural(len(each), 'loop' if loops else 'retry storm')} made {share} {total}"
        )
    if told:
        tries = sum(loop.submissions for loop in told)
        parts.append(f"{plural(len(told), 'suspected loop')} in messages, with {tries:,} tries")
    if parts:
        return "; ".join(parts)
    if submissions and not timed:
        return f"{total} counted; with no times, the log cannot show loops"
    if doubt := doubts(found):
        return f"No loop found{f' in {total}' * bool(submissions)}, but {' and '.join(doubt)}"
    if submissions:
        failed = sum(entry.failures for entry in found.set_aside if not entry.message)
        return f"No loops in {total}" + f", but {failed:,} failed" * (2 * failed > submissions)
    return f"No loops in {plural(lines, 'line')}, and no submissions" if lines else "No submissions"


def doubts(found: Verdicts) -> list[str]:
    """What looks like trouble, and could be called neither a loop nor harmless."""
    unclear = sum(
        entry.failures
        for entry in found.set_aside
        if entry.code in (Excuse.UNKNOWN_WORK, Excuse.NO_CLOCK)
        or (entry.message and entry.code not in _EXPLAINED)
    )
    words = [f"{unclear:,} repeated failures could not be tied to retries"] if unclear else []
    return [*words, *filter(None, [not_understood(found)])]


def not_understood(found: Verdicts) -> str | None:
    if found.unexplained_lines < _MUCH:
        return None
    return f"{found.unexplained_lines:,} lines that look like trouble were not understood"


def incidents(found: Verdicts) -> list[Incident]:
    """The most submitted first."""
    groups: dict[int, list[tuple[int, Loop]]] = {}
    for number, loop in enumerate(found.loops, 1):
        groups.setdefault(loop.group, []).append((number, loop))
    every = [
        *(of_storm(storm, number) for number, storm in enumerate(found.storms, 1)),
        *map(_alike, groups.values()),
    ]
    return sorted(every, key=lambda incident: -incident.submissions)


def of_loop(loop: Loop, number: int) -> Incident:
    return _alike([(number, loop)])


def name_of(job: Loop | SetAside) -> str:
    if job.message:
        return job.url
    about = [
        f"job {job.job}" if job.job != job.url else "",
        f"id {job.work}" if job.work else "",
        f"kind {job.kind}" if job.kind != DEFAULT_KIND else "",
    ]
    details = ", ".join(filter(None, about))
    return f"{job.url} ({details})" if details else job.url


def period(first: datetime, last: datetime) -> str:
    """Such as "2025-03-04 00:28:00 to 23:37:01 UTC". A date that was not logged is not shown."""
    start, end = logged_time(first), logged_time(last)
    if first.date() == last.date():
        end = f"{last:%H:%M:%S}"
    zone = "" if to_micros(last) < UNDATED_BEFORE else " UTC"
    return (start if start.endswith(end) else f"{start} to {end}") + zone


def _alike(numbered: list[tuple[int, Loop]]) -> Incident:
    loops = [loop for _, loop in numbered]
    largest, others = loops[0], len(loops) - 1
    sent, failed = sum(each.submissions for each in loops), sum(each.failures for each in loops)
    noun = f"{largest.method or ''} request".strip() if is_url(largest.url) else "run"
    size = f"{sent:,} failed tries" if largest.message else plural(sent, noun)
    what = f"{size}{f' in {len(loops):,} loops' if others else ''}, {largest.rhythm}"
    brief = largest.cause if len(largest.cause or "") <= _BRIEF else None
    if largest.message:
        what += ". Suspected: the log has these messages, and not the calls themselves"
    else:
        some = "all" if failed == sent else f"{failed:,}" if failed else "none"
        verb = "were redirected" if largest.pattern == Pattern.REDIRECT_LOOP else "failed"
        what += f"; {some} {verb}{_because(brief) if failed else ''}"
        if not largest.identified:
            what += ". Suspected: nothing shows that each was the same work"
        elif largest.suspected:
            what += ". Suspected: the payloads may have differed"
    first, last = min(each.first for each in loops), max(each.last for each in loops)
    alike = len(set(map(name_of, loops))) - 1
    who = _who(_few(each.client for each in loops), _few(each.agent for each in loops))
    told = largest.cause == largest.message if largest.message else brief
    return Incident(
        label=f"Loop {numbered[0][0]}",
        name=name_of(largest) + (f" and {alike:,} like it" if alike else ""),
        submissions=sent,
        what=what,
        when=f"{_lasting(first, last)}; {_ending(loops)}",
        who=", ".join(filter(None, (_few(each.site for each in loops), who))) or None,
        change=largest.change,
        loops=numbered,
        message=None if largest.message == name_of(largest) else largest.message,
        cause=None if told else largest.cause,
    )


def _ending(loops: Sequence[Loop]) -> str:
    endings = Counter(loop.ending for loop in loops)
    if len(endings) > 1:
        words: dict[Ending, str] = {
            "ongoing": "still going",
            "recovered": "ended by a success",
            "stopped": "stopped",
        }
        return ", ".join(f"{endings[key]:,} {text}" for key, text in words.items() if endings[key])
    ending = loops[0].ending
    if ending == "stopped" and (loops[0].message or loops[0].failures < loops[0].submissions):
        return "then it stopped"
    return _ENDINGS[ending]


def of_storm(storm: Storm, number: int) -> Incident:
    others = f" and {plural(storm.clients - 1, 'other')}" if storm.clients > 1 else ""
    return Incident(
        label=f"Storm {number}",
        name=storm.url,
        submissions=storm.submissions,
        what=(
            f"{plural(storm.jobs, 'job')} were retried at the same time, which made "
            f"{storm.submissions:,} submissions, {storm.amplification:.1f} for each; "
            f"{storm.failures:,} failed{_because(storm.cause)}"
        ),
        when=_lasting(storm.first, storm.last),
        who=_who(storm.client and storm.client + others, storm.agent),
        change=f"{storm.remedy} ({storm.setting})",
    )


def _because(cause: str | None) -> str:
    return f" ({cause})" if cause else ""


def _lasting(first: datetime, last: datetime) -> str:
    length = (last - first).total_seconds()
    return period(first, last) + (f" ({spoken(length)})" if length else "")


def _who(clients: str | None, agents: str | None) -> str | None:
    return ", ".join(filter(None, (clients, agents and f"user agent {agents}"))) or None


def _few(names: Iterable[str | None]) -> str | None:
    distinct = [name for name, _ in Counter(filter(None, names)).most_common()]
    if len(distinct) > _NAMED:
        return f"{distinct[0]} and {len(distinct) - 1:,} others"
    return " and ".join(distinct) or None
