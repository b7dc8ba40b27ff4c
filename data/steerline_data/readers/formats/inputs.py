"""What a table can be read from: a file, standard input, or texts that were typed in the command."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

STANDARD_INPUT = Path("-")


@dataclass(frozen=True)
class Typed:
    """A small table whose cells are the values of flags."""

    name: str  # what a message calls it, such as "--prompt"
    columns: Mapping[str, Sequence[str]]


Input = Path | Typed


def files_among(inputs: Sequence[Input]) -> list[Path]:
    """Returns the inputs that can be opened again, and by another process."""
    return [given for given in inputs if isinstance(given, Path) and given != STANDARD_INPUT]
