"""Which folders of an earlier format a job may take up. Every one of them opens: `results.load` reads them all."""

from pathlib import Path

import pydantic

from steerline_data import schemas
from steerline_data.errors import SteerlineError
from steerline_data.store.manifest import Manifest
from steerline_data.store.shards import open_shard


class _RecordedSteer(pydantic.BaseModel):
    sae: object = None


class _RecordedCase(pydantic.BaseModel):
    steers: list[_RecordedSteer]


class _Format2Request(pydantic.BaseModel):
    """The fields of a request of format 2 that decide whether its rows are today's. Each kind has only some."""

    seed: int | None = None
    temperature: float = 0
    logprobs: bool | int | None = None  # a sweep's switch, or a generation's count
    lens: int | None = None
    encode: str | None = None
    pool: str | None = None
    positions: str | None = None
    steers: list[_RecordedSteer] = []
    background: list[_RecordedSteer] = []
    cases: list[_RecordedCase] = []

    def all_steers(self) -> list[_RecordedSteer]:
        return [*self.steers, *self.background, *(steer for case in self.cases for steer in case.steers)]


def check_rows_are_todays(folder: Path, stored: Manifest, out: Path) -> None:
    """Refuses a folder that today's code would fill with other rows, so that the two are never mixed.

    `out` is what the user has named: the folder itself, or the study's run that it lies in.
    """
    if stored.format_version == 1 or (stored.format_version == 2 and _changed_since_format_2(folder, stored)):
        raise SteerlineError(
            f"{out} was written by an earlier Steerline, and today's would give other rows. It is left as it is, "
            "and what it holds can still be read; choose another --out"
        )


def engine_of(stored: Manifest) -> str | None:
    """Returns the engine that filled a folder whose rows are today's, or None where it is not known.

    Format 2 does not record it. But where the KL was asked for, only the torch engine gave one.
    """
    if stored.format_version >= 3:
        return stored.engine
    return "torch" if _asks_for_kl(stored) else None


def earlier_columns(folder: Path, stored: Manifest) -> list[str] | None:
    """Returns the columns of a folder of generated texts that was begun without their prompts, and else None.

    Its other shards must have the same, or no reader could take them together.
    """
    first_shard = min(folder.glob("part-*.parquet"), default=None)
    if stored.kind != "generate" or first_shard is None:
        return None
    with open_shard(first_shard, stored) as shard:
        columns: list[str] = shard.schema_arrow.names
    has_prompts = set(schemas.GENERATED_FROM.names) <= {name.lower() for name in columns}
    return None if has_prompts else columns


def _changed_since_format_2(folder: Path, stored: Manifest) -> bool:
    """Tells whether the folder's request is one whose rows format 3 changed."""
    request = _Format2Request.model_validate(stored.request)
    # Format 3 keeps the stream in float32, and measures noise.
    half_precision = stored.dtype != "float32"
    # It gives each row another stream of random numbers.
    seeded = request.seed is not None and request.temperature > 0
    # It keeps a token's leading space.
    spells_tokens = stored.kind == "patch" or request.lens is not None
    # It gives an SAE its start token and its centring, and a clamp spares position 0.
    uses_an_sae = request.encode is not None or any(steer.sae is not None for steer in request.all_steers())
    # Its `position` says whether a mean held position 0.
    mean_of_a_span = request.pool is not None and "@" in (request.positions or "")
    # It has the KL on vLLM too.
    lacks_its_kl = _asks_for_kl(stored) and not _has_kl(folder, stored)
    return half_precision or seeded or spells_tokens or uses_an_sae or mean_of_a_span or lacks_its_kl


def _asks_for_kl(stored: Manifest) -> bool:
    request = _Format2Request.model_validate(stored.request)
    return stored.kind == "loss" or (stored.kind == "sweep" and bool(request.logprobs))


def _has_kl(folder: Path, stored: Manifest) -> bool:
    with open_shard(min(folder.glob("part-*.parquet")), stored) as shard:
        missing: int = shard.read(["kl"])["kl"].null_count
    return missing == 0
