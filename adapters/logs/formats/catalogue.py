"""Which formats a run reads with: all the built-in ones, or those that the user named."""

import tomllib
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

import polars as pl
from pydantic import ValidationError

from retryledger.adapters.logs.fields import guess_fields
from retryledger.adapters.logs.formats.schema import Format, Rule, Sample, groups_of
from retryledger.adapters.logs.options import ReadOptions
from retryledger.adapters.text import text_of
from retryledger.domain.errors import InvalidInput
from retryledger.domain.text import printable
from retryledger.domain.time import to_micros

_FILES = sorted(Path(__file__).parent.glob("*.toml"))
NAMES = [path.stem for path in _FILES]


@cache
def built_in() -> tuple[Format, ...]:
    """In the order in which they are offered a line."""
    formats = (_parsed(path, path.read_text("utf-8")) for path in _FILES)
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
    try:
        format = _parsed(path, text_of(path.read_bytes()))
        cause = next(_flaws(format), None)
    except OSError as error:
        cause = str(error.strerror)
    except tomllib.TOMLDecodeError as error:
        cause = f"it is not valid TOML: {error}"
    except ValidationError as error:
        first = error.errors()[0]
        where = " ".join(str(step + 1 if isinstance(step, int) else step) for step in first["loc"])
        said = "no such key" if first["type"] == "extra_forbidden" else first["msg"]
        cause = f"{where}: {said}" if where else said.removeprefix("Value error, ")
    if cause:
        raise InvalidInput(printable(f"--format {path}: {cause}"))
    return format


def _parsed(path: Path, text: str) -> Format:
    return Format.model_validate({"name": printable(path.stem), **tomllib.loads(text)})


def _flaws(format: Format) -> Iterator[str]:
    if not format.rules:
        yield "it has no [[rule]]"
    keys = ("hint", "resembles", "owns", "worker", "file_name")
    patterns = {key: getattr(format, key) for key in keys}
    for number, (written, rule) in enumerate(zip(format.rule, format.rules, strict=True), 1):
        patterns[f"the pattern of rule {number}"] = rule.pattern
        patterns |= {f"where.{name} of rule {number}": text for name, text in rule.where.items()}
        if rule.pattern and (unknown := written.names - {*groups_of(rule.pattern), *written.where}):
            yield f"the pattern of rule {number} has no group named {min(unknown)}"
    for what, pattern in patterns.items():
        if pattern and (flaw := _flaw_in(pattern)):
            yield f"{what} {flaw}"
    if not any(rule.fields.keys() & {"url", "id", "request", "text"} for rule in format.rules):
        yield "no rule gives a url or an id; name a group so, as in (?P<url>\\S+)"


def _flaw_in(pattern: str) -> str | None:
    try:
        pl.Series([""]).str.contains(pattern)
    except pl.exceptions.PolarsError as error:
        why = next((line for line in str(error).splitlines() if line.startswith("error")), error)
        return f"is not a regular expression that can be used: {why}"
    return None


def _from_pattern(pattern: str) -> Format:
    if flaw := _flaw_in(pattern):
        raise InvalidInput(f"--pattern {flaw}")
    groups = groups_of(pattern)
    fields = guess_fields(groups, {})
    if not fields.keys() & {"url", "id", "request"} or "line" in groups:
        raise InvalidInput(
            "--pattern needs a group named url or id, such as (?P<url>\\S+), and none named line"
        )
    rule = Rule(pattern=pattern, fields={field: [f"{{{name}}}"] for field, name in fields.items()})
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
