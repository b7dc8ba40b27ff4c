"""Chooses the attention back end for a device. On a GPU, a check at the start decides between Triton and the tiles."""

import sys
from typing import NamedTuple

import numpy as np
import torch
from transformers import PreTrainedConfig

from steerline_server.engines.planner.indices import NO_ENTRY, NO_ROW
from steerline_server.engines.torch.attention.in_triton import TritonAttention
from steerline_server.engines.torch.attention.interface import AttentionBackend, AttentionContext, Forest, Scoring
from steerline_server.engines.torch.attention.tiled import TiledAttention
from steerline_server.engines.torch.kernels.attention import DIM_STEP, CompiledAttention
from steerline_server.engines.torch.kernels.library import Kernels
from steerline_server.engines.torch.memory import is_out_of_memory
from steerline_server.engines.torch.models.architectures import KVShape, attention_heads, kv_shape

_CHUNK_ROWS_PER_THREAD = 384  # on a CPU, the intermediate results of so many rows stay in its cache
_NARROW_HIDDEN = 64  # a model narrower than this, such as a test's, takes more rows at once in proportion
_ALL_ROWS = 1 << 30  # a chunk that is larger than any batch

_TRIAL_SLOTS = 200
_TRIAL_WINDOW = 40
_TRIAL_CAP = 2.0
# How far an output may be from that of the tiles in float32, as a share of its norm.
_ROUNDING = 1e-4
_COARSE_ROUNDING = 0.02


class ChosenAttention(NamedTuple):
    backend: AttentionBackend
    reason: str = ""  # why a GPU has the tiles


class _TrialInputs(NamedTuple):
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    pool: torch.Tensor

    def in_float32(self) -> "_TrialInputs":
        return _TrialInputs(*(tensor.float() for tensor in self))


def choose_attention(
    config: PreTrainedConfig, kernels: Kernels | None, dtype: torch.dtype, device: torch.device
) -> ChosenAttention:
    shape = kv_shape(config)
    if device.type == "cuda":
        return checked_triton(attention_heads(config), shape, dtype, device)
    if device.type != "cpu":
        return ChosenAttention(TiledAttention(_ALL_ROWS, device))
    chunk_rows = _chunk_rows(config.hidden_size)
    if kernels and shape.head_dim % DIM_STEP == 0:
        return ChosenAttention(CompiledAttention(kernels, chunk_rows))
    return ChosenAttention(TiledAttention(chunk_rows, device))


def _chunk_rows(hidden: int) -> int:
    """Returns how many rows go through a block at once, on a CPU."""
    return _CHUNK_ROWS_PER_THREAD * max(_NARROW_HIDDEN // hidden, 1) * torch.get_num_threads()


def checked_triton(query_heads: int, shape: KVShape, dtype: torch.dtype, device: torch.device) -> ChosenAttention:
    """Returns Triton's kernel if, on this device and at these shapes, it equals the tiles; and else the tiles."""
    triton = TritonAttention(query_heads // shape.heads, device)
    tiles = TiledAttention(_ALL_ROWS, device)
    try:
        error = _largest_error(triton, tiles, query_heads, shape, dtype, device)
    # Triton may be missing, or the C compiler that it needs. Its errors have no one class.
    except Exception as failure:
        if is_out_of_memory(failure):
            raise
        cause = str(failure).strip().partition("\n")[0]
        reason = f"Triton's attention cannot run here ({type(failure).__name__}: {cause})"
    else:
        if error <= (_ROUNDING if dtype == torch.float32 else _COARSE_ROUNDING):
            return ChosenAttention(triton)
        reason = f"Triton's attention failed its check, with an error of {error:.2g}"
    print(f"Running more slowly, on PyTorch's attention: {reason}", file=sys.stderr)
    return ChosenAttention(tiles, reason)


def _largest_error(
    tried: AttentionBackend,
    trusted: AttentionBackend,
    query_heads: int,
    shape: KVShape,
    dtype: torch.dtype,
    device: torch.device,
) -> float:
    """Runs both forms of the kernel, for prompts and for a step: plainly, and with a window, a cap and sinks."""
    generator = torch.Generator().manual_seed(0)

    def random(*size: int) -> torch.Tensor:
        return torch.randn(size, generator=generator).to(device, dtype)

    pool = random(_TRIAL_SLOTS, 2 * shape.heads * shape.head_dim)
    scale = shape.head_dim**-0.5
    scorings = {None: Scoring(scale), _TRIAL_WINDOW: Scoring(scale, _TRIAL_CAP, random(query_heads))}  # by window
    errors = []
    for forest in (_trial_prompts(), _trial_step()):
        q = random(forest.row_count, query_heads, shape.head_dim)
        k, v = random(2, forest.row_count, *shape)
        inputs = _TrialInputs(q, k, v, pool)
        for window, scoring in scorings.items():
            ours = _attend(tried, forest, inputs, window, scoring).float()
            expected = _attend(trusted, forest, inputs.in_float32(), window, scoring)
            errors.append(((ours - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
    return float(torch.stack(errors).max())  # which is NaN if any is


def _attend(
    backend: AttentionBackend, forest: Forest, inputs: _TrialInputs, window: int | None, scoring: Scoring
) -> torch.Tensor:
    rows = np.arange(forest.row_count)
    [chunk] = backend.lay_out(forest, kv_only=rows[:0], attending=rows).attending
    buffer = inputs.k.new_empty(forest.row_count, 2, *inputs.k.shape[1:])
    context = AttentionContext(backend, chunk, buffer, inputs.pool, window)
    return backend.attend(inputs.q, inputs.k, inputs.v, context, scoring)


def _trial_prompts() -> Forest:
    """After a cached prefix of 70 tokens, it has a line of 150 rows, and a second branch from the tenth of those."""
    cached = 70
    line = 150
    fork = 9  # the row that the second branch follows
    branch = 30  # its length
    rows = np.arange(line + branch)
    parent = np.where(rows == line, fork, rows - 1)
    is_on_one_branch = (fork < rows) & (rows < line)
    depth = np.where(rows < line, rows, rows - line + fork + 1)
    return Forest(
        subtree_end=np.where(is_on_one_branch, line, line + branch),
        parent=parent,
        position=cached + depth,
        prefix=np.zeros_like(rows),
        prefixes=[np.arange(cached) * 2],
    )


def _trial_step() -> Forest:
    """It has three generations' tokens: after 130 cached ones, after 1, and after none."""
    return Forest(
        subtree_end=np.array([1, 2, 3]),
        parent=np.full(3, NO_ROW),
        position=np.array([130, 1, 0]),
        prefix=np.array([0, 1, NO_ENTRY]),
        prefixes=[_TRIAL_SLOTS - 1 - np.arange(130), np.array([3])],
    )
