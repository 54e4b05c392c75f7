"""The bases of the domain's models."""

from typing import TYPE_CHECKING

from pydantic import BaseModel, ConfigDict, ValidationError

from retryledger.domain.errors import invalid


class Frozen(BaseModel):
    """Its validator is built on first use, since a command needs few of them."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class Settings(Frozen):
    """A model that reports bad values as InvalidInput."""

    if not TYPE_CHECKING:  # type checkers should see the fields as the arguments

        def __init__(self, **settings):
            try:
                super().__init__(**settings)
            except ValidationError as error:
                raise invalid(f"invalid {type(self).__name__.lower()}", error) from None

        __init__.__pydantic_base_init__ = True  # nested models keep their place in the error
