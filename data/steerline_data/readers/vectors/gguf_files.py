"""GGUF control vectors, as llama.cpp, repeng and EasySteer have them.

The package gguf is imported where it is used: that is slow, and seldom needed.
"""

import re
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, Literal

import numpy as np
from numpy.typing import NDArray

from steerline_data.errors import SteerlineError
from steerline_data.files import atomic_write

if TYPE_CHECKING:
    import gguf

MODEL_HINT = "model_hint"  # in a vector set's metadata: the kind of model, such as "llama"
NO_HINT = "unknown"
_ARCHITECTURE = "controlvector"
_HINT_FIELD = f"{_ARCHITECTURE}.{MODEL_HINT}"
_DIRECTION = re.compile(r"direction\.(0|[1-9][0-9]{0,3})")  # added to the output of that block, counted from 0
_OUR_PREFIX = "steerline."  # before the keys of a set's metadata, which other readers pass over
_MOST_VALUES = 10_000  # in a header


def read_gguf(path: Path) -> tuple[dict[int, NDArray[np.floating]], dict[str, str]]:
    """Returns each layer's row, and the metadata."""
    import gguf

    try:
        with path.open("rb") as file:
            _HeaderCheck(file).run()
        reader = gguf.GGUFReader(path)
        field = reader.get_field("general.architecture")
        architecture = field.contents() if field else None
        metadata = _metadata(reader)
    except (ValueError, IndexError, KeyError, OverflowError, RecursionError, OSError, struct.error) as error:
        raise SteerlineError(f"not a whole GGUF file ({error})") from None
    if architecture != _ARCHITECTURE:
        raise SteerlineError(f"its architecture is {architecture!r}, and a control vector's is {_ARCHITECTURE!r}")
    return _directions(reader), metadata


def write_gguf(path: Path, rows: NDArray[np.float32], hint: str, metadata: Mapping[str, str]) -> None:
    """Writes every filled row of [layers, hidden] but that of layer 0, for which llama.cpp would refuse the file."""
    import gguf

    layers = [layer for layer in range(1, len(rows)) if rows[layer].any()]
    with atomic_write(path) as partial:
        writer = gguf.GGUFWriter(partial, _ARCHITECTURE)
        writer.add_string(_HINT_FIELD, hint)
        writer.add_uint32(f"{_ARCHITECTURE}.layer_count", len(layers))
        for key, value in metadata.items():
            writer.add_string(_OUR_PREFIX + key, value)
        for layer in layers:
            writer.add_tensor(f"direction.{layer}", rows[layer])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


def _metadata(reader: "gguf.GGUFReader") -> dict[str, str]:
    metadata = {}
    if hint := reader.get_field(_HINT_FIELD):
        metadata[MODEL_HINT] = str(hint.contents())
    for key, field in reader.fields.items():
        if key.startswith(_OUR_PREFIX):
            metadata[key.removeprefix(_OUR_PREFIX)] = str(field.contents())
    return metadata


def _directions(reader: "gguf.GGUFReader") -> dict[int, NDArray[np.floating]]:
    rows = {}
    for tensor in reader.tensors:
        match = _DIRECTION.fullmatch(tensor.name)
        if not match:
            raise SteerlineError(f"it has a tensor {tensor.name!r}; a control vector has only direction.LAYER")
        if tensor.data.dtype.kind != "f" or tensor.data.ndim != 1:
            raise SteerlineError(
                f"{tensor.name} is {tensor.tensor_type.name} of shape {list(tensor.data.shape)}; it must be one F32 row"
            )
        rows[int(match[1])] = tensor.data
    if not rows:
        raise SteerlineError("it has no directions")
    return rows


class _HeaderCheck:
    """Counts the values that a header claims: gguf's reader makes an array for each, whether it is there or not.

    A header is "GGUF", a version, the number of tensors, the number of fields, and each field's name, type and value.
    """

    def __init__(self, file: BinaryIO) -> None:
        if file.read(4) != b"GGUF":
            raise ValueError("it does not begin with GGUF")
        version = file.read(4)
        is_little_endian = any(version[:2])  # the version is a small number
        self._byte_order: Literal["<", ">"] = "<" if is_little_endian else ">"
        self._file = file
        self._claimed = 0

    def run(self) -> None:
        from gguf import GGUFValueType

        self._read_count()  # of tensors
        fields = self._read_count()
        for _ in range(fields):
            self._skip_value(GGUFValueType.STRING)  # the field's name
            self._skip_value(GGUFValueType(self._read_uint32()))

    def _skip_value(self, kind: "gguf.GGUFValueType") -> None:
        from gguf import GGUFReader, GGUFValueType

        if kind == GGUFValueType.ARRAY:
            kind_of_members = GGUFValueType(self._read_uint32())
            members = self._read_count()
            for _ in range(members):
                self._skip_value(kind_of_members)
        elif kind == GGUFValueType.STRING:
            length = self._read_uint64()
            self._file.seek(self._file.tell() + length)
        else:
            self._file.read(np.dtype(GGUFReader.gguf_scalar_to_np[kind]).itemsize)

    def _read_count(self) -> int:
        """Returns the number of values that follow, unless it takes the header's total over the limit."""
        count = self._read_uint64()
        self._claimed += count
        if self._claimed > _MOST_VALUES:
            raise SteerlineError(
                f"its header claims {self._claimed:,} values or more, and a control vector's has a few; "
                "it is damaged, or it is a model"
            )
        return count

    def _read_uint32(self) -> int:
        [number] = struct.unpack(f"{self._byte_order}I", self._file.read(4))
        return int(number)

    def _read_uint64(self) -> int:
        [number] = struct.unpack(f"{self._byte_order}Q", self._file.read(8))
        return int(number)
