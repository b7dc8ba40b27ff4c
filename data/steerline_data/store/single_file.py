"""A job whose result is one Parquet file. Its rows gather in a folder beside that file, from which it can resume."""

import filecmp
import shutil
import uuid
from itertools import count
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pydantic

from steerline_data.errors import SteerlineError, check_format
from steerline_data.files import writing
from steerline_data.store.folder import locked
from steerline_data.store.manifest import FORMAT, MANIFEST, Manifest, read_manifest, shard_path
from steerline_data.store.results import Results
from steerline_data.store.shards import MANIFEST_KEY, open_shard, table_file


def work_folder(out: Path) -> Path:
    return out.with_name(f"{out.name}.unfinished")


def is_shard(path: Path) -> bool:
    return path.name.startswith("part-") and (path.parent / MANIFEST).exists()


def load_file(path: Path) -> Results:
    try:
        with path.open("rb") as file:
            table = pq.read_table(file, page_checksum_verification=True)
        metadata = table.schema.metadata or {}
        manifest = Manifest.model_validate_json(metadata.get(MANIFEST_KEY, b""))
    except (OSError, ValueError, pa.ArrowException) as error:
        cause = "it has no manifest" if isinstance(error, pydantic.ValidationError) else str(error)
        raise SteerlineError(f"{path} is damaged, or is no file of Steerline results ({cause:.120})") from None
    check_format(manifest.format_version, FORMAT, path)
    if is_shard(path):
        raise SteerlineError(f"{path} is only one shard; give its folder")
    return Results(manifest, table)


def join_shards(out: Path) -> Path | None:
    """Turns the finished work folder into `out`. If other results were there, returns where they are now."""
    folder = work_folder(out)
    joined = folder / ".joined"
    aside = None
    with locked(folder), writing(out):
        manifest = read_manifest(folder)
        with table_file(joined, manifest.model_dump_json()) as writer:
            for rows in manifest.shards():
                with open_shard(shard_path(folder, rows), manifest) as file:
                    table = file.read()
                writer.write(table.replace_schema_metadata())
        if out.exists() and not filecmp.cmp(out, joined, shallow=False):
            aside = _free_name_beside(out)
            out.rename(aside)
        joined.replace(out)
    hidden = out.with_name(f".{out.name}.{uuid.uuid4().hex}")
    with writing(folder):
        folder.rename(hidden)  # which is atomic, so that a kill leaves no half of a folder in the way
        shutil.rmtree(hidden)
    return aside


def _free_name_beside(out: Path) -> Path:
    """Returns the first of `out`.1, `out`.2 and so on that does not exist."""
    numbered = (out.with_name(f"{out.name}.{number}") for number in count(1))
    return next(path for path in numbered if not path.exists())
