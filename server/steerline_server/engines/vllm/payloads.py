"""What travels with a request to vLLM's scheduler and workers, and what comes back. All of it is already checked.

Arrays travel as the bytes of their float32 values.
"""

import hashlib
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

from steerline_server.engines.edits.arithmetic import effect_tables
from steerline_server.engines.edits.edit import Case
from steerline_server.engines.torch.copies import upload
from steerline_server.engines.vllm.options import KEY

if TYPE_CHECKING:
    from vllm import SamplingParams

ReportKind = Literal["states", "monitors", "gates", "scores"]
# The positions that mean the same wherever the prompt ends. Others may not, if only by leaving the answer alone.
_WITHOUT_AN_END = ("all", "0,all")


@dataclass(frozen=True)
class PackedEdit:
    layer: int
    positions: str
    skip_sink: bool
    key: bytes  # a hash of the next two, which are one row of each of `effect_tables`
    directions: bytes  # [2, hidden]
    terms: bytes  # [TERMS]


@dataclass(frozen=True)
class PackedCapture:
    layers: list[int]
    positions: list[int]  # ascending
    pooled: bool
    directions: bytes | None  # [layers, vectors, hidden]


@dataclass(frozen=True)
class PackedMonitor:
    layer: int
    direction: bytes  # [hidden]


@dataclass(frozen=True)
class Instructions:
    """How the workers are to steer one of vLLM's requests, and what they are to read from it."""

    context: int  # the length of what `positions` call the prompt; the start of a choice may follow it
    edits: list[PackedEdit]
    ticket: int = 0  # names the request in the workers' reports; with 0, nothing is read
    capture: PackedCapture | None = None
    scored: list[int] = field(default_factory=list)  # tokens whose logprobs are wanted after the request's last one
    monitors: list[PackedMonitor] = field(default_factory=list)  # read for each new token
    gated: list[int] = field(default_factory=list)  # indices of the edits of which each new token says if they acted

    def pack(self) -> bytes:
        return bytes(msgspec.msgpack.encode(self))

    @classmethod
    def of(cls, sampling_params: "SamplingParams") -> "Instructions | None":
        """Returns those that a request carries in its sampling parameters, if any."""
        packed = (sampling_params.extra_args or {}).get(KEY)
        return None if packed is None else msgspec.msgpack.decode(packed, type=cls)

    def salt(self) -> str:
        """Returns a hash of everything about the steering that decides a cached key or value."""
        depends_on_the_end = any(edit.positions not in _WITHOUT_AN_END for edit in self.edits)
        context = self.context if depends_on_the_end else None
        steering = [(edit.layer, edit.positions, edit.skip_sink, edit.key) for edit in self.edits]
        return hashlib.sha256(repr((context, steering)).encode()).hexdigest()


@dataclass(frozen=True)
class WorkerReport:
    """What one worker read for one request in one step. Under pipeline parallelism each has only some columns.

    kind      `start` and `count` are in   `columns` are           `data` is
    states    the capture's positions      indices of its layers   [count (or 1, their sum), columns, hidden or vectors]
    monitors  the generated tokens         indices of monitors     [columns]
    gates     the generated tokens         indices of edits        [columns], 1 where the edit acted
    scores    nothing: they are 0 and 1    the top token alone     [scored tokens]
    """

    ticket: int
    kind: ReportKind
    start: int
    count: int
    columns: list[int]
    data: bytes


def pack_edits(case: Case, hidden: int) -> list[PackedEdit]:
    tables = effect_tables(case, hidden, torch.device("cpu"))
    edits = []
    for edit, directions_row, terms_row in zip(case, tables.directions.numpy(), tables.terms.numpy(), strict=True):
        directions = directions_row.tobytes()
        terms = terms_row.tobytes()
        key = hashlib.sha256(directions + terms).digest()
        edits.append(PackedEdit(edit.site.layer, edit.positions.text, edit.positions.skip_sink, key, directions, terms))
    return edits


def floats(data: bytes) -> NDArray[np.float32]:
    return np.frombuffer(data, np.float32)


def on_device(rows: list[bytes], device: torch.device) -> torch.Tensor:
    """Returns a tensor [rows, floats in each] of packed arrays that have one size."""
    joined = bytearray().join(rows)  # and not bytes, since torch wants an array that can be written
    return upload(np.frombuffer(joined, np.float32).reshape(len(rows), -1), device)
