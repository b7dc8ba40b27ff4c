"""Flags that several commands share, declared once as the fields of a dataclass."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Annotated, get_args, get_origin


class Without:
    """In `Annotated[SomeFlags, Without("name")]`, says that a command lacks those flags. They keep their defaults."""

    def __init__(self, *names: str) -> None:
        self.names = names


@dataclasses.dataclass(frozen=True)
class _FlagGroup:
    make: Callable[..., object]  # the dataclass
    flags: list[inspect.Parameter]


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the fields of each dataclass that `command` takes, and calls it with the dataclass."""
    groups: dict[str, _FlagGroup] = {}
    flags: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if group := _group_of(parameter):
            groups[name] = group
            flags += group.flags
        else:
            flags.append(parameter)

    @functools.wraps(command)
    def call_with_groups(**arguments: object) -> None:
        for name, group in groups.items():
            fields = {flag.name: arguments.pop(flag.name) for flag in group.flags}
            arguments[name] = group.make(**fields)
        command(**arguments)

    # As keywords, flags with and without defaults may come in any order.
    signature = inspect.Signature([flag.replace(kind=inspect.Parameter.KEYWORD_ONLY) for flag in flags])
    call_with_groups.__signature__ = signature  # type: ignore[attr-defined]
    call_with_groups.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return call_with_groups


def _group_of(parameter: inspect.Parameter) -> _FlagGroup | None:
    """Returns the group of flags that a command's parameter stands for, or None if it is a single flag."""
    annotated = parameter.annotation
    left_out: tuple[str, ...] = ()
    if get_origin(annotated) is Annotated:
        annotated, note = get_args(annotated)
        if isinstance(note, Without):
            left_out = note.names
    if not dataclasses.is_dataclass(annotated) or not isinstance(annotated, type):
        return None
    fields = inspect.signature(annotated).parameters.values()
    return _FlagGroup(annotated, [field for field in fields if field.name not in left_out])
