"""Vector sets: named directions, one row for each layer, kept as safetensors."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import ArrayLike, NDArray

from steerline_data.errors import SteerlineError, about, check_format
from steerline_data.files import written_whole
from steerline_data.layers import parse_layers
from steerline_data.vector_files import place_rows, read_gguf, read_npy

FORMAT = 1
TORCH_SUFFIXES = (".pt", ".pth")  # only the command reads these, as it takes torch
Rows = NDArray[np.float32]  # [layers, hidden]


class Vectors(Mapping[str, Rows]):
    """Maps each name to a read-only float32 array [layers, hidden]. An all-zero row means no vector at that layer.

    A vector is given as such an array, or as `{layer: row}`. `a | b` joins two sets; `a + b`, `a - b`, `-a`, `a * 2`
    and `a / 2` work name by name.
    """

    __array_ufunc__ = None  # so that `np.float32(2) * vectors` comes to __rmul__

    def __init__(
        self, vectors: Mapping[str, ArrayLike | Mapping[int, ArrayLike]], metadata: Mapping[str, str] | None = None
    ) -> None:
        self._rows: dict[str, Rows] = {}
        self.metadata = {str(key): str(value) for key, value in (metadata or {}).items()}
        for name, given in vectors.items():
            if not isinstance(name, str) or not name or name == "__metadata__":
                raise SteerlineError(f"{name!r} cannot be a vector's name")
            with about(f"vector {name!r}"):
                self._rows[name] = _as_rows(given)
        widths = {rows.shape[1] for rows in self._rows.values()}
        if len(widths) != 1:
            raise SteerlineError(f"a vector set needs one or more vectors of one width; found widths {sorted(widths)}")
        self.hidden: int = widths.pop()

    def __getitem__(self, name: str) -> Rows:
        return self._rows[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Vectors) and self.hash == other.hash

    def __repr__(self) -> str:
        return f"Vectors({', '.join(f'{name}: {list(rows.shape)}' for name, rows in self.items())})"

    def layers(self, name: str) -> list[int]:
        """The layers at which the vector has a row."""
        return [int(layer) for layer in np.flatnonzero(self[name].any(axis=1))]

    @cached_property
    def hash(self) -> str:
        """Names this set on a server: SHA-256 over its names, shapes and bytes."""
        digest = hashlib.sha256()
        for name in sorted(self):
            digest.update(json.dumps([name, *self[name].shape]).encode())
            digest.update(self[name].data)
        return digest.hexdigest()

    def save(self, path: str | os.PathLike[str]) -> None:
        with written_whole(Path(path)) as partial:
            partial.write_bytes(self._to_bytes())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Vectors":
        """Reads a vector set, or a .gguf or .npy file as one vector that is named after the file."""
        path = Path(path)
        try:
            with about(str(path)):
                if path.suffix == ".gguf":
                    rows, metadata = read_gguf(path)
                    return cls({path.stem: rows}, metadata)
                if path.suffix == ".npy":
                    return cls({path.stem: place_rows(read_npy(path), None)})
                if path.suffix in TORCH_SUFFIXES:
                    raise SteerlineError("convert it first, with `steerline vectors convert FILE OUT.safetensors`")
                return cls._from_bytes(path.read_bytes())
        except OSError as error:
            raise SteerlineError(f"cannot read {path}: {error.strerror}") from None

    def _to_bytes(self) -> bytes:
        return safetensors.numpy.save(self._rows, self.metadata | {"format_version": str(FORMAT)})

    @classmethod
    def _from_bytes(cls, data: bytes) -> "Vectors":
        try:
            tensors = dict(safetensors.deserialize(data))
        except safetensors.SafetensorError as error:
            raise SteerlineError(f"not a safetensors file ({error})") from None
        metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")]).get("__metadata__") or {}
        check_format(metadata.pop("format_version", FORMAT), FORMAT, "the vector set")
        for name, tensor in tensors.items():
            if tensor["dtype"] != "F32":
                raise SteerlineError(f"vector {name!r} is {tensor['dtype']}; save it as float32")
        rows = {name: np.frombuffer(t["data"], "<f4").reshape(t["shape"]) for name, t in sorted(tensors.items())}
        return cls(rows, metadata)

    def __or__(self, other: "Vectors") -> "Vectors":
        if clash := sorted(self.keys() & other.keys()):
            raise SteerlineError(f"both sets have a vector named {clash[0]!r}; rename one")
        return Vectors({**self, **other})

    def __add__(self, other: "Vectors") -> "Vectors":
        if self.keys() != other.keys() or self.hidden != other.hidden:
            raise SteerlineError(f"cannot add {self} and {other}: names and widths must match (`|` joins two sets)")
        sums = {}
        for name in self:
            shorter, longer = sorted((self[name], other[name]), key=len)
            sums[name] = longer.copy()
            sums[name][: len(shorter)] += shorter
        return Vectors(sums)

    def __sub__(self, other: "Vectors") -> "Vectors":
        return self + -other

    def __neg__(self) -> "Vectors":
        return self._each(np.negative)

    def __mul__(self, factor: float) -> "Vectors":
        return self._each(lambda rows: rows * factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> "Vectors":
        return self._each(lambda rows: rows / divisor)

    def _each(self, change: Callable[[Rows], Any]) -> "Vectors":
        return Vectors({name: change(rows) for name, rows in self.items()})


def combined_hash(*hashes: str) -> str:
    """What a manifest records of the sets that a request could draw on."""
    return "+".join(sorted(set(hashes) - {""}))


def _as_rows(given: ArrayLike | Mapping[int, ArrayLike]) -> Rows:
    try:
        with np.errstate(over="ignore"):
            if isinstance(given, Mapping):
                layers = np.array(parse_layers(given.keys()))
                present = np.stack([np.atleast_1d(np.asarray(row, np.float32).squeeze()) for row in given.values()])
                rows = np.zeros((layers.max() + 1, *present.shape[1:]), np.float32)
                rows[layers] = present
            else:
                rows = np.asarray(given, np.float32).copy(order="C")
    except (TypeError, ValueError, RuntimeError) as error:
        raise SteerlineError(f"its rows must be float arrays of one width, on the CPU ({error})") from None
    if rows.ndim != 2 or not rows.size:
        raise SteerlineError(f"its shape is {list(rows.shape)}; give [layers, hidden], or {{layer: row}} in Python")
    if not np.isfinite(rows).all():
        raise SteerlineError(f"layer {np.argmin(np.isfinite(rows).all(axis=1))} holds NaN or infinity")
    rows.flags.writeable = False
    return rows
