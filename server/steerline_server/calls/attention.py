"""Attention: the weights with which heads attend from some of each prompt's tokens, or their sums over some keys."""

import asyncio
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from steerline_data import schemas
from steerline_data.errors import SteerlineError, error_context
from steerline_data.layers import format_layers, model_layers
from steerline_data.positions import parse_positions
from steerline_data.specs import AttentionSpec
from steerline_server import metrics
from steerline_server.calls.common import Backend, NextRows, Request
from steerline_server.calls.prompts import CheckedPrompt, check_prompts, key_columns
from steerline_server.engines.base import ModelInfo, checked_heads
from steerline_server.engines.edits.edit import CaseList
from steerline_server.engines.items import Item
from steerline_server.engines.readouts.attention import AttentionRows, AttentionWeights
from steerline_server.engines.readouts.base import FLOAT32_BYTES
from steerline_server.limits import OverLimit
from steerline_server.scheduling.chunks import Usage

MOST_WEIGHTS_IN_A_ROW = 900_000  # a row of a table cannot be cut, and so many leave room in a message of 4 MB


class _Excerpt(NamedTuple):
    """One item's work: as many of a prompt's rows as the budget for results lets an item have."""

    prompt: CheckedPrompt
    readout: AttentionRows
    is_last: bool  # of the prompt's

    @property
    def shape(self) -> tuple[int, int, int]:
        """Counts its positions, layers and heads. It has a row for each of them, in that order."""
        return len(self.readout.positions), len(self.readout.layers), len(self.readout.heads)


async def attention(backend: Backend, spec: AttentionSpec, request: Request, usage: Usage) -> AsyncGenerator[NextRows]:
    backend.model.require("attention")
    excerpts = await asyncio.to_thread(_excerpts, backend, spec, request)
    items = (Item(each.prompt.context, CaseList([each.prompt.case]), (each.readout,)) for each in excerpts)
    excerpts_done = 0
    rows_done = 0  # of the excerpt at hand, which may come as several outputs
    prompts_done = 0
    async with aclosing(backend.scheduler.run(items, usage)) as stream:
        async for outputs in stream:
            tables = []
            for output in outputs:
                excerpt = excerpts[excerpts_done]
                weights = excerpt.prompt.checked(output).of(AttentionWeights).values
                with metrics.stage("table"):
                    tables.append(_table(backend, excerpt, rows_done, weights))
                rows_done += len(weights)
                if rows_done == np.prod(excerpt.shape):
                    excerpts_done += 1
                    rows_done = 0
                    if excerpt.is_last:
                        prompts_done += 1
            yield NextRows(pa.concat_tables(tables).combine_chunks(), prompts_done)


def _excerpts(backend: Backend, spec: AttentionSpec, request: Request) -> list[_Excerpt]:
    layers = _checked_layers(backend.model, spec)
    heads = checked_heads(spec.heads, "heads", backend.model.heads) or range(backend.model.heads)
    excerpts = []
    for prompt in check_prompts(backend, spec, request):
        request.check_cancelled()
        with error_context(str(prompt)):
            keys = None
            if spec.keys is not None:
                with error_context("keys"):
                    keys = _positions_in(prompt, spec.keys)
            whole = AttentionRows(layers, heads, _positions_in(prompt, spec.positions), keys)
            _check_size(backend, whole)
        *earlier, last = _within(whole, backend.scheduler.results.largest_item)
        excerpts += [_Excerpt(prompt, readout, is_last=False) for readout in earlier]
        excerpts.append(_Excerpt(prompt, last, is_last=True))
    return excerpts


def _checked_layers(model: ModelInfo, spec: AttentionSpec) -> Sequence[int]:
    if spec.layers == "all":
        return model.attention_layers
    layers = model_layers(spec.layers, model.layers)
    for layer in layers:
        if layer not in model.attention_layers:
            raise SteerlineError(
                f"layer {layer} of {model.model} has no attention whose weights can be read; "
                f"choose among the layers {format_layers(model.attention_layers)}"
            )
    return layers


