"""safetensors, the format of a vector set. A file is its header's length, the header as JSON, and the tensors."""

import json
from pathlib import Path

import numpy as np
import safetensors
from numpy.typing import NDArray

from steerline_data.errors import SteerlineError

FEATURE_PROBE = "steerline_feature_probe"  # in the metadata of a probe of an SAE's features
_LENGTH_BYTES = 8
_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2"}


def is_safetensors(path: Path) -> bool:
    """Tells by the content and not by the ending, since earlier releases saved a set under any ending."""
    with path.open("rb") as file:
        header_length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        return file.read(1) == b"{" and header_length < path.stat().st_size


def parse_safetensors(data: bytes) -> tuple[dict[str, NDArray[np.floating]], dict[str, str]]:
    """Returns the tensors, in the order of their names, and the metadata."""
    try:
        stored = sorted(safetensors.deserialize(data))
        metadata = _metadata(data)
        if FEATURE_PROBE in metadata:
            raise SteerlineError(
                "it is a probe of an SAE's features, and no direction among states; `vectors evaluate` and "
                '`Fitted.load` read it, and a steer takes one of its features as {"sae": NAME, "feature": N}'
            )
        tensors = {
            name: _numbers(name, tensor["dtype"], tensor["data"]).reshape(tensor["shape"]) for name, tensor in stored
        }
    except (safetensors.SafetensorError, ValueError) as error:
        raise SteerlineError(f"not a safetensors file ({error})") from None
    return tensors, metadata


def _metadata(data: bytes) -> dict[str, str]:
    header_length = int.from_bytes(data[:_LENGTH_BYTES], "little")
    header = json.loads(data[_LENGTH_BYTES : _LENGTH_BYTES + header_length])
    return header.get("__metadata__") or {}


def _numbers(name: str, dtype: str, data: bytes) -> NDArray[np.floating]:
    if dtype == "BF16":  # NumPy has no bfloat16, which is the upper half of a float32
        upper_halves = np.frombuffer(data, "<u2")
        return (upper_halves.astype(np.uint32) << 16).view(np.float32)
    if dtype not in _DTYPES:
        raise SteerlineError(f"vector {name!r} is {dtype}; save it as float32")
    return np.frombuffer(data, _DTYPES[dtype])
