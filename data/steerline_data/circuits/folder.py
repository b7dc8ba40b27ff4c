"""The files of a circuit's folder. docs/edges.md describes them."""

import json
from pathlib import Path

import polars as pl
import pyarrow as pa
import pydantic

from steerline_data import schemas
from steerline_data.errors import SteerlineError, check_format

FORMAT = 1
DESCRIPTION = "_circuit.json"
EDGES = "edges.parquet"
RUNS = "runs.parquet"
FAITHFULNESS = "faithfulness.parquet"  # this and the picture are for people and other tools, and are not read back
PICTURE = "circuit.png"

RANKED_EDGES = pa.schema([*schemas.EDGE, ("score", pa.float64())])
_SCHEMAS = {EDGES: RANKED_EDGES, RUNS: schemas.FAITHFULNESS}


class Description(pydantic.BaseModel, frozen=True):
    """What was run."""

    format_version: int = FORMAT
    model: str
    revision: str
    architecture: str
    dtype: str
    layers: int
    heads: int
    kv_heads: int
    method: str | None  # by which these pairs scored the edges; None if the edges were given
    choices: list[str]
    values: list[float]
    template_options: dict[str, object]
    bos: bool
    input_hash: str  # of the pairs
    skipped: dict[int, str]  # the ids of the pairs that were empty or too long, by row


def read_description(folder: Path) -> Description:
    path = folder / DESCRIPTION
    if not path.is_file():
        raise SteerlineError(f"{folder} is not a folder that `circuit` made: there is no {path}")
    try:
        stored = json.loads(path.read_bytes())
        check_format(stored["format_version"], FORMAT, path)
        return Description.model_validate(stored)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise _damaged(path, f"{first['loc'][0]}: {first['msg']}") from None
    except (ValueError, KeyError, TypeError, RecursionError):
        raise _damaged(path, "it is not a JSON object with a format_version") from None


def read_table(folder: Path, name: str) -> pl.DataFrame:
    """Reads `EDGES` or `RUNS`."""
    path = folder / name
    schema = pl.DataFrame(_SCHEMAS[name].empty_table()).schema
    if not path.is_file():
        raise _damaged(folder, f"it has no {name}")
    try:
        table = pl.read_parquet(path.read_bytes()).select(schema.names()).cast(schema)
    except pl.exceptions.PolarsError:
        raise _damaged(path, f"it is no Parquet table of {', '.join(schema)}") from None
    if table.is_empty():
        raise _damaged(path, "it has no rows")
    return table


def _damaged(path: Path, cause: str) -> SteerlineError:
    return SteerlineError(f"{path} is damaged ({cause}); restore the folder from a copy, or find the circuit again")
