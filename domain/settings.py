"""What all settings share: their base, the types of their values, and how a bad one is reported."""

from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, Self, cast

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from retryledger.domain.errors import InvalidInput
from retryledger.domain.time import seconds

OFF = ("false", "none", "off")
"""TOML has no null, so any of these turns a setting off."""
_PLAINER = {
    "extra_forbidden": "unknown setting",
    "tuple_type": "give a list, even of one",
    "sequence_str": "give a list, even of one",
}


def off_or(value: object) -> object:
    if value is True:
        raise ValueError("give a number, or false to turn this off")
    return None if str(value).lower() in OFF else value


Seconds = Annotated[float, BeforeValidator(seconds)]
Positive = Annotated[Seconds, Field(gt=0)]
Count = Annotated[int, Field(ge=1), BeforeValidator(off_or)]
OptionalCount = Annotated[Annotated[int, Field(ge=1)] | None, BeforeValidator(off_or)]
OptionalTime = Annotated[Positive | None, BeforeValidator(off_or)]


class Frozen(BaseModel):
    """Its validator is built on first use, since a command needs few of them."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class Settings(Frozen):
    """A model that reports bad values as InvalidInput."""

    if not TYPE_CHECKING:  # type checkers should see the fields as the arguments

        def __init__(self, /, **settings):
            try:
                super().__init__(**settings)
            except ValidationError as error:
                raise invalid(f"invalid {type(self).__name__.lower()}", error) from None

        __init__.__pydantic_base_init__ = True  # nested models keep their place in the error

    @classmethod
    def defaults(cls) -> Self:
        """These need no checking, so a command with no configuration builds no validator."""
        return cast(Self, _defaults(cls))

    def changed(self) -> dict[str, Any]:
        """The settings that differ from their defaults."""
        usual, own = vars(self.defaults()), vars(self)
        return {name: own[name] for name in type(self).model_fields if own[name] != usual[name]}


@cache
def _defaults(model: type[Settings]) -> Settings:
    return model.model_construct()


def invalid(what: str, error: ValidationError) -> InvalidInput:
    """Put pydantic's findings on one line, without the values, which may be secret."""
    problems = []
    for found in error.errors():
        where = ".".join(str(part) for part in found["loc"] if part != "[key]")
        text = _PLAINER.get(found["type"]) or found["msg"].removeprefix("Value error, ")
        problems.append(f"{where}: {text}" if where else text)
    return InvalidInput(f"{what}: {'; '.join(problems)}")