def _positions_in(prompt: CheckedPrompt, positions: str) -> list[int]:
    return parse_positions(positions).bound(prompt.spans).resolve(len(prompt.context))


def _check_size(backend: Backend, readout: AttentionRows) -> None:
    if readout.row_width > MOST_WEIGHTS_IN_A_ROW:
        raise OverLimit(
            f"position {readout.positions[-1]} has {readout.row_width} weights, and a message holds a row of up to "
            f"{MOST_WEIGHTS_IN_A_ROW}; give keys, to sum them"
        )
    weights_of_a_head = len(readout.positions)
    if readout.keys is None:
        weights_of_a_head = sum(position + 1 for position in readout.positions)
    size = FLOAT32_BYTES * len(readout.layers) * len(readout.heads) * weights_of_a_head
    backend.limits.check("capture_bytes", size, "bytes of weights", "read fewer layers, heads or positions, give keys")


def _within(readout: AttentionRows, most_bytes: int) -> Iterator[AttentionRows]:
    """Cuts the readout by its positions and, if even one position is too large, by its layers too."""
    layer_bytes = FLOAT32_BYTES * len(readout.heads) * readout.row_width  # of one position
    layers_at_once = max(most_bytes // layer_bytes, 1)
    positions_at_once = max(layers_at_once // len(readout.layers), 1)
    for first_position in range(0, len(readout.positions), positions_at_once):
        positions = readout.positions[first_position : first_position + positions_at_once]
        for first_layer in range(0, len(readout.layers), layers_at_once):
            layers = readout.layers[first_layer : first_layer + layers_at_once]
            yield replace(readout, positions=positions, layers=layers)


def _table(backend: Backend, excerpt: _Excerpt, first_row: int, weights: NDArray[np.float32]) -> pa.Table:
    """Returns the excerpt's rows from `first_row` on. `weights` is [those rows, the readout's row_width]."""
    readout = excerpt.readout
    # Each is [rows]: the row's place among the readout's positions, its layers and its heads.
    of_position, of_layer, of_head = np.unravel_index(first_row + np.arange(len(weights)), excerpt.shape)
    positions = np.array(readout.positions, np.int32)[of_position]
    context = np.array(excerpt.prompt.context, np.int32)
    columns = {
        **key_columns([excerpt.prompt], len(weights)),
        "layer": np.array(readout.layers, np.int32)[of_layer],
        "head": np.array(readout.heads, np.int32)[of_head],
        "position": positions,
        "token_id": context[positions],
        "token": _spelled(backend, context[positions]),
    }
    if readout.keys is not None:
        return pa.table(columns | {"weight": weights[:, 0]}, schemas.ATTENTION_TO_KEYS)
    is_up_to_position = np.arange(readout.row_width) <= positions[:, None]  # [rows, row_width]
    offsets = np.concatenate([[0], np.cumsum(positions + 1)]).astype(np.int32)
    columns["weights"] = pa.ListArray.from_arrays(offsets, weights[is_up_to_position])
    columns["top_position"] = _top_positions(weights, is_up_to_position)
    columns["top_token"] = _spelled(backend, context[columns["top_position"]])
    return pa.table(columns, schemas.ATTENTION)


def _top_positions(weights: NDArray[np.float32], is_up_to_position: NDArray[np.bool_]) -> NDArray[np.int32]:
    """Returns where each row's weight is highest. Most heads rest on position 0, so that counts only if it is alone."""
    candidates = np.where(is_up_to_position, weights, -1)
    candidates[:, 0] = -1
    return np.asarray(candidates.argmax(axis=1), np.int32)


def _spelled(backend: Backend, token_ids: NDArray[np.int32]) -> pa.Array:
    distinct, place = np.unique(token_ids, return_inverse=True)
    return pa.array([backend.tokenizer.text(token) for token in distinct.tolist()]).take(place)
