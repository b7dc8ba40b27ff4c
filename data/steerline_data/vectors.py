"""Vector sets: named directions, one row for each layer, kept as safetensors."""

import hashlib
import json
import os
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path

import numpy as np
import safetensors.numpy
from numpy.typing import ArrayLike, NDArray

from steerline_data.errors import SteerlineError, check_format, error_context
from steerline_data.files import atomic_write
from steerline_data.layers import LayerSpec, format_layers, parse_layers
from steerline_data.model_records import joined_record, model_record, without_model
from steerline_data.readers.vectors.arrays import as_float32
from steerline_data.readers.vectors.formats import read_vector_file
from steerline_data.readers.vectors.gguf_files import MODEL_HINT, NO_HINT, write_gguf
from steerline_data.readers.vectors.layout import Placed
from steerline_data.readers.vectors.writable import check_writable, is_gguf
from steerline_data.sites import DEFAULT_SITE, STREAM, check_site, space_of

FORMAT = 2  # a set that is not of the stream has it, since a reader of version 1 would put it there
_SITE = "steerline_site"  # in a file's metadata
_LAYERS_OF = "steerline_layers_of."  # in a file's metadata, before a vector's name: "stated" or "assumed"
_MOST_LAYERS = 10_000
Rows = NDArray[np.float32]  # [layers, hidden]


