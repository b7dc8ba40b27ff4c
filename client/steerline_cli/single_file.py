"""Turning a job's folder of shards into the one file that `--out FILE.parquet` asks for."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow.parquet as pq

from steerline_data.errors import SteerlineError
from steerline_data.store import read_manifest, shard_path, table_file
from steerline_data.user_tables import expand


@contextmanager
def write_single_file(out: Path | None, sources: list[Path]) -> Iterator[Path]:
    """Gives a scratch folder to fill. If there is an `out`, the folder's rows go there when the block ends well."""
    if out is not None:
        check_out(out, ".parquet", *sources)
    with tempfile.TemporaryDirectory(dir=out and out.parent, prefix=".steerline-") as scratch:
        folder = Path(scratch)
        yield folder
        if out is not None:
            manifest = read_manifest(folder)
            with table_file(out, manifest) as file:
                for rows in manifest.shards():
                    file.write(pq.read_table(shard_path(folder, rows)).replace_schema_metadata())


def check_out(out: Path, suffix: str, *sources: Path) -> None:
    """Finds out before the work, and not after it, that its result cannot go to `out`."""
    if out.suffix != suffix or out.is_dir():
        raise SteerlineError(f"--out must name a {suffix} file, not {out}")
    if out.resolve() in [source.resolve() for source in expand(sources)]:
        raise SteerlineError(f"--out would overwrite the input, {out}")
    out.parent.mkdir(parents=True, exist_ok=True)
