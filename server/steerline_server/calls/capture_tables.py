"""The table of a capture: a row for each position and layer or, for projections, for each vector there."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from steerline_data import schemas
from steerline_data.specs import CaptureSpec
from steerline_server.calls.common import Backend
from steerline_server.calls.lens import lens_columns
from steerline_server.calls.prompts import CheckedPrompt, key_columns
from steerline_server.engines.readouts.direction_lens import TopTokens
from steerline_server.engines.readouts.sae_reading import SaeReading
from steerline_server.engines.readouts.states import Features, Projections, StateLens, States
from steerline_server.tokenization.tokens import Piece

Values = NDArray[np.float32]  # [positions (1 for a mean), sites, the view's width]


class Reading(NamedTuple):
    """What was read at some positions of a prompt, or of one window of it."""

    prompt: CheckedPrompt
    piece: Piece
    positions: Sequence[int]  # in the piece; for a mean, those of its last piece
    values: Values


def capture_table(backend: Backend, spec: CaptureSpec, readout: States, readings: Sequence[Reading]) -> pa.Table:
    # A lone reading may be large, and is not copied.
    values = readings[0].values if len(readings) == 1 else np.concatenate([reading.values for reading in readings])
    rows_per_site = len(spec.project) or 1
    rows_per_position = len(readout.sites) * rows_per_site
    row_counts = [len(reading.values) * rows_per_position for reading in readings]
    row_count = sum(row_counts)

    layers = np.array([site.layer for site in readout.sites], np.int32)
    columns = {
        **key_columns([reading.prompt for reading in readings], row_counts),
        **_position_columns(spec, readings, rows_per_position),
        "layer": np.tile(layers.repeat(rows_per_site), len(values)),
        "site": pa.repeat(readout.sites[0].component, row_count),
    }
    by_state = values.reshape(-1, readout.view.width)  # [positions x sites, the view's width]
    if isinstance(readout.view, Projections):
        columns["vector"] = pa.array(spec.project).take(np.arange(row_count) % rows_per_site)
        columns["projection"] = by_state.ravel()
        return pa.table(columns, schemas.PROJECTIONS)
    if isinstance(readout.view, StateLens):
        tops = lens_columns(backend, TopTokens.from_columns(by_state))
        columns.update(zip(("top_ids", "top_tokens", "top_logprobs"), tops, strict=True))
        return pa.table(columns, schemas.STATE_LENS)
    if isinstance(readout.view, Features):
        return pa.table(columns | _feature_columns(SaeReading.of(by_state)), schemas.FEATURES)
    columns["activation"] = pa.FixedSizeListArray.from_arrays(by_state.ravel(), readout.view.width)
    return pa.table(columns, schemas.activations(readout.view.width))


def _position_columns(spec: CaptureSpec, readings: Sequence[Reading], rows_per_position: int) -> dict[str, pa.Array]:
    if not spec.pool:
        positions = [reading.piece.offset + position for reading in readings for position in reading.positions]
        token_ids = [reading.piece.ids[position] for reading in readings for position in reading.positions]
        return {
            "position": pa.array(np.array(positions, np.int32).repeat(rows_per_position)),
            "token_id": pa.array(np.array(token_ids, np.int32).repeat(rows_per_position)),
        }
    nulls = pa.nulls(len(readings) * rows_per_position, pa.int32())
    if spec.parsed_positions().names_position_0:
        return {"position": nulls, "token_id": nulls}
    # A mean that took the attention sink in by a span is mostly the sink. Position 0 marks it, for `fit`.
    without_sink = np.array([reading.piece.offset + reading.positions[0] > 0 for reading in readings])
    marks = pa.array(np.zeros(len(nulls), np.int32), mask=without_sink.repeat(rows_per_position))
    return {"position": marks, "token_id": nulls}


def _feature_columns(reading: SaeReading) -> dict[str, pa.Array]:
    """Returns each state's active features and their activations, the strongest first, and its two distances."""
    states, features = np.nonzero(reading.activations)  # each [active features of all states], by state
    strengths = reading.activations[states, features]
    order = np.lexsort((-strengths, states))
    offsets = states.searchsorted(np.arange(len(reading.activations) + 1)).astype(np.int32)
    return {
        "features": pa.ListArray.from_arrays(offsets, features[order].astype(np.int32)),
        "activations": pa.ListArray.from_arrays(offsets, strengths[order]),
        "squared_error": pa.array(reading.squared_error),
        "squared_deviation": pa.array(reading.squared_deviation),
    }
