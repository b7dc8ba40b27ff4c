"""Which folders of an earlier format a job may take up. Every one of them opens: `results.load` reads them all."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from steerline_data.errors import SteerlineError
from steerline_data.store.manifest import Manifest
from steerline_data.store.shards import open_shard


def check_rows_are_todays(folder: Path, stored: Manifest) -> None:
    """Refuses a folder that today's code would fill with other rows, so that the two are never mixed."""
    if stored.format_version == 1 or (stored.format_version == 2 and _changed_since_format_2(stored)):
        raise SteerlineError(
            f"{folder} was written by an earlier Steerline, and today's would give other rows. It is left as it is, "
            "and what it holds can still be read; choose another --out"
        )


def engine_of(folder: Path, stored: Manifest) -> str | None:
    """The engine that filled the folder, or None where it is not known and both would give the same columns.

    Format 2 does not record it. But where the KL was asked for, only the torch engine gave one.
    """
    if stored.format_version >= 3:
        return stored.engine
    asked_for_kl = stored.kind == "loss" or (stored.kind == "sweep" and stored.request["logprobs"])
    if not asked_for_kl:
        return None
    with open_shard(min(folder.glob("part-*.parquet")), stored) as shard:
        has_kl = shard.read(["kl"])["kl"].null_count == 0
    return "torch" if has_kl else "vllm"


def _changed_since_format_2(stored: Manifest) -> bool:
    """Whether the folder's request is one whose rows format 3 changed."""
    request = stored.request
    half_precision = stored.dtype != "float32"  # the stream is now in float32, and noise is measured
    seeded = request.get("seed") is not None and request["temperature"] > 0  # each row has another stream
    spells_tokens = stored.kind == "patch" or "lens" in request  # a token keeps its leading space
    # An SAE gets its start token and its centring, and a clamp spares position 0.
    uses_an_sae = "encode" in request or any("sae" in steer for steer in _steers(request))
    mean_of_a_span = bool(request.get("pool")) and "@" in request["positions"]  # `position` marks the sink
    return half_precision or seeded or spells_tokens or uses_an_sae or mean_of_a_span


def _steers(request: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    yield from request.get("steers", ())
    yield from request.get("background", ())
    for case in request.get("cases", ()):
        yield from case["steers"]