class Vectors(Mapping[str, Rows]):
    """Maps each name to a read-only float32 array [layers, hidden]. An all-zero row means no vector at that layer.

    A vector is given as such an array or torch tensor, or as `{layer: row}`. `a | b` joins two sets; `a + b`,
    `a - b`, `-a`, `a * 2` and `a / 2` work name by name. A set with a `site` is refused at the sites of other spaces.

    `layers_assumed` names the vectors that came as a bare array, in which only a row's place gave its layer.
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
        if isinstance(vectors, Vectors):
            self.layers_assumed: frozenset[str] = vectors.layers_assumed
        else:
            bare_arrays = [name for name, given in vectors.items() if not isinstance(given, Mapping)]
            self.layers_assumed = frozenset(name for name in bare_arrays if _has_no_gap(self[name]))

    def __getitem__(self, name: str) -> Rows:
        return self._rows[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Vectors) and self.hash == other.hash

    def __repr__(self) -> str:
        shapes = ", ".join(f"{name}: {list(rows.shape)}" for name, rows in self.items())
        return f"Vectors({shapes})"

    def _repr_html_(self) -> str:
        from steerline_data.overviews.notebook import displayed
        from steerline_data.overviews.of_vectors import VectorsOverview
        from steerline_data.overviews.overview import NOTEBOOK_ROWS

        return displayed(self, lambda: VectorsOverview(self, NOTEBOOK_ROWS), with_picture=False)

    def layers(self, name: str) -> list[int]:
        """Returns the layers at which the vector has a row."""
        has_a_row = self[name].any(axis=1)  # [layers]
        return [int(layer) for layer in np.flatnonzero(has_a_row)]

    @property
    def space(self) -> str:
        """Names what the vectors are directions in: the residual stream, say, or the keys."""
        return space_of(self.site) if self.site else STREAM

    @property
    def nbytes(self) -> int:
        return sum(rows.nbytes for rows in self.values())

    @cached_property
    def hash(self) -> str:
        """Names this set on a server: SHA-256 over its space, names, shapes and bytes."""
        digest = hashlib.sha256()
        if self.space != STREAM:
            digest.update(self.space.encode())
        for name in sorted(self):
            digest.update(json.dumps([name, *self[name].shape]).encode())
            digest.update(self[name].data)
        return digest.hexdigest()

    def save(self, path: str | os.PathLike[str], *, model_hint: str | None = None) -> None:
        """Writes the format that the ending names: .safetensors, or .gguf, which records `model_hint`."""
        path = Path(path)
        check_writable(path, self.space)
        if is_gguf(path):
            self._save_gguf(path, model_hint or self.metadata.get(MODEL_HINT, NO_HINT))
        else:
            with atomic_write(path) as partial:
                partial.write_bytes(self._to_bytes())

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], *, layers: LayerSpec | None = None, name: str | None = None
    ) -> "Vectors":
        """Reads a vector set, or another tool's file.

        `layers` places rows whose layers the file does not give, and otherwise chooses the layers to keep.
        `name` picks one vector of several, or renames the only one.
        """
        path = Path(path)
        chosen = None if layers is None else parse_layers(layers)
        if chosen == "all":
            raise SteerlineError("layers must list them, as in 0-31: the file does not say how many the model has")
        try:
            with error_context(str(path)):
                vectors = cls._from_stored(*read_vector_file(path, chosen))
                if name is not None:
                    vectors = vectors._picked(name)
                return vectors if chosen is None else vectors.only_layers(chosen)
        except OSError as error:
            raise SteerlineError(f"cannot read {path}: {error.strerror}") from None

    def drop_embeddings(self) -> "Vectors":
        """Moves each row down a layer, for vectors that count the embeddings as row 0, as `hidden_states` does."""
        if empty := [name for name, rows in self.items() if not rows[1:].any()]:
            raise SteerlineError(f"vector {empty[0]!r} has no row but the embeddings'")
        moved = {name: rows[1:] for name, rows in self.items()}
        return _derived(moved, self.metadata, self.site, self.layers_assumed)

    def only(self, names: Iterable[str]) -> "Vectors":
        """Returns a set of the named vectors alone."""
        return _derived({name: self[name] for name in names}, self.metadata, self.site, self.layers_assumed)

    def renamed(self, name: str) -> "Vectors":
        """Returns the set's only vector, under another name."""
        if len(self) > 1:
            raise SteerlineError(f"the set has several vectors; pick one with `only` first: {', '.join(self)}")
        [rows] = self.values()
        layers_assumed = [name] if self.layers_assumed else []
        return _derived({name: rows}, self.metadata, self.site, layers_assumed)

    def only_layers(self, layers: LayerSpec) -> "Vectors":
        """Returns the set with its rows at other layers set to zero.

        Each vector keeps its depth, by which a server still knows one that counts the embeddings as a layer.
        """
        chosen = parse_layers(layers)
        if chosen == "all":
            return self
        kept = {}
        for name, rows in self.items():
            filled = self.layers(name)
            present = [layer for layer in chosen if layer in filled]
            absent = [layer for layer in chosen if layer not in filled]
            problem = f"vector {name!r} has no row at layers {format_layers(absent)}; it has {format_layers(filled)}"
            if not present:
                raise SteerlineError(f"{problem}, so choose among those")
            if absent:
                warnings.warn(problem, stacklevel=1)
            kept[name] = np.zeros_like(rows)
            kept[name][present] = rows[present]
        return _derived(kept, self.metadata, self.site, self.layers_assumed)

    def for_any_model(self) -> "Vectors":
        """Returns the same vectors without the record of their model, so that they steer any model that they fit."""
        return Vectors(self, without_model(self.metadata), site=self.site)

    def check_made_for(self, model: str, architecture: str, layers: int) -> None:
        """Refuses a model of another architecture or depth than the one recorded. A fine-tune has the same."""
        if "architecture" not in self.metadata:
            return
        recorded_model = self.metadata.get("model", "a model")
        recorded_architecture = self.metadata["architecture"]
        recorded_layers = self.metadata.get("model_layers", str(layers))
        if recorded_architecture != architecture or recorded_layers != str(layers):
            raise SteerlineError(
                f"vector {next(iter(self))!r} was made on {recorded_model} ({recorded_architecture}, {recorded_layers} "
                f"layers), and would mean nothing in {model} ({architecture}, {layers} layers); to use it anyway, "
                "take `vectors.for_any_model()`, or run `steerline vectors convert FROM TO --any-model`"
            )

    def _picked(self, name: str) -> "Vectors":
        """Returns the vector of that name, or else the only vector under that name."""
        if len(self) == 1:
            return self.renamed(name)
        if name not in self:
            raise SteerlineError(f"it has no vector {name!r}; choose one with --name: {', '.join(self)}")
        return self.only([name])

    def _save_gguf(self, path: Path, model_hint: str) -> None:
        if len(self) > 1:
            raise SteerlineError(
                "a GGUF file holds one vector; save the set as .safetensors or, with `only([NAME])` in Python, "
                f"choose one with --name: {', '.join(self)}"
            )
        [name] = self
        check_writable(path, self.space, self.layers(name))
        if 0 in self.layers(name):
            warnings.warn("layer 0 is left out, because llama.cpp refuses a file that has it", stacklevel=1)
        record = model_record(self.metadata)
        record.pop(MODEL_HINT, None)  # which has a field of its own
        write_gguf(path, self[name], model_hint, record)

    def _to_bytes(self) -> bytes:
        """Returns the set as a safetensors file, which is also how it travels to a server."""
        bookkeeping = {"format_version": "1" if self.space == STREAM else str(FORMAT)}
        if self.site:
            bookkeeping[_SITE] = self.site
        for name, rows in self.items():
            assumed = name in self.layers_assumed
            if assumed != _has_no_gap(rows):  # else a reader tells it from the rows
                bookkeeping[_LAYERS_OF + name] = "assumed" if assumed else "stated"
        return safetensors.numpy.save(self._rows, self.metadata | bookkeeping)

    @classmethod
    def _from_stored(cls, vectors: Mapping[str, Placed], metadata: dict[str, str]) -> "Vectors":
        """Makes a set from a file's tensors, and takes the keys that `_to_bytes` adds out of `metadata`."""
        # A file may name no site. If `vectors extract` wrote it, or it is a control vector, it is of a block's output.
        is_extracted = "format_version" in metadata and "method" in metadata
        is_control_vector = MODEL_HINT in metadata
        default_site = DEFAULT_SITE if is_extracted or is_control_vector else None
        check_format(metadata.pop("format_version", FORMAT), FORMAT, "the vector set")
        site = metadata.pop(_SITE, default_site)
        noted = {name: metadata.pop(f"{_LAYERS_OF}{name}", None) for name in vectors}
        stored = Vectors(vectors, metadata, site=site)
        stored.layers_assumed |= {name for name, note in noted.items() if note == "assumed"}
        stored.layers_assumed -= {name for name, note in noted.items() if note == "stated"}
        return stored

    def __or__(self, other: "Vectors") -> "Vectors":
        if clash := sorted(self.keys() & other.keys()):
            raise SteerlineError(f"both sets have a vector named {clash[0]!r}; rename one")
        return self._combined(other, {**self, **other})

    def __add__(self, other: "Vectors") -> "Vectors":
        if self.keys() != other.keys() or self.hidden != other.hidden:
            raise SteerlineError(f"cannot add {self} and {other}: names and widths must match (`|` joins two sets)")
        sums = {}
        for name in self:
            shorter, longer = sorted((self[name], other[name]), key=len)
            sums[name] = longer.copy()
            sums[name][: len(shorter)] += shorter
        return self._combined(other, sums)

    def __sub__(self, other: "Vectors") -> "Vectors":
        return self + -other

    def __neg__(self) -> "Vectors":
        return self._mapped(np.negative)

    def __mul__(self, factor: float) -> "Vectors":
        return self._mapped(lambda rows: rows * factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> "Vectors":
        return self._mapped(lambda rows: rows / divisor)

    def _mapped(self, change: Callable[[Rows], ArrayLike]) -> "Vectors":
        """Returns the set with `change` applied to each vector. Of the metadata, only its model's record holds."""
        changed = {name: change(rows) for name, rows in self.items()}
        return _derived(changed, model_record(self.metadata), self.site, self.layers_assumed)

    def _combined(self, other: "Vectors", rows: Mapping[str, Rows]) -> "Vectors":
        """Returns a set of `rows`, which were made from this set's and the other's."""
        assumed = self.layers_assumed | other.layers_assumed
        return _derived(rows, self._model_with(other), self._site_with(other), assumed)

    def _model_with(self, other: "Vectors") -> dict[str, str]:
        """Returns the model's record for a set that is made of two, and refuses two of different architectures."""
        record = model_record(self.metadata)
        if "architecture" in record and "model_layers" in record:
            model = record.get("model", "the other set's model")
            other.check_made_for(model, record["architecture"], int(record["model_layers"]))
        return joined_record(record, model_record(other.metadata))

    def _site_with(self, other: "Vectors") -> str | None:
        if self.site and other.site and self.space != other.space:
            raise SteerlineError(f"one set is of {self.space} and the other of {other.space}; pass them as two sets")
        return self.site or other.site


def combined_hash(*hashes: str) -> str:
    """Returns what a manifest records of the sets that a request could draw on. Each hash may itself be combined."""
    single_hashes = {single for combined in hashes for single in combined.split("+") if single}
    return "+".join(sorted(single_hashes))


def _derived(
    rows: Mapping[str, ArrayLike], metadata: Mapping[str, str], site: str | None, layers_assumed: Collection[str]
) -> Vectors:
    """Makes a set from other sets' arrays, whose form no longer shows whether their layers were stated."""
    derived = Vectors(rows, metadata, site=site)
    derived.layers_assumed = frozenset(name for name in derived if name in layers_assumed)
    return derived


def _has_no_gap(rows: Rows) -> bool:
    """Tells whether every row is filled. An all-zero row shows that the others were put at their layers."""
    return bool(rows.any(axis=1).all())


def _as_rows(given: ArrayLike | Mapping[int, ArrayLike]) -> Rows:
    """Returns a read-only copy of one vector."""
    try:
        rows = _placed_at_layers(given) if isinstance(given, Mapping) else as_float32(given).copy(order="C")
    except (TypeError, ValueError, RuntimeError) as error:
        raise SteerlineError(f"its rows must be float arrays of one width ({error})") from None
    if rows.ndim != 2 or not rows.size:
        raise SteerlineError(f"its shape is {list(rows.shape)}; give [layers, hidden], or {{layer: row}} in Python")
    is_finite = np.isfinite(rows).all(axis=1)  # [layers]
    if not is_finite.all():
        raise SteerlineError(f"layer {np.flatnonzero(~is_finite)[0]} holds NaN or infinity")
    rows.flags.writeable = False
    return rows


def _placed_at_layers(given: Mapping[int, ArrayLike]) -> Rows:
    """Turns `{layer: row}` into an array that is zero at the other layers, and ends at the last that is given."""
    layers = np.array(parse_layers(given.keys()))
    last_layer = layers.max()
    if last_layer >= _MOST_LAYERS:
        raise SteerlineError(f"layer {last_layer} is beyond any model's; the keys must be layers")
    # A row may come as [1, hidden], or as [1, 1, hidden].
    stacked = np.stack([np.atleast_1d(as_float32(row).squeeze()) for row in given.values()])  # [given layers, hidden]
    if stacked.ndim != 2:
        raise ValueError(f"each has the shape {list(stacked.shape[1:])}")
    rows = np.zeros((last_layer + 1, stacked.shape[1]), np.float32)
    rows[layers] = stacked
    return rows


def vector_layers(sets: Iterable[object]) -> dict[str, list[int]]:
    """Returns, by each vector's name, the layers at which it has a row. An SAE among the sets has no vectors."""
    return {name: vectors.layers(name) for vectors in sets if isinstance(vectors, Vectors) for name in vectors}
