"""The tensors of a checkpoint's safetensors files, read and written one at a time."""

import json
import math
import struct
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open

_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_ALIGNMENT = 8  # bytes, to which a header is padded


class Stored(NamedTuple):
    """Where a tensor is, and its entry in that file's header."""

    file: Path
    dtype: torch.dtype
    dtype_name: str  # such as "BF16"
    shape: Sequence[int]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def list_tensors(files: Sequence[Path]) -> dict[str, Stored]:
    tensors = {}
    for path in files:
        with safe_open(path, framework="pt") as file:
            for name in file.offset_keys():
                mapped = file.get_tensor(name)  # whose bytes are not read
                tensors[name] = Stored(path, mapped.dtype, file.get_slice(name).get_dtype(), mapped.shape)
    return tensors


def read_tensor(name: str, stored: Stored) -> torch.Tensor:
    with safe_open(stored.file, framework="pt", backend="pread") as file:
        tensor: torch.Tensor = file.get_tensor(name)
    return tensor


def write_tensors(folder: Path, tensors: Mapping[str, Stored], tensor_named: Callable[[str], torch.Tensor]) -> None:
    """Writes a file for each that the tensors are in, and an index if there are several."""
    sources = sorted({stored.file for stored in tensors.values()})
    file_names = {source: f"model-{n:05}-of-{len(sources):05}.safetensors" for n, source in enumerate(sources, 1)}
    if len(sources) == 1:
        file_names = {sources[0]: _SINGLE_FILE}
    for source, file_name in file_names.items():
        of_this_file = {name: stored for name, stored in tensors.items() if stored.file == source}
        _write_file(folder / file_name, of_this_file, tensor_named)
    if len(sources) > 1:
        index = {
            "metadata": {"total_size": sum(stored.nbytes for stored in tensors.values())},
            "weight_map": {name: file_names[stored.file] for name, stored in tensors.items()},
        }
        (folder / _INDEX).write_text(json.dumps(index, indent=2), encoding="utf-8")


def _write_file(path: Path, tensors: Mapping[str, Stored], tensor_named: Callable[[str], torch.Tensor]) -> None:
    """Writes the format itself, since the library's `save_file` needs all the tensors in memory at once.

    A file is its header's length, the header in JSON, and then the tensors' bytes.
    """
    # With the widest elements first, every tensor starts at a multiple of its own element's size.
    names = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name in names:
        stored = tensors[name]
        stop = start + stored.nbytes
        header[name] = {"dtype": stored.dtype_name, "shape": list(stored.shape), "data_offsets": [start, stop]}
        start = stop
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % _ALIGNMENT)

    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(encoded)))
        file.write(encoded)
        for name in names:
            file.write(_bytes_of(tensor_named(name)))


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    """Returns the tensor's memory, without a copy. It is viewed as bytes first, since NumPy has no bfloat16."""
    as_bytes = tensor.reshape(-1).view(torch.uint8)
    return as_bytes.numpy().data
