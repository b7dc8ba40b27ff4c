"""A table in batches, for a loop or for a torch DataLoader, whose workers each take a share of the row groups."""

import sys
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

_SHUFFLE_BYTES = 256 << 20  # of row groups whose rows are mixed with one another
T = TypeVar("T")  # a batch, as a frame or as arrays
Arrays = dict[str, NDArray[np.generic] | list[object]]  # a batch's columns, by name


class RowGroup(NamedTuple):
    rows: int
    read: Callable[[list[str] | None], pa.Table]  # reads those columns, or for None all of them


class _LoaderWorker(NamedTuple):
    """One of the processes among which a DataLoader divides its work."""

    number: int
    workers: int
    epoch_seed: int  # the same in all of them, and new in each epoch


def _loader_worker() -> _LoaderWorker | None:
    """Returns this process's place in its DataLoader, if it is a worker of one."""
    torch_data = sys.modules.get("torch.utils.data")  # a caller that has a DataLoader has imported it
    info = torch_data.get_worker_info() if torch_data else None
    if info is None:
        return None
    return _LoaderWorker(info.id, info.num_workers, epoch_seed=info.seed - info.id)


class Batches(Generic[T]):
    """A table's batches. Each pass over them is an epoch, and has every row once."""

    def __init__(
        self, groups: list[RowGroup], size: int, shuffle: int | None, convert: Callable[[pa.Table], T]
    ) -> None:
        self._groups = groups
        self._size = size
        self._shuffle = shuffle  # a seed, or None for the table's own order
        self._convert = convert
        self._epochs = 0
        self._begun_by_next: Iterator[T] | None = None
        if torch_data := sys.modules.get("torch.utils.data"):
            torch_data.IterableDataset.register(Batches)

    def __next__(self) -> T:
        if self._begun_by_next is None:
            self._begun_by_next = iter(self)
        return next(self._begun_by_next)

    def __iter__(self) -> Iterator[T]:
        if self._begun_by_next:
            return self._begun_by_next
        worker = _loader_worker()
        # A worker may be a fresh copy in every epoch. Its own count then stays at 0, and its loader's seed changes.
        rng = np.random.default_rng([self._shuffle or 0, self._epochs, worker.epoch_seed if worker else 0])
        self._epochs += 1
        groups = self._groups
        if self._shuffle is not None:
            groups = [groups[index] for index in rng.permutation(len(groups))]
        if worker:
            groups = groups[worker.number :: worker.workers]
            rng = rng.spawn(worker.workers)[worker.number]
        return self._batches(groups, rng)

    def _batches(self, groups: list[RowGroup], rng: np.random.Generator) -> Iterator[T]:
        held: list[pa.Table] = []
        for group in groups:
            held.append(group.read(None))
            is_last = group is groups[-1]
            has_room_to_mix = self._shuffle is not None and sum(table.nbytes for table in held) < _SHUFFLE_BYTES
            if has_room_to_mix and not is_last:
                continue
            table = pa.concat_tables(held)
            if self._shuffle is not None:
                table = table.take(rng.permutation(len(table)))
            left_over = 0 if is_last else len(table) % self._size  # these rows wait for the next group's
            given = len(table) - left_over
            for start in range(0, given, self._size):
                yield self._convert(table.slice(start, self._size))
            # take() copies, where a slice would keep the whole table alive.
            held = [table.take(np.arange(given, len(table)))]


def to_arrays(table: pa.Table) -> Arrays:
    """Returns numbers as NumPy arrays, `activation` as [rows, width], and any other column as a list."""
    arrays: Arrays = {}
    for name, chunks in zip(table.column_names, table.columns, strict=True):
        column = chunks.combine_chunks()
        if name == "activation":
            arrays[name] = column.flatten().to_numpy().reshape(len(column), -1).copy()
        elif _is_number(column.type) and not column.null_count:
            arrays[name] = column.to_numpy(zero_copy_only=False, writable=True)
        else:
            arrays[name] = column.to_pylist()
    return arrays


def _is_number(data_type: pa.DataType) -> bool:
    return bool(pa.types.is_integer(data_type) or pa.types.is_floating(data_type) or pa.types.is_boolean(data_type))
