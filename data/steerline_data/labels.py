"""The caller's own columns, carried from the prompts into the output."""

from collections.abc import Iterable, Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from steerline_data.errors import SteerlineError

Labels = Mapping[str, Iterable[object]] | Sequence[str]  # or, for prompts that are a table, the names of its columns


def label_table(labels: Labels | None, rows: int) -> pa.Table | None:
    """Returns the labels as a table with a row for each of `rows` prompts, or None if there are none."""
    if not isinstance(labels, Mapping | None):
        raise SteerlineError(f"labels must map each column's name to a value for each prompt, not {labels!r:.60}")
    columns = {}
    for name, values in (labels or {}).items():
        try:
            columns[name] = pa.array(list(values))
        except (pa.ArrowException, OverflowError) as error:
            raise SteerlineError(f"column {name!r} must hold values of one type ({error})") from None
        if len(columns[name]) != rows:
            raise SteerlineError(f"column {name!r} has {len(columns[name])} values for {rows} prompts")
    return pa.table(columns) if columns else None


def with_labels(table: pa.Table, labels: pa.Table | None, rows: Sequence[int] | None = None) -> pa.Table:
    """Adds to each of the table's rows the labels of its prompt. `labels` is for `rows`, or else for every row."""
    if labels is None:
        return table
    if rows is None:
        label_indices = table["row"]
    elif isinstance(rows, range):
        label_indices = pc.subtract(table["row"], rows.start)
    else:
        label_indices = pc.index_in(table["row"], pa.array(rows, pa.int64()))
    taken = labels.take(label_indices)
    for name in labels.column_names:
        if name.lower() in table.column_names:
            raise SteerlineError(f"cannot keep a column named {name!r}: the output has its own; rename it")
        table = table.append_column(name, taken[name])
    return table
