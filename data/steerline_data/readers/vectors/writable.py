"""The formats in which a vector set can be saved, and what each can hold."""

from collections.abc import Sequence
from pathlib import Path

from steerline_data.errors import SteerlineError
from steerline_data.sites import STREAM

ENDINGS = (".safetensors", ".gguf")


def is_gguf(path: Path) -> bool:
    return path.suffix.lower() == ".gguf"


def check_writable(path: Path, space: str = STREAM, layers: Sequence[int] | None = None) -> None:
    """Refuses a path whose ending names no format that holds a vector of this space, with rows at these layers."""
    if path.suffix.lower() not in ENDINGS:
        raise SteerlineError(
            f"cannot write {path}: its ending decides the format, so it must end in {' or '.join(ENDINGS)}"
        )
    if path.is_dir():
        raise SteerlineError(f"cannot write {path}: it is a folder; name a file")
    if not is_gguf(path):
        return
    if space != STREAM:
        raise SteerlineError(
            f"a GGUF control vector is added to {STREAM}, and this set is of {space}; save it as .safetensors"
        )
    if layers is not None and not any(layer > 0 for layer in layers):
        raise SteerlineError(
            "the vector has no row above layer 0, and a GGUF control vector cannot hold layer 0; "
            "save it as .safetensors"
        )
