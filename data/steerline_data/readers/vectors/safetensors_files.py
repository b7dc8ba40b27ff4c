"""safetensors, the format of a vector set."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from numpy.typing import NDArray

from steerline_data.errors import SteerlineError

_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}


def is_safetensors(path: Path) -> bool:
    """Goes by the content, a header's length and then the header: earlier releases saved a set under any ending."""
    with path.open("rb") as file:
        start = file.read(9)
    return start[8:] == b"{" and int.from_bytes(start[:8], "little") < path.stat().st_size


def parse_safetensors(data: bytes) -> tuple[dict[str, NDArray[Any]], dict[str, str]]:
    """The tensors, by name, and the metadata."""
    try:
        tensors = {name: _array(name, tensor) for name, tensor in sorted(safetensors.deserialize(data))}
    except (safetensors.SafetensorError, ValueError) as error:
        raise SteerlineError(f"not a safetensors file ({error})") from None
    return tensors, json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")]).get("__metadata__") or {}


def _array(name: str, tensor: dict[str, Any]) -> NDArray[Any]:
    if tensor["dtype"] not in _DTYPES:
        raise SteerlineError(f"vector {name!r} is {tensor['dtype']}; save it as float32")
    array = np.frombuffer(tensor["data"], _DTYPES[tensor["dtype"]]).reshape(tensor["shape"])
    # NumPy has no bfloat16, which is the upper half of a float32.
    return (array.astype(np.uint32) << 16).view(np.float32) if tensor["dtype"] == "BF16" else array
