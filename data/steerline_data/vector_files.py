"""Other tools' vector files: GGUF control vectors (llama.cpp, repeng, EasySteer) and NumPy's .npy."""

import re
from collections.abc import Sequence
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steerline_data.errors import SteerlineError
from steerline_data.files import written_whole

MODEL_HINT = "model_hint"  # in a vector set's metadata: the kind of model, such as "llama"
_ARCHITECTURE = "controlvector"
_DIRECTION = re.compile(r"direction\.(0|[1-9][0-9]{0,3})")  # added to the output of that block, counted from 0


def read_gguf(path: Path) -> tuple[dict[int, NDArray[np.float32]], dict[str, str]]:
    """Each layer's row, and metadata."""
    import gguf  # slow to import, and seldom needed

    try:
        reader = gguf.GGUFReader(path)
        architecture, hint = (
            reader.get_field(key) for key in ("general.architecture", f"{_ARCHITECTURE}.{MODEL_HINT}")
        )
        kind = architecture.contents() if architecture else None
        metadata = {MODEL_HINT: str(hint.contents())} if hint else {}
    except (ValueError, IndexError, KeyError, OverflowError) as error:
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
        rows[int(match[1])] = np.array(tensor.data, np.float32)
    if not rows:
        raise SteerlineError("it has no directions")
    return rows, metadata


def write_gguf(path: Path, rows: NDArray[np.float32], hint: str) -> list[int]:
    """Returns the layers written. llama.cpp refuses a whole file that has layer 0, so that one never is."""
    import gguf

    layers = [layer for layer in range(1, len(rows)) if rows[layer].any()]
    if not layers:
        raise SteerlineError("the vector has no row above layer 0, and a GGUF control vector cannot hold layer 0")
    with written_whole(path) as partial:
        writer = gguf.GGUFWriter(partial, _ARCHITECTURE)
        writer.add_string(f"{_ARCHITECTURE}.{MODEL_HINT}", hint)
        writer.add_uint32(f"{_ARCHITECTURE}.layer_count", len(layers))
        for layer in layers:
            writer.add_tensor(f"direction.{layer}", rows[layer])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
    return layers


def read_npy(path: Path) -> NDArray[Any]:
    try:
        with path.open("rb") as file:
            array: NDArray[Any] = np.lib.format.read_array(file, allow_pickle=False)
    # NumPy parses the header as Python, and allocates what it says.
    except (ValueError, EOFError, SyntaxError, TokenError, TypeError, MemoryError) as error:
        raise SteerlineError(f"not a .npy file of numbers ({error})") from None
    if array.dtype.kind not in "fiu":
        raise SteerlineError(f"it holds {array.dtype}, not real numbers")
    return array


def place_rows(array: NDArray[Any], layers: Sequence[int] | None) -> NDArray[Any] | dict[int, NDArray[Any]]:
    """Gives layers to a bare array. Unless `layers` says otherwise, row `l` of [layers, hidden] is for layer `l`."""
    single = array.ndim == 1 or (array.ndim == 2 and len(array) == 1)
    if layers is None:
        if single:
            raise SteerlineError(
                "it is one row, and does not say for which layer; "
                "run `steerline vectors convert FILE OUT.safetensors --layers N`"
            )
        return array
    if single:
        return dict.fromkeys(layers, array)
    if array.ndim != 2 or len(array) != len(layers):
        raise SteerlineError(f"its shape is {list(array.shape)}, which is not one row for each of {len(layers)} layers")
    return dict(zip(layers, array, strict=True))
