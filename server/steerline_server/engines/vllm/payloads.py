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

from steerline_data.sites import Site
from steerline_server.engines.torch.copies import upload
from steerline_server.engines.vllm.options import KEY

if TYPE_CHECKING:
    from vllm import SamplingParams

# A request may have a capture of each kind: the states that its caller wants, and the last block's, for a KL.
CaptureKind = Literal["states", "final"]
ReportKind = Literal["states", "final", "monitors", "gates", "scores"]
# The positions that cover the same tokens wherever the prompt ends. Even "2:" does not, since it stops there.
_WITHOUT_AN_END = ("all", "0,all")


@dataclass(frozen=True)
class PackedEdit:
    site: Site  # with at most one head
    turn: int  # among the request's edits at its site. In each turn, one of the whole site acts before those of heads.
    positions: str
    skip_sink: bool
    only_adds: bool  # as `only_adds` says of the edit
    key: bytes  # a hash of the next two, which are one row of each of `effect_tables`
    directions: bytes  # [2, the width of the site, or of its head]
    terms: bytes  # [TERMS]


@dataclass(frozen=True)
class PackedPatch:
    """States that take the place of the request's own, after its edits at that site."""

    site: Site  # with at most one head
    positions: list[int]  # ascending
    states: bytes  # [positions, the width of the site, or of its head]


@dataclass(frozen=True)
class PackedCapture:
    sites: list[Site]  # of one component, and with the same heads. One that is narrower is padded with zeros.
    positions: list[int]  # ascending
    pooled: bool = False
    directions: bytes | None = None  # [sites, vectors, width]


@dataclass(frozen=True)
class PackedMonitor:
    site: Site  # without heads
    direction: bytes  # [width]


@dataclass(frozen=True)
class Instructions:
    """How the workers are to steer one of vLLM's requests, and what they are to read from it."""

    context: int  # the length of what `positions` call the prompt; the start of a choice may follow it
    edits: list[PackedEdit]
    patches: list[PackedPatch] = field(default_factory=list)
    ticket: int = 0  # names the request in the workers' reports; with 0, nothing is read
    captures: dict[CaptureKind, PackedCapture] = field(default_factory=dict)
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

    def salt(self) -> str | None:
        """Returns a hash of all that the steering does to a cached key or value, or None if there is no steering."""
        if not self.edits and not self.patches:
            return None
        depends_on_the_end = any(edit.positions not in _WITHOUT_AN_END for edit in self.edits)
        context = self.context if depends_on_the_end else None
        edits = [(edit.site, edit.positions, edit.skip_sink, edit.key) for edit in self.edits]
        return hashlib.sha256(msgspec.msgpack.encode((context, edits, self.patches))).hexdigest()


@dataclass(frozen=True)
class WorkerReport:
    """What one worker read for one request in one step. Under pipeline parallelism each has only some columns.

    kind           `start` and `count` are in  `columns` are          `data` is
    states, final  the capture's positions     indices of its sites   [count (or 1, their sum), columns, width]
    monitors       the generated tokens        indices of monitors    [columns]
    gates          the generated tokens        indices of edits       [columns]; for one that covers it, 1 if open
    scores         nothing: they are 0 and 1   the top token alone    [scored tokens]
    """

    ticket: int
    kind: ReportKind
    start: int
    count: int
    columns: list[int]
    data: bytes


@dataclass(frozen=True)
class ModelParts:
    """What the workers' trials have found in the model."""

    site_widths: list[tuple[Site, int]]  # of the sites that are switched on, on any worker
    module_outputs: bool  # as in `ModelInfo`
    has_head: bool  # whether this worker can take any state of the stream to logits


@dataclass(frozen=True)
class HeadQuestions:
    """Asks the model's head for logprobs and KLs. The lists are the arrays of `Questions`."""

    states: bytes  # [states, hidden]
    state: list[int]
    token: list[int]
    baseline: list[int]
    top: int


@dataclass(frozen=True)
class HeadAnswers:
    """The arrays of `Answers`."""

    logprob: bytes
    kl: bytes
    top_ids: list[list[int]]
    top_logprobs: bytes


@dataclass(frozen=True)
class HeadLens:
    """Asks the model's head for each row's top tokens, which come back as [rows, 2 * count]: scores, and then ids."""

    rows: bytes  # [rows, hidden]
    are_directions: bool  # and not states
    count: int


def floats(data: bytes) -> NDArray[np.float32]:
    return np.frombuffer(data, np.float32)


def on_device(data: bytes, width: int, device: torch.device) -> torch.Tensor:
    """Returns a packed array as a tensor [rows, width]."""
    writable = floats(data).copy()  # as torch wants it
    return upload(writable.reshape(-1, width), device)
