"""Options that several commands share are declared once, as the parameters of a function."""

from collections.abc import Callable
from dataclasses import dataclass
from inspect import Parameter, Signature, signature
from typing import Any


@dataclass(frozen=True)
class OptionGroup:
    """A parameter `Annotated[T, OptionGroup(make)]` stands for all the parameters of `make`.

    The user gives those options, and the command receives what `make` returns for them.
    """

    make: Callable[..., object]


def with_groups(command: Callable[..., object]) -> Callable[..., None]:
    """The command as typer must see it, with each group spelled out."""
    options: dict[str, Parameter] = {}
    groups: dict[str, OptionGroup] = {}
    for name, parameter in signature(command).parameters.items():
        marks = getattr(parameter.annotation, "__metadata__", ())
        if marks and isinstance(marks[0], OptionGroup):
            groups[name] = marks[0]
            options |= signature(marks[0].make).parameters
        else:
            options[name] = parameter

    def run(**given: Any) -> None:
        made = {
            name: group.make(**{each: given.pop(each) for each in signature(group.make).parameters})
            for name, group in groups.items()
        }
        command(**given, **made)

    run.__doc__ = command.__doc__
    run.__annotations__ = {name: each.annotation for name, each in options.items()}
    named = [each.replace(kind=Parameter.KEYWORD_ONLY) for each in options.values()]
    run.__signature__ = Signature(named)  # type: ignore[attr-defined]
    return run
