"""Vector sets: named directions, one row for each layer, kept as safetensors."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import ArrayLike, NDArray

from steerline_data.errors import SteerlineError, check_format, error_context
from steerline_data.files import atomic_write
from steerline_data.layers import LayerSpec, parse_layers
from steerline_data.readers.vectors.arrays import as_float32
from steerline_data.readers.vectors.formats import read_vector_file
from steerline_data.readers.vectors.gguf_files import MODEL_HINT
from steerline_data.readers.vectors.layout import Placed
from steerline_data.sites import STREAM, check_site, space_of

FORMAT = 2  # a set of heads or neurons has it, since a reader of version 1 would put those into the stream
_SITE = "steerline_site"  # in a file's metadata
_MODEL_RECORD = ("model", "architecture", "model_layers")  # the metadata that says which model a set was made on
_MOST_LAYERS = 10_000
Rows = NDArray[np.float32]  # [layers, hidden]


class Vectors(Mapping[str, Rows]):
    """Maps each name to a read-only float32 array [layers, hidden]. An all-zero row means no vector at that layer.

    A vector is given as such an array or torch tensor, or as `{layer: row}`. `a | b` joins two sets; `a + b`,
    `a - b`, `-a`, `a * 2` and `a / 2` work name by name. A set with a `site` is refused at the sites of other spaces.
    """

    __array_ufunc__ = None  # so that `np.float32(2) * vectors` comes to __rmul__

    def __init__(
        self,
        vectors: Mapping[str, ArrayLike | Mapping[int, ArrayLike]],
        metadata: Mapping[str, str] | None = None,
        *,
        site: str | None = None,
    ) -> None:
        self.site = None if site is None else check_site(site)
        self._rows: dict[str, Rows] = {}
        self.metadata = {str(key): str(value) for key, value in (metadata or {}).items()}
        for name, given in vectors.items():
            if not isinstance(name, str) or not name or name == "__metadata__":
                raise SteerlineError(f"{name!r} cannot be a vector's name")
            with error_context(f"vector {name!r}"):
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

    @property
    def space(self) -> str:
        return space_of(self.site) if self.site else STREAM

    @property
    def nbytes(self) -> int:
        return sum(rows.nbytes for rows in self.values())

    @cached_property
    def hash(self) -> str:
        """Names this set on a server: SHA-256 over its space, names, shapes and bytes."""
        digest = hashlib.sha256(b"" if self.space == STREAM else self.space.encode())
        for name in sorted(self):
            digest.update(json.dumps([name, *self[name].shape]).encode())
            digest.update(self[name].data)
        return digest.hexdigest()

    def save(self, path: str | os.PathLike[str]) -> None:
        with atomic_write(Path(path)) as partial:
            partial.write_bytes(self._to_bytes())

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, layers: LayerSpec | None = None) -> "Vectors":
        """Reads a vector set, or another tool's file. `layers` is for rows whose layers the file does not give."""
        path = Path(path)
        chosen = None if layers is None else parse_layers(layers)
        if chosen == "all":
            raise SteerlineError("layers must list them, as in 0-31: the file does not say how many the model has")
        try:
            with error_context(str(path)):
                return cls._from_stored(*read_vector_file(path, chosen))
        except OSError as error:
            raise SteerlineError(f"cannot read {path}: {error.strerror}") from None

    def drop_embeddings(self) -> "Vectors":
        """Moves each row down a layer, for vectors that count the embeddings as row 0, as `hidden_states` does."""
        if empty := [name for name, rows in self.items() if not rows[1:].any()]:
            raise SteerlineError(f"vector {empty[0]!r} has no row but the embeddings'")
        return Vectors({name: rows[1:] for name, rows in self.items()}, self.metadata, site=self.site)

    def only(self, names: Iterable[str]) -> "Vectors":
        """The set less its other vectors."""
        return Vectors({name: self[name] for name in names}, self.metadata, site=self.site)

    def for_any_model(self) -> "Vectors":
        """The same vectors without the record of their model, so that they steer any model that they fit."""
        metadata = {key: value for key, value in self.metadata.items() if key not in (*_MODEL_RECORD, "revision")}
        return Vectors(self, metadata, site=self.site)

    def check_made_for(self, model: str, architecture: str, layers: int) -> None:
        """Refuses a model of another architecture or depth than the one recorded. A fine-tune has the same."""
        if "architecture" not in self.metadata:
            return
        recorded = self.metadata["architecture"], self.metadata.get("model_layers", str(layers))
        if recorded != (architecture, str(layers)):
            raise SteerlineError(
                f"vector {next(iter(self))!r} was made on {self.metadata.get('model', 'a model')} ({recorded[0]}, "
                f"{recorded[1]} layers), and would mean nothing in {model} ({architecture}, {layers} layers); to use "
                "it anyway, take `vectors.for_any_model()`, or run `steerline vectors convert FROM TO --any-model`"
            )

    def _to_bytes(self) -> bytes:
        ours = {"format_version": "1" if self.space == STREAM else str(FORMAT)}
        return safetensors.numpy.save(self._rows, self.metadata | ours | ({_SITE: self.site} if self.site else {}))

    @classmethod
    def _from_stored(cls, vectors: Mapping[str, Placed], metadata: dict[str, str]) -> "Vectors":
        # What `vectors extract` wrote before there were sites, and control vectors, are of a block's output.
        of_blocks = {"format_version", "method"} <= metadata.keys() or MODEL_HINT in metadata
        check_format(metadata.pop("format_version", FORMAT), FORMAT, "the vector set")
        return Vectors(vectors, metadata, site=metadata.pop(_SITE, "resid_post" if of_blocks else None))

    def __or__(self, other: "Vectors") -> "Vectors":
        if clash := sorted(self.keys() & other.keys()):
            raise SteerlineError(f"both sets have a vector named {clash[0]!r}; rename one")
        return Vectors({**self, **other}, self._model_with(other), site=self._site_with(other))

    def __add__(self, other: "Vectors") -> "Vectors":
        if self.keys() != other.keys() or self.hidden != other.hidden:
            raise SteerlineError(f"cannot add {self} and {other}: names and widths must match (`|` joins two sets)")
        sums = {}
        for name in self:
            shorter, longer = sorted((self[name], other[name]), key=len)
            sums[name] = longer.copy()
            sums[name][: len(shorter)] += shorter
        return Vectors(sums, self._model_with(other), site=self._site_with(other))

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
        return Vectors({name: change(rows) for name, rows in self.items()}, self._model(), site=self.site)

    def _model(self) -> dict[str, str]:
        return {key: self.metadata[key] for key in _MODEL_RECORD if key in self.metadata}

    def _model_with(self, other: "Vectors") -> dict[str, str]:
        """What is made of two sets is held to the model of either."""
        own = self._model()
        if "architecture" not in own:
            return other._model() or own
        if "model_layers" in own:
            other.check_made_for(
                own.get("model", "the other set's model"), own["architecture"], int(own["model_layers"])
            )
        return own

    def _site_with(self, other: "Vectors") -> str | None:
        if self.site and other.site and self.space != other.space:
            raise SteerlineError(f"one set is of {self.space} and the other of {other.space}; pass them as two sets")
        return self.site or other.site


