"""One pair's rows of a patch: its prompt's own run, its source's, and then each point."""

from typing import Literal, NamedTuple

import pyarrow as pa

from steerline_data import schemas
from steerline_server.calls.patch_grid import PatchGrid
from steerline_server.calls.prompts import key_columns
from steerline_server.calls.score import Scores, score_columns
from steerline_server.engines.outputs import Output
from steerline_server.tokenization.tokens import Tokenizer


class PatchedPair(NamedTuple):
    grid: PatchGrid
    run: Literal["patched", "estimated"]  # what the rows of its points are called
    scored: Output  # with a case for each row that was run. Those come first.
    last_column: tuple[pa.Field, pa.Array] | None  # with an entry for every row


def patch_table(patched: PatchedPair, scores: Scores, tokenizer: Tokenizer) -> pa.Table:
    prompt = patched.grid.prompt
    labels = patched.grid.points.labels(patched.run, lambda position: tokenizer.text(prompt.context[position]))
    columns = {**key_columns([prompt], len(labels)), **dict(zip(labels.column_names, labels.columns, strict=True))}
    rows_not_run = len(labels) - scores.case_count
    for name, of_runs in score_columns([scores]).items():
        columns[name] = pa.concat_arrays([of_runs, pa.nulls(rows_not_run, of_runs.type)])

    fields = [*schemas.PATCH, *(field for field in labels.schema if field not in schemas.GRID_POINT)]
    table = pa.table(columns, pa.schema(fields))
    if patched.last_column is None:
        return table
    return table.append_column(*patched.last_column)
