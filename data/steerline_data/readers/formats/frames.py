"""Tables that a program has in hand: polars frames, lazy or not, the data sets of `datasets`, and generated texts.

Neither library is imported: polars is slow to import, and datasets need not be installed.
"""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, Self, runtime_checkable

from steerline_data.errors import SteerlineError
from steerline_data.readers.formats.blocks import in_blocks, table_rows
from steerline_data.readers.formats.columns import UserTable
from steerline_data.store.manifest import MANIFEST
from steerline_data.store.results import Results, load
from steerline_data.store.single_file import load_file

if TYPE_CHECKING:
    import polars as pl

_ROWS_AT_ONCE = 4096
_CLASS_NAMES = {"polars": ("DataFrame", "LazyFrame"), "datasets": ("Dataset", "IterableDataset")}


@runtime_checkable
class _PolarsFrame(Protocol):
    def lazy(self) -> "pl.LazyFrame": ...


@runtime_checkable
class _DataSet(Protocol):
    def with_format(self, type: None) -> Self: ...

    def iter(self, batch_size: int) -> Iterable[Mapping[str, Sequence[object]]]: ...


def is_frame(given: object) -> bool:
    """Tells whether this is a table in hand, or results, or the path of results."""
    if isinstance(given, Results | os.PathLike):
        return True
    if isinstance(given, str):
        return os.path.isfile(Path(given, MANIFEST)) or (given.endswith(".parquet") and os.path.isfile(given))  # noqa: PTH113
    for kind in type(given).__mro__:
        package, _, _ = kind.__module__.partition(".")
        if kind.__name__ in _CLASS_NAMES.get(package, ()):
            return True
    return False


def frame_tables(frame: object, size: int | None) -> Iterator[UserTable]:
    """Returns the rows of something that `is_frame` accepts, in blocks of `size`, or for None in one."""
    if isinstance(frame, str | os.PathLike):
        name = Path(frame)
        records = generated_records(_open_results(name))
    elif isinstance(frame, Results):
        name = Path("the table of results")
        records = generated_records(frame)
    elif isinstance(frame, _PolarsFrame):
        name = Path("the frame")
        records = _polars_records(frame)
    else:
        assert isinstance(frame, _DataSet)
        name = Path("the data set")
        records = _data_set_records(frame)
    numbered = ((f"row {number}", record) for number, record in enumerate(records))
    return in_blocks(table_rows(name, numbered), [name], untyped=False, size=size)


def generated_records(results: Results) -> Iterator[dict[str, object]]:
    """Yields the rows of `complete`, and refuses the results of any other call."""
    if results.manifest.kind != "generate":
        raise SteerlineError(f"the results of a {results.manifest.kind} hold no prompts; only generated texts do")
    for batch in results.batches(_ROWS_AT_ONCE):
        yield from batch.iter_rows(named=True)


def _open_results(path: Path) -> Results:
    if not path.is_file():
        return load(path)
    try:
        return load_file(path)
    except SteerlineError as error:
        raise SteerlineError(f"{error}; read a file of prompts with sl.read_prompts") from None


def _polars_records(frame: _PolarsFrame) -> Iterator[dict[str, object]]:
    for batch in frame.lazy().collect_batches(chunk_size=_ROWS_AT_ONCE):
        yield from batch.iter_rows(named=True)


def _data_set_records(data_set: _DataSet) -> Iterator[dict[str, object]]:
    as_python_objects = data_set.with_format(None)
    for columns in as_python_objects.iter(_ROWS_AT_ONCE):
        for cells in zip(*columns.values(), strict=True):
            yield dict(zip(columns, cells, strict=True))
