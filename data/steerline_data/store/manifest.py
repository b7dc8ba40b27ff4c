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
Kind = Literal[
    "score", "sweep", "dump", "generate", "loss", "patch", "attention", "logit_attribution", "edges", "faithfulness"
]
# A message names these fields, since their values would tell a user nothing.
_NAMES_OF_OPAQUE_FIELDS = {
    "input_hash": "prompts or labels",
    "vectors_hash": "vectors",
    "cells": "cells",
    "points": "points",
    "skipped": "skipped rows",
}


class Manifest(pydantic.BaseModel, frozen=True):
    """What a table holds and how it was made. Each shard carries it too, less what `for_shard` leaves out."""

    format_version: int = FORMAT
    kind: Kind
    model: str
    revision: str
    dtype: str
    engine: str = ""  # this and the next two are recorded from format 3 on
    architecture: str = ""
    model_layers: int = 0
    request: dict[str, Any]  # as its spec describes itself: each kind, and each format, has other fields
    input_hash: str
    vectors_hash: str = ""
    model_heads: int = 0  # in a dump of a site with heads: how many that site has
    streamed: bool = False  # then each shard has the hash of its own input, and `rows` grows until it is complete
    rows: int = 0  # of the input
    shard_rows: pydantic.PositiveInt = SHARD_ROWS
    skipped: dict[int, str] = {}  # the ids of the rows that were too long or empty, by row
    verified: int = 0  # in an estimated patch, how many points are also run exactly
    complete: bool = False

    @property
    def may_outlast_its_shards(self) -> bool:
        """Tells whether the job may go on when every shard is there: with more input, or to verify its estimates."""
        is_estimated = self.kind == "patch" and "method" in self.request  # an exact patch records none
        return not self.complete and (self.streamed or is_estimated)

    @property
    def sae_name(self) -> str:
        """Names the SAE whose features a dump holds. It is '' for any other result."""
        return str(self.request.get("encode") or "")

    @property
    def set_hashes(self) -> list[str]:
        """Returns the hash of each vector set and SAE that the job could draw on."""
        return self.vectors_hash.split("+")

    def shards(self) -> list[range]:
        """Returns the input rows that each shard covers. A range that was skipped whole has no shard."""
        return [rows for rows in self.cut_into_shards(range(self.rows)) if not all(row in self.skipped for row in rows)]

    def cut_into_shards(self, block: range) -> list[range]:
        """Returns the rows of each shard of a block, which starts where a shard does."""
        starts = range(block.start, block.stop, self.shard_rows)
        return [range(start, min(start + self.shard_rows, block.stop)) for start in starts]

    def kept(self, rows: range) -> list[int]:
        """Returns those of the rows that were not skipped."""
        return [row for row in rows if row not in self.skipped]

    def model_record(self) -> dict[str, str]:
        """Returns the metadata of a vector set that is made from these rows."""
        record = {"model": self.model, "revision": self.revision, "dtype": self.dtype}
        if self.architecture:
            record |= {"architecture": self.architecture, "model_layers": str(self.model_layers)}
        if self.request.get("bos"):
            record["bos"] = "true"
        return record

    def for_shard(self) -> str:
        """Returns the JSON that each shard carries, which leaves out what changes as the folder fills."""
        changing = {"skipped", "verified", "complete"}
        if self.streamed:
            changing.add("rows")
        return self.model_dump_json(exclude=changing)

    def differences(self, wanted: "Manifest") -> list[str]:
        """Returns, in words, each thing that was asked for here otherwise than in `wanted`."""
        old = self._asked()
        new = wanted._asked()
        differences = []
        for key in old | new:
            if old.get(key) == new.get(key):
                continue
            if key in _NAMES_OF_OPAQUE_FIELDS:
                differences.append(f"other {_NAMES_OF_OPAQUE_FIELDS[key]}")
            else:
                differences.append(f"{key} {old.get(key)!r:.80}, not {new.get(key)!r:.80}")
        return differences

    def _asked(self) -> dict[str, pydantic.JsonValue]:
        """Returns the fields in which a job must agree with a folder to resume it, the request's among them."""
        not_asked = {"format_version", "complete", "shard_rows", "streamed", "architecture", "model_layers", "verified"}
        if self.streamed:
            not_asked |= {"rows", "skipped"}  # which are known only when the input ends
        asked = self.model_dump(mode="json", exclude=not_asked)
        request = asked.pop("request")
        asked.update(request)
        # The options are compared as text, since a template writes a tool's keys in their own order.
        template_options = request.get("template_options", {})
        asked["template_options"] = json.dumps(dict(sorted(template_options.items())))
        return asked


def shard_path(folder: Path, rows: range) -> Path:
    return folder / f"part-{rows.start:012d}.parquet"


def has_shards(folder: Path) -> bool:
    return any(folder.glob("part-*.parquet"))


def begun_manifest(folder: Path) -> Manifest | None:
    """Returns the manifest of a folder that holds rows. Until it does, any request may take it, and this gives None."""
    if (folder / MANIFEST).exists() and has_shards(folder):
        return read_manifest(folder)
    return None


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    try:
        stored = json.loads(path.read_bytes())
        check_format(stored["format_version"], FORMAT, path)
        return Manifest.model_validate(stored)
    except (FileNotFoundError, NotADirectoryError):
        raise SteerlineError(f"{folder} is not a folder of Steerline results: it has no {MANIFEST}") from None
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise SteerlineError(f"{path} is damaged ({error})") from None


def write_manifest(folder: Path, manifest: Manifest) -> None:
    with atomic_write(folder / MANIFEST) as partial:
        partial.write_text(manifest.model_dump_json(indent=2), encoding="utf-8")
