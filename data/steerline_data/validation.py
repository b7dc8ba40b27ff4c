"""Records whose fields pydantic checks, and whose mistakes reach the user as a `SteerlineError`.

A field's annotation has the type that callers may pass, then the checks in their order, each followed by what to say
if it fails:

    @record()
    class Example:
        share: Annotated[float, Field(ge=0, le=1), refusal("{field} must be from 0 to 1, not {given!r}")] = 0.5

A rule between fields is a `model_validator` that raises a `SteerlineError` itself. Defaults are not checked, so each
must be in its normal form. `dataclasses.replace` checks every field again, so a check must accept its own result.
A `Field` comes first among the checks, or goes inside `checked_as`: pydantic 2.9 moves it to the front.
"""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import UnionType
from typing import Annotated, Any, TypeVar, dataclass_transform

import pydantic.dataclasses
from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    FailFast,
    GetPydanticSchema,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from steerline_data.errors import SteerlineError

Record = TypeVar("Record")
Value = TypeVar("Value")

# Strict, so that "1" is no number, True is no 1, and bytes are no text.
_CONFIG = ConfigDict(strict=True, extra="forbid", arbitrary_types_allowed=True)


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def record(*, kw_only: bool = False, slots: bool = False) -> Callable[[type[Record]], type[Record]]:
    """Makes a class a frozen dataclass that checks its arguments."""

    def decorate(cls: type[Record]) -> type[Record]:
        checked = pydantic.dataclasses.dataclass(cls, config=_CONFIG, frozen=True, kw_only=kw_only, slots=slots)
        validate = checked.__init__

        def initialise(self: Record, /, *args: object, **kwargs: object) -> None:
            try:
                validate(self, *args, **kwargs)
            except ValidationError as error:
                raise _without_a_refusal(checked, error, args, kwargs) from None

        checked.__init__ = initialise  # type: ignore[method-assign, assignment]
        return checked  # type: ignore[return-value]

    return decorate


def _without_a_refusal(
    cls: type, error: ValidationError, args: Sequence[object], kwargs: Mapping[str, object]
) -> Exception:
    """Returns the error for a mistake that no `refusal` covers. A wrong call is a TypeError, as for any class."""
    signature = inspect.signature(cls)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as wrong_call:
        return TypeError(f"{cls.__name__}() {wrong_call}")
    first = error.errors()[0]
    field = first["loc"][0] if first["loc"] else cls.__name__
    if isinstance(field, int):  # it was passed by position
        field = list(signature.parameters)[field]
    return SteerlineError(f"{field} cannot be {first['input']!r:.60}")


def refusal(message: str, *, of_member: str | None = None) -> WrapValidator:
    """Turns a failure of the checks before it into a `SteerlineError`. An earlier refusal takes precedence.

    `message` is a format string of `field`, the field's name, and `given`, what the caller passed. `of_member` is for
    a mapping with one wrong value: there `key` is its key, and `given` is that value.
    """

    def validate(given: object, check: ValidatorFunctionWrapHandler, info: ValidationInfo) -> object:
        try:
            return check(given)
        except ValidationError as error:
            if of_member and isinstance(given, Mapping) and (path := error.errors()[0]["loc"]):
                raise SteerlineError(of_member.format(key=path[0], given=given[path[0]])) from None
            raise SteerlineError(message.format(field=info.field_name, given=given)) from None

    return WrapValidator(validate)


def checked_as(kind: object) -> GetPydanticSchema:
    """Checks a field as `kind`, where its annotation names the wider type that callers may pass."""
    return GetPydanticSchema(lambda _annotated, handler: handler.generate_schema(kind))


def such_that(condition: Callable[[Value], object]) -> AfterValidator:
    """Requires that a condition holds of the value that the checks before it have made."""

    def validate(value: Value) -> Value:
        if not condition(value):
            raise ValueError("the condition does not hold")
        return value

    return AfterValidator(validate)


def one_of(names: Sequence[str]) -> PlainValidator:
    """Checks a string that must be one of `names`. In pydantic 2.9, a `Literal` would refuse NumPy's strings."""

    def validate(given: object, info: ValidationInfo) -> str:
        if not isinstance(given, str) or given not in names:
            raise SteerlineError(f"{info.field_name} {given!r:.40} is unknown; use one of {', '.join(names)}")
        return given

    return PlainValidator(validate)


def tuple_of(member: object) -> GetPydanticSchema:
    """Checks a list, an array or any other ordered collection of `member`, and makes it a tuple."""
    members = tuple[member, ...]  # type: ignore[valid-type]
    return checked_as(Annotated[members, FailFast(), BeforeValidator(_as_tuple)])


def list_of(member: object, described: str, name: str = "{field}") -> GetPydanticSchema:
    """Is `tuple_of` with the usual refusal. `described` names the members, as in "numbers"."""
    return checked_as(Annotated[object, tuple_of(member), refusal(_not_a_list(name, described))])


def listed(given: object, kind: type | UnionType, name: str, described: str) -> tuple[Any, ...]:
    """Returns the members of a function's argument that must be a list of `kind`, as `list_of` does for a field."""
    members = _as_tuple(given)
    if members is None or not all(isinstance(member, kind) for member in members):
        raise SteerlineError(_not_a_list(name, described).format(given=given))
    return members


def unwrapped(given: object) -> object:
    """Returns an array or a tensor as Python's own lists and numbers, and anything else as it is."""
    return given.tolist() if hasattr(given, "tolist") else given


def _as_tuple(given: object) -> tuple[object, ...] | None:
    """Returns None for what is no list. A string, a mapping, a set or a data frame would iterate misleadingly."""
    if isinstance(given, (list, tuple)):
        return tuple(given)
    if isinstance(given, str | bytes | Mapping | set | frozenset) or hasattr(given, "columns"):
        return None
    members = unwrapped(given)
    if isinstance(members, str) or not isinstance(members, Iterable):
        return None
    return tuple(members)


def _not_a_list(name: str, described: str) -> str:
    return name + " must be a list of " + described + ", not {given!r:.60}"


def given_fields(instance: Any) -> dict[str, object]:
    """Returns the fields that differ from their defaults, which are enough to make a record again."""
    given = {}
    for field in dataclasses.fields(instance):
        value = getattr(instance, field.name)
        if value != field.default:
            given[field.name] = value
    return given
