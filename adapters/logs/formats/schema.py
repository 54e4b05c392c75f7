"""What a format file may say. docs/how-to/log-formats.md explains the usual keys."""

import re
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from retryledger.adapters.logs.fields import FIELDS, RULE_FIELDS

Role = Literal["request", "start", "end", "detail", "preface", "context", "wrapper", "skip"]
Shape = Literal["json", "table", "logfmt"]
Templates = dict[
    str, Annotated[list[str], BeforeValidator(lambda it: [it] if isinstance(it, str) else it)]
]
"""The texts that may fill each field, of which the first that can is used."""

PLACEHOLDER = re.compile(r"\{([^{}?]+)(\??)\}")
_PART = re.compile(r"%\{(\w+)\}")
_GROUP = re.compile(r"\(\?P?<(\w+)>")


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Rule(_Table):
    """One sort of line or record, and what it says about a request."""

    pattern: str | None = None
    where: dict[str, str] = {}
    role: Role = "request"
    fields: Templates = {}
    unfinished: Literal["skip", "count", "failed"] = "skip"
    """For a start with no end. `failed` holds if the same work starts again."""
    retry: bool = False
    fallback: bool = False
    """The line counts only where no other rule gave its URL and status."""
    final: bool = False
    """A detail's outcome stands, whatever the end says after it."""
    logger: str = ""
    """Names lines that repeat another rule's. One request that both report counts once."""

    @property
    def names(self) -> set[str]:
        """The groups, or the values of a record, that it uses."""
        texts = (text for choices in self.fields.values() for text in choices)
        return {*self.where, *(name for text in texts for name, _ in PLACEHOLDER.findall(text))}

    @property
    def stands_alone(self) -> bool:
        """Whether a line that fits shows that the file holds this format.

        A line that names no job, such as an exception's, could be from any program.
        """
        names = self.fields.keys() & {"url", "id", "request", "request_id", "text"}
        return self.role not in ("detail", "preface") and (
            bool(names) or self.retry or self.role in ("context", "skip")
        )


class Sample(_Table):
    text: str
    expect: list[dict[str, Any]]


class Format(_Table):
    name: str
    """By default the file's."""
    description: str = ""
    sort: Literal["server", "client", "queue", "other"] = "other"
    aliases: list[str] = []
    """Other names that select it."""
    rank: int = 50
    """Lower ranks are offered a line first, and are trusted more when two report one request."""
    hint: str | None = None
    """A quick pattern that all its lines of text fit. A line's time is looked for before it."""
    time_anywhere: bool = False
    """The time may also be after the hint."""
    resembles: str | None = None
    """Lines that fit this, but no rule, are reported as unreadable."""
    owns: str | None = None
    """The other lines of its program, which are not passed on as messages."""
    parts: dict[str, str] = {}
    reads: list[Shape] = ["json"]
    where: dict[str, str] = {}
    each: list[str] = []
    """Dotted paths to the lists of records in a JSON batch."""
    fields: Templates = {}
    outcomes: dict[str, str] = {}
    carry: list[str] = []
    unique_ids: bool = False
    """All records with one `request_id` are one request, in any file."""
    file_name: str | None = None
    """A pattern for the log's path, whose groups become values of every record."""
    worker: str | None = None
    """A pattern whose group names the process that ran a task."""
    first_wait: float | None = Field(default=None, gt=0)
    """The first of a client's doubling waits, from which tries are numbered."""
    loose: bool = False
    """It also fits error messages, so it counts only where it is the file's main format."""
    exclusive: bool = False
    """The file's other records are left unread."""
    by_name: bool = False
    """It has no rules, and goes by the names of columns."""
    caveat: str | None = None
    """A warning to show whenever it is read."""
    rule: list[Rule] = []
    sample: list[Sample] = []

    def __hash__(self) -> int:
        return hash(self.name)

    @model_validator(mode="after")
    def _is_usable(self) -> Self:
        for rule in self.rules:
            if unknown := {*rule.fields, *self.carry} - {*FIELDS, *RULE_FIELDS}:
                known = ", ".join(sorted({*FIELDS, *RULE_FIELDS}))
                raise ValueError(f"{min(unknown)!r} is not a field; the fields are {known}")
            if rule.pattern is None and not rule.where:
                raise ValueError("each [[rule]] needs a pattern or a where")
        return self

    @cached_property
    def rules(self) -> list[Rule]:
        """The rules with their parts filled in, and with what they share written into each."""
        return [self._completed(rule) for rule in self.rule]

    @cached_property
    def text_rules(self) -> list[Rule]:
        return [rule for rule in self.rules if rule.pattern is not None]

    @cached_property
    def record_rules(self) -> list[Rule]:
        return [rule for rule in self.rules if rule.pattern is None]

    def _completed(self, rule: Rule) -> Rule:
        pattern = rule.pattern and self._expanded(rule.pattern)
        where = {} if pattern else {**self.where, **rule.where}
        groups = [name for text in (pattern or "", *where.values()) for name in groups_of(text)]
        named = {name: [f"{{{name}}}"] for name in groups if name in FIELDS or name in RULE_FIELDS}
        shared = {} if pattern and self.where else self.fields  # those are then for records
        fields = {**shared, **named, **rule.fields}
        return rule.model_copy(update={"pattern": pattern, "where": where, "fields": fields})

    def _expanded(self, pattern: str) -> str:
        if unknown := set(_PART.findall(pattern)) - self.parts.keys():
            raise ValueError(f"[parts] has no {min(unknown)!r}")
        return _PART.sub(lambda found: self.parts[found[1]], pattern)


def groups_of(pattern: str) -> list[str]:
    return _GROUP.findall(pattern)
