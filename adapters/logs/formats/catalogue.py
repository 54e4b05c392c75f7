"""Which formats a run reads with: all the built-in ones, or those that the user named."""

from collections.abc import Iterator
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

import polars as pl

from retryledger.adapters.logs.fields import guess_fields
from retryledger.adapters.logs.formats import FOLDER, NAMES
from retryledger.adapters.logs.formats.schema import (
    PLACEHOLDER,
    Format,
    Rule,
    Sample,
    alternatives,
    flaw_in,
    groups_of,
    load_format,
)
from retryledger.adapters.logs.options import ReadOptions
from retryledger.domain.errors import InvalidInput
from retryledger.domain.text import printable
from retryledger.domain.time import to_micros


@cache
def built_in() -> tuple[Format, ...]:
    """In the order in which they are offered a line."""
    formats = (load_format(FOLDER / f"{name}.toml") for name in NAMES)
    return tuple(sorted(formats, key=lambda each: each.rank))


def chosen_formats(options: ReadOptions) -> list[Format]:
    """Wrappers are always among them, since any log may have been through Docker."""
    wrappers = [each for each in built_in() if _only_wraps(each)]
    name = options.format
    if options.pattern is not None:
        return [_from_pattern(options.pattern), *wrappers]
    if name is None:
        # The user's names for the columns must not be overruled by a format that knows the records.
        return [
            each
            for each in built_in()
            if not options.columns or each.by_name or each in wrappers or not each.record_rules
        ]
    named = [each for each in built_in() if name.lower() in (each.name, *each.aliases)]
    if named and all(map(_only_wraps, named)):
        return list(built_in())
    if named:
        return [*named, *wrappers]
    if name.lower().endswith(".toml") or Path(name).is_file():
        return [_from_file(Path(name)), *wrappers]
    raise InvalidInput(f"--format {name!r} is neither a format file nor one of {', '.join(NAMES)}")


def _only_wraps(format: Format) -> bool:
    return {rule.role for rule in format.rule} == {"wrapper"}


def _from_file(path: Path) -> Format:
    format = load_format(path)

    def refuse(cause: str) -> InvalidInput:
        return InvalidInput(printable(f"--format {path}: {cause}"))

    if not format.rules:
        raise refuse("it has no [[rule]]")
    keys = ("hint", "resembles", "owns", "worker", "file_name")
    patterns = {key: getattr(format, key) for key in keys}
    for number, rule in enumerate(format.rules, 1):
        patterns[f"the pattern of rule {number}"] = rule.pattern
        patterns |= {f"where.{name} of rule {number}": text for name, text in rule.where.items()}
        used = {
            name
            for templates in format.rule[number - 1].fields.values()
            for template in alternatives(templates)
            for name, _ in PLACEHOLDER.findall(template)
        }
        if rule.pattern and (unknown := used - set(groups_of(rule.pattern))):
            raise refuse(f"the pattern of rule {number} has no group named {min(unknown)}")
    for what, pattern in patterns.items():
        if pattern and (flaw := flaw_in(pattern)):
            raise refuse(f"{what} is not a regular expression that can be used: {flaw}")
    if not any(rule.fields.keys() & {"url", "id", "request", "text"} for rule in format.rules):
        raise refuse("no rule gives a url or an id; name a group so, as in (?P<url>\\S+)")
    return format


def _from_pattern(pattern: str) -> Format:
    if flaw := flaw_in(pattern):
        raise InvalidInput(f"--pattern is not a regular expression that can be used: {flaw}")
    groups = groups_of(pattern)
    fields = guess_fields(groups, {})
    if not fields.keys() & {"url", "id", "request"} or "line" in groups:
        raise InvalidInput(
            "--pattern needs a group named url or id, such as (?P<url>\\S+), and none named line"
        )
    rule = Rule(pattern=pattern, fields={field: f"{{{name}}}" for field, name in fields.items()})
    return Format(name="pattern", rule=[rule], time_anywhere=True)


def differences(sample: Sample, found: pl.DataFrame) -> Iterator[str]:
    """How the submissions `found` in a sample's text differ from what it expects."""
    if found.height != len(sample.expect):
        yield f"it gives {found.height} submissions, not {len(sample.expect)}"
        return
    for number, (row, expected) in enumerate(
        zip(found.rows(named=True), sample.expect, strict=True), 1
    ):
        for name, value in expected.items():
            if name == "time":
                if row["at"] != _micros(value):
                    yield f"submission {number} is not at {value}"
            elif name not in row:
                yield f"a submission has no {name}; it has time, {', '.join(found.columns[1:])}"
            elif row[name] != value:
                yield f"submission {number} has {name} {row[name]!r}, not {value!r}"


def _micros(time: object) -> int | None:
    try:
        read = datetime.fromisoformat(str(time))
    except ValueError:
        return None
    return to_micros(read if read.tzinfo else read.replace(tzinfo=UTC))
