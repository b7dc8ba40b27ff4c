"""GGUF control vectors, as llama.cpp, repeng and EasySteer have them."""

import re
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steerline_data.errors import SteerlineError
from steerline_data.files import atomic_write

MODEL_HINT = "model_hint"  # in a vector set's metadata: the kind of model, such as "llama"
NO_HINT = "unknown"
_ARCHITECTURE = "controlvector"
_DIRECTION = re.compile(r"direction\.(0|[1-9][0-9]{0,3})")  # added to the output of that block, counted from 0
_OURS = "steerline."  # before the keys of a set's metadata, which other readers pass over
_MOST_VALUES = 10_000


def read_gguf(path: Path) -> tuple[dict[int, NDArray[Any]], dict[str, str]]:
    """Each layer's row, and metadata."""
    import gguf  # slow to import, and seldom needed

    try:
        _check_header(path)
        reader = gguf.GGUFReader(path)
        architecture, hint = (
            reader.get_field(key) for key in ("general.architecture", f"{_ARCHITECTURE}.{MODEL_HINT}")
        )
        kind = architecture.contents() if architecture else None
        metadata = {MODEL_HINT: str(hint.contents())} if hint else {}
        for key, field in reader.fields.items():
            if key.startswith(_OURS):
                metadata[key.removeprefix(_OURS)] = str(field.contents())
    except (ValueError, IndexError, KeyError, OverflowError, RecursionError, OSError, struct.error) as error:
        raise SteerlineError(f"not a whole GGUF file ({error})") from None
    if kind != _ARCHITECTURE:
        raise SteerlineError(f"its architecture is {kind!r}, and a control vector's is {_ARCHITECTURE!r}")
    rows = {}
    for tensor in reader.tensors:
        if not (match := _DIRECTION.fullmatch(tensor.name)):
            raise SteerlineError(f"it has a tensor {tensor.name!r}; a control vector has only direction.LAYER")
        if tensor.data.dtype.kind != "f" or tensor.data.ndim != 1:
            raise SteerlineError(
                f"{tensor.name} is {tensor.tensor_type.name} of shape {list(tensor.data.shape)}; it must be one F32 row"
            )
        rows[int(match[1])] = tensor.data
    if not rows:
        raise SteerlineError("it has no directions")
    return rows, metadata


def write_gguf(path: Path, rows: NDArray[np.float32], hint: str, metadata: Mapping[str, str]) -> None:
    """Writes every filled row but that of layer 0, for which llama.cpp would refuse the whole file."""
    import gguf

    layers = [layer for layer in range(1, len(rows)) if rows[layer].any()]
    with atomic_write(path) as partial:
        writer = gguf.GGUFWriter(partial, _ARCHITECTURE)
        writer.add_string(f"{_ARCHITECTURE}.{MODEL_HINT}", hint)
        writer.add_uint32(f"{_ARCHITECTURE}.layer_count", len(layers))
        for key, value in metadata.items():
            writer.add_string(_OURS + key, value)
        for layer in layers:
            writer.add_tensor(f"direction.{layer}", rows[layer])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


def _check_header(path: Path) -> None:
    """Counts the header's values first: gguf's reader makes an array for each one that is claimed, there or not."""
    from gguf import GGUFReader, GGUFValueType

    claimed = 0
    with path.open("rb") as file:
        magic, version = file.read(4), file.read(4)
        if magic != b"GGUF":
            raise ValueError("it does not begin with GGUF")
        order = "<" if any(version[:2]) else ">"

        def number(code: str) -> int:
            return int(struct.unpack(order + code, file.read(struct.calcsize(order + code)))[0])

        def claim(count: int) -> int:
            nonlocal claimed
            if (claimed := claimed + count) > _MOST_VALUES:
                raise SteerlineError(
                    f"its header claims {claimed:,} values or more, and a control vector's has a few; "
                    "it is damaged, or it is a model"
                )
            return count

        def skip(kind: GGUFValueType) -> None:
            if kind == GGUFValueType.ARRAY:
                inner = GGUFValueType(number("I"))
                for _ in range(claim(number("Q"))):
                    skip(inner)
            elif kind == GGUFValueType.STRING:
                file.seek(number("Q") + file.tell())
            else:
                file.read(np.dtype(GGUFReader.gguf_scalar_to_np[kind]).itemsize)

        claim(number("Q"))  # tensors
        for _ in range(claim(number("Q"))):
            skip(GGUFValueType.STRING)
            skip(GGUFValueType(number("I")))
