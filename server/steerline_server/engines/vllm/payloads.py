"""What travels with a request to vLLM's scheduler and workers, and what comes back. All of it is already checked."""

import hashlib
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

from steerline_server.engines.edits.arithmetic import effect_tables
from steerline_server.engines.edits.edit import Case
from steerline_server.engines.torch.copies import upload
from steerline_server.engines.vllm.options import KEY

Kind = Literal["states", "probes", "gates", "scores"]


@dataclass(frozen=True)
class PackedEdit:
    layer: int
    positions: str
    skip_sink: bool
    key: bytes  # a hash of the next two, which are one row of each of `effect_tables`
    directions: bytes
    terms: bytes


@dataclass(frozen=True)
class Capture:
    layers: list[int]
    positions: list[int]  # ascending
    pooled: bool
    directions: bytes | None  # [layers, vectors, hidden]


@dataclass(frozen=True)
class Job:
    context: int  # the length of what `positions` call the prompt; the start of a choice may follow it
    edits: list[PackedEdit]
    ticket: int = 0  # names the request in its Parts
    capture: Capture | None = None
    scored: list[int] = field(default_factory=list)  # tokens whose logprobs are wanted after the request's last one
    probes: list[tuple[int, bytes]] = field(default_factory=list)  # a layer and a direction, read for each new token
    gated: list[int] = field(default_factory=list)  # edits for which each new token says whether they acted

    def pack(self) -> bytes:
        return bytes(msgspec.msgpack.encode(self))

    @classmethod
    def of(cls, sampling_params: Any) -> "Job | None":
        packed = (sampling_params.extra_args or {}).get(KEY)
        return None if packed is None else msgspec.msgpack.decode(packed, type=cls)

    def salt(self) -> str:
        """Covers everything about the steering that decides a cached key or value."""
        # Other `positions` may depend on where the prompt ends, if only by leaving the answer alone.
        context = self.context if any(edit.positions not in ("all", "0,all") for edit in self.edits) else None
        steering = [(edit.layer, edit.positions, edit.skip_sink, edit.key) for edit in self.edits]
        return hashlib.sha256(repr((context, steering)).encode()).hexdigest()


@dataclass(frozen=True)
class Part:
    """What one worker read for one request in one step. Under pipeline parallelism each has only some columns.

    kind    places                 columns           data
    states  the capture's rows     its layers        [count (1 if pooled, their sum), columns, hidden or vectors]
    probes  generated tokens       the job's probes  [columns]
    gates   generated tokens       the job's edits   [columns], 1 where it acted
    scores  only 0                 the top token  [scored tokens]
    """

    ticket: int
    kind: Kind
    place: int
    count: int
    columns: list[int]
    data: bytes


def pack_edits(case: Case, hidden: int) -> list[PackedEdit]:
    tables = effect_tables(case, hidden, torch.device("cpu"))
    edits = []
    for edit, *rows in zip(case, *(table.numpy() for table in tables), strict=True):
        directions, terms = (row.tobytes() for row in rows)
        key = hashlib.sha256(directions + terms).digest()
        edits.append(PackedEdit(edit.site.layer, edit.positions.text, edit.positions.skip_sink, key, directions, terms))
    return edits


def floats(data: bytes) -> NDArray[np.float32]:
    return np.frombuffer(data, np.float32)


def on_device(rows: list[bytes], device: torch.device) -> torch.Tensor:
    """[rows, floats in each]."""
    return upload(np.frombuffer(bytearray().join(rows), np.float32).reshape(len(rows), -1), device)
