"""What became of a file's lines, so that none is lost without a word."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from threading import Lock

from retryledger.domain.text import plural

_EXPLAINED = 5
_NUMBERED = 100


@dataclass
class Tally:
    name: str
    lines: int = 0
    """Records, where a record is not exactly one line."""
    unreadable: int = 0
    problems: list[tuple[int, str]] = field(default_factory=list)
    """The first unreadable lines and why. Never the lines themselves, which may hold secrets."""
    remarks: dict[str, bool] = field(default_factory=dict)
    _lock: Lock = field(default_factory=Lock)  # blocks are matched on a thread of their own

    def count(self, lines: int) -> None:
        with self._lock:
            self.lines += lines

    def reject(self, problems: Iterable[tuple[int, str]]) -> None:
        """Record lines that look like submissions but cannot be read."""
        if not (found := list(problems)):
            return
        with self._lock:
            self.unreadable += len(found)
            self.problems = sorted(self.problems + found)[:_NUMBERED]

    def note(self, text: str) -> None:
        """Say, once, something that was assumed."""
        self.remarks[text] = False

    def warn(self, text: str) -> None:
        self.remarks[text] = True

    def warnings(self) -> list[str]:
        found = sorted(text for text, grave in self.remarks.items() if grave)
        found += [f"line {line} was skipped: {why}" for line, why in self.problems[:_EXPLAINED]]
        if rest := self.problems[_EXPLAINED:]:
            numbers = ", ".join(str(line) for line, _ in rest)
            more = plural(self.unreadable - _EXPLAINED, "more line")
            cut = ", ..." if self.unreadable > _NUMBERED else ""
            found.append(f"{more} could not be read: {numbers}{cut}")
        return [f"{self.name}: {text}" for text in found]


def notes_of(tallies: Iterable[Tally]) -> list[str]:
    """Each note once, however many rotated files it is true of."""
    files: dict[str, list[str]] = {}
    for tally in tallies:
        for text in sorted(text for text, grave in tally.remarks.items() if not grave):
            files.setdefault(text, []).append(tally.name)
    return [
        f"{first} and {len(rest):,} more: {text}" if rest else f"{first}: {text}"
        for text, (first, *rest) in files.items()
    ]
