"""Scenarios as JSON files."""

import json
from os import PathLike
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from retryledger.adapters.files.disk import read_text, replacing
from retryledger.domain.errors import InvalidInput, invalid
from retryledger.domain.simulation.scenario import Scenario


def load_scenario(path: str | PathLike[str]) -> Scenario:
    """Read a scenario, or the witness in the output of `bound --json`."""
    try:
        data = json.loads(read_text(Path(path)))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InvalidInput(f"{path} is not a JSON scenario: {error}") from None
    if isinstance(data, dict):
        data = data.get("witness", data)
    if isinstance(data, dict) and isinstance(data.get("format"), int) and data["format"] > 1:
        raise InvalidInput(f"{path} is from a newer retryledger; upgrade to read it")
    try:
        return Scenario.model_validate(data)
    except ValidationError as error:
        raise invalid(f"{path} is not a valid scenario", error) from None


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
    with replacing(Path(path)) as file:
        file.write(("{\n" + ",\n".join(fields) + "\n}\n").encode())