def combined_hash(*hashes: str) -> str:
    """What a manifest records of the sets that a request could draw on."""
    return "+".join(sorted({one for joined in hashes for one in joined.split("+")} - {""}))


def _as_rows(given: ArrayLike | Mapping[int, ArrayLike]) -> Rows:
    try:
        if isinstance(given, Mapping):
            layers = np.array(parse_layers(given.keys()))
            if layers.max() >= _MOST_LAYERS:
                raise SteerlineError(f"layer {layers.max()} is beyond any model's; the keys must be layers")
            present = np.stack([np.atleast_1d(as_float32(row).squeeze()) for row in given.values()])
            if present.ndim != 2:
                raise ValueError(f"each has the shape {list(present.shape[1:])}")
            rows = np.zeros((layers.max() + 1, present.shape[1]), np.float32)
            rows[layers] = present
        else:
            rows = as_float32(given).copy(order="C")
    except (TypeError, ValueError, RuntimeError) as error:
        raise SteerlineError(f"its rows must be float arrays of one width ({error})") from None
    if rows.ndim != 2 or not rows.size:
        raise SteerlineError(f"its shape is {list(rows.shape)}; give [layers, hidden], or {{layer: row}} in Python")
    if not np.isfinite(rows).all():
        raise SteerlineError(f"layer {np.argmin(np.isfinite(rows).all(axis=1))} holds NaN or infinity")
    rows.flags.writeable = False
    return rows
