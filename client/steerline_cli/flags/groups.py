"""Flags that several commands share, declared once as the fields of a dataclass."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the fields of each dataclass that `command` takes, and calls it with the dataclass."""
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: one.annotation for name, one in parameters.items() if dataclasses.is_dataclass(one.annotation)
    }

    @functools.wraps(command)
    def grouped(**flags: Any) -> None:
        for name, group in groups.items():
            flags[name] = group(**{field.name: flags.pop(field.name) for field in dataclasses.fields(group)})
        command(**flags)

    flat = [
        flag.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name, one in parameters.items()
        for flag in (inspect.signature(groups[name]).parameters.values() if name in groups else [one])
    ]
    grouped.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    grouped.__annotations__ = {flag.name: flag.annotation for flag in flat}
    return grouped
