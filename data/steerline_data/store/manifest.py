"""A folder's manifest, and the names of its files."""

import json
from pathlib import Path
from typing import Any, Literal

import pydantic

from steerline_data.errors import SteerlineError, check_format
from steerline_data.files import atomic_write

FORMAT = 3
MANIFEST = "_manifest.json"
SHARD_ROWS = 256
Kind = Literal["score", "sweep", "dump", "generate", "loss", "patch"]
_HASHED = {"input_hash": "prompts or labels", "vectors_hash": "vectors", "skipped": "skipped rows"}


class Manifest(pydantic.BaseModel, frozen=True):
    """What a table holds and how it was made. Each shard carries it too, less `skipped` and `complete`."""

    format_version: int = FORMAT
    kind: Kind
    model: str
    revision: str
    dtype: str
    engine: str = ""  # this and the next two are recorded from format 3 on
    architecture: str = ""
    model_layers: int = 0
    request: dict[str, Any]
    input_hash: str
    vectors_hash: str = ""
    model_heads: int = 0  # in a dump of the site "heads"
    streamed: bool = False  # then each shard has the hash of its own input, and `rows` grows until it is complete
    rows: int = 0  # of the input
    shard_rows: int = SHARD_ROWS
    skipped: dict[int, str] = {}  # the ids of the rows that were too long or empty, by row
    complete: bool = False

    def shards(self) -> list[range]:
        """Returns the input rows that each shard covers. A range that was skipped whole has no shard."""
        return [rows for rows in self.cut_into_shards(range(self.rows)) if not all(row in self.skipped for row in rows)]

    def cut_into_shards(self, block: range) -> list[range]:
        """Returns the rows of each shard of a block, which starts where a shard does."""
        starts = range(block.start, block.stop, self.shard_rows)
        return [range(start, min(start + self.shard_rows, block.stop)) for start in starts]

    def kept(self, rows: range) -> list[int]:
        return [row for row in rows if row not in self.skipped]

    def model_record(self) -> dict[str, str]:
        """The metadata of a vector set that is made from these rows."""
        record = {"model": self.model, "revision": self.revision, "dtype": self.dtype}
        if self.architecture:
            record |= {"architecture": self.architecture, "model_layers": str(self.model_layers)}
        if self.request.get("bos"):
            record["bos"] = "true"
        return record

    def for_shard(self) -> str:
        return self.model_dump_json(exclude={"skipped", "complete", *["rows"] * self.streamed})

    def differences(self, wanted: "Manifest") -> list[str]:
        """What was asked for here and is not in `wanted`, in words."""
        old, new = self._asked(), wanted._asked()
        return [
            f"other {_HASHED[key]}" if key in _HASHED else f"{key} {old.get(key)!r:.80}, not {new.get(key)!r:.80}"
            for key in old | new
            if old.get(key) != new.get(key)
        ]

    def _asked(self) -> dict[str, Any]:
        not_asked = {"format_version", "complete", "shard_rows", "streamed", "architecture", "model_layers"}
        if self.streamed:
            not_asked |= {"rows", "skipped"}  # which are known only when the input ends
        asked = self.model_dump(mode="json", exclude=not_asked)
        request: dict[str, Any] = asked.pop("request")
        # As text, since a template writes a tool's keys in their own order.
        options = json.dumps(dict(sorted(request.get("template_options", {}).items())))
        return asked | request | {"template_options": options}


def shard_path(folder: Path, rows: range) -> Path:
    return folder / f"part-{rows.start:012d}.parquet"


def has_shards(folder: Path) -> bool:
    return any(folder.glob("part-*.parquet"))


def begun_manifest(folder: Path) -> Manifest | None:
    """None unless the folder holds rows. Until then nothing can be lost, and any request may take it."""
    return read_manifest(folder) if (folder / MANIFEST).exists() and has_shards(folder) else None


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    try:
        stored = json.loads(path.read_bytes())
        check_format(stored["format_version"], FORMAT, path)
        return Manifest.model_validate(stored)
    except (FileNotFoundError, NotADirectoryError):
        raise SteerlineError(f"{folder} is not a folder of Steerline results: it has no {MANIFEST}") from None
    except (ValueError, KeyError, TypeError) as error:
        raise SteerlineError(f"{path} is damaged ({error})") from None


def write_manifest(folder: Path, manifest: Manifest) -> None:
    with atomic_write(folder / MANIFEST) as partial:
        partial.write_text(manifest.model_dump_json(indent=2), encoding="utf-8")
