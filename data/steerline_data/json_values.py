"""Users' values as JSON's own types, which is all that a chat template is given."""

from collections.abc import Mapping
from typing import overload

from pydantic import JsonValue

from steerline_data.errors import SteerlineError
from steerline_data.validation import unwrapped

_MOST_NESTED = 64


@overload
def json_copy(value: Mapping[str, object], depth: int = 0) -> dict[str, JsonValue]: ...
@overload
def json_copy(value: object, depth: int = 0) -> JsonValue: ...
def json_copy(value: object, depth: int = 0) -> JsonValue:
    """Returns a deep copy in which every mapping is a dict, and every tuple and array a list."""
    if depth > _MOST_NESTED:
        raise SteerlineError(f"it is nested more than {_MOST_NESTED} deep")
    value = unwrapped(value)
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: json_copy(member, depth + 1) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [json_copy(member, depth + 1) for member in value]
    raise SteerlineError(f"{value!r:.60} is not JSON; use strings, numbers, lists, and objects whose keys are strings")
