"""Scenarios as JSON files."""

import json
import os
import re
from os import PathLike
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from retryledger.adapters.files.disk import SCENARIO, read_text, replacing
from retryledger.domain.errors import InvalidInput
from retryledger.domain.settings import invalid
from retryledger.domain.simulation.ready_scenarios import READY
from retryledger.domain.simulation.scenario import Scenario


def load_scenario(path: str | PathLike[str]) -> Scenario:
    """Read a scenario's file, the witness that `bound --json` prints, or a ready scenario."""
    if isinstance(path, str) and not os.path.isfile(path):
        if path in READY:
            return READY[path]
        if re.fullmatch(r"[\w-]+", path) and not os.path.exists(path):
            raise InvalidInput(
                f"{path!r} is neither a file nor a ready scenario ({', '.join(READY)})"
            )
    text = read_text(Path(path))
    if not text.strip():
        raise InvalidInput(f"{path} is not a JSON scenario: it is empty")
    try:
        data = json.loads(text)
    except json.JSONDecodeError as error:
        raise InvalidInput(f"{path} is not a JSON scenario: {error}{_hint(error)}") from None
    except (ValueError, RecursionError):
        raise InvalidInput(
            f"{path} is not a valid scenario: it holds a number of thousands of digits, "
            "or is nested too deeply"
        ) from None
    if isinstance(data, dict):
        data = data.get("witness", data)
    if not isinstance(data, dict):
        raise InvalidInput(
            f"{path} is not a valid scenario: it must be one JSON object with `phases` or `turns`"
        )
    if isinstance(data.get("format"), int) and data["format"] > 1:
        raise InvalidInput(f"{path} is from a newer retryledger; upgrade to read it")
    try:
        return Scenario.model_validate(data)
    except ValidationError as error:
        raise invalid(f"{path} is not a valid scenario", error) from None


def _hint(error: json.JSONDecodeError) -> str:
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :].lstrip()
    if not rest or error.msg.startswith("Unterminated"):
        return "; the file seems to be cut short"
    if rest.startswith(("//", "/*", "#", "```")):
        return "; JSON has no comments or code fences, but a scenario may have a `note`"
    if error.msg == "Extra data" or not error.doc.lstrip().startswith("{"):
        return "; if it is a log, save a scenario from it with `replay LOG --scenario FILE`"
    return "; remove the comma before that" if before[-1:] == "," and rest[0] in "]}" else ""


def scenario_data(scenario: Scenario) -> dict[str, Any]:
    return {"format": scenario.format} | scenario.model_dump(mode="json", exclude_defaults=True)


def write_scenario(scenario: Scenario, path: str | PathLike[str]) -> None:
    """One line for each phase, turn or demand, so that the file reads and diffs well."""
    fields = []
    for name, value in scenario_data(scenario).items():
        text = json.dumps(value)
        if isinstance(value, list) and isinstance(value[0], dict):
            text = "[\n" + ",\n".join(f"    {json.dumps(item)}" for item in value) + "\n  ]"
        fields.append(f'  "{name}": {text}')
    with replacing(Path(path), SCENARIO) as file:
        file.write(("{\n" + ",\n".join(fields) + "\n}\n").encode())
