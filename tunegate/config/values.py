"""The kinds of value that settings are made of."""

import re
from datetime import timedelta
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

_UNITS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 604800}


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [] if value is None else [value]


def switch(value: Any) -> Any:
    """`true` stands for a section with its defaults."""
    return {"true": {}, "false": None}.get(str(value).lower(), value)


def spelt_seconds(count: int) -> str:
    unit = next(unit for unit in ("w", "d", "h", "min", "s") if count % _UNITS[unit] == 0)
    return f"{count // _UNITS[unit]} {unit}"


def not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def seconds(value: Any) -> int:
    if isinstance(value, timedelta):
        value = round(value.total_seconds())
    found = re.fullmatch(r"(\d{1,8}) ?([a-z]*)", str(value))
    if not found or found[2] not in _UNITS or not 0 < int(found[1]) * _UNITS[found[2]] <= 366 * _UNITS["d"]:
        raise ValueError("should be seconds, or a duration as in 30m, 6h, 1d or 2w, of at most a year")
    return int(found[1]) * _UNITS[found[2]]


def _is_a_variable(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*", name):
        raise ValueError("should name an environment variable, since the URLs themselves are secrets")
    return name


Count = Annotated[int, BeforeValidator(not_boolean), Field(gt=0)]
Number = Annotated[float, BeforeValidator(not_boolean)]
Positive = Annotated[Number, Field(gt=0)]
Share = Annotated[Number, Field(ge=0, lt=1)]
Seconds = Annotated[int, BeforeValidator(seconds)]
Text = Annotated[str, Field(min_length=1)]
Variable = Annotated[str, AfterValidator(_is_a_variable)]
