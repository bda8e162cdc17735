"""What a section of the config is made of."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from tfmp.config.yaml_tree import KeyPath

Problem = tuple[KeyPath, str]


def _allow_exponent(value: Any) -> Any:
    if isinstance(value, str) and "e" in value.lower():
        try:
            return float(value)
        except ValueError:
            return value
    return value


Count = Annotated[int, Field(ge=1), BeforeValidator(_allow_exponent)]
CountOrZero = Annotated[int, Field(ge=0), BeforeValidator(_allow_exponent)]
# These ceilings lie far beyond any real model. They turn a slip of the keyboard into a message.
Size = Annotated[int, Field(ge=1, le=2**24), BeforeValidator(_allow_exponent)]
Length = Annotated[int, Field(ge=1, le=2**20), BeforeValidator(_allow_exponent)]
Few = Annotated[int, Field(ge=1, le=4096), BeforeValidator(_allow_exponent)]
Tokens = Annotated[int, Field(ge=1, le=2**30), BeforeValidator(_allow_exponent)]
Positive = Annotated[float, Field(gt=0)]
NotNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, lt=1)]


def key(default: Any, meaning: str) -> Any:
    return Field(default=default, description=meaning)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=())
