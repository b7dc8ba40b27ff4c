"""Sampling a token for every generation of a batch at once, each with its own settings, penalties and seed.

The device gets a fixed number of operations whatever the batch's size, and the host reads back once.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from steerline_server.engines.generation import SampledToken
from steerline_server.engines.planner.indices import int_array
from steerline_server.engines.tokens import Ids
from steerline_server.engines.torch.copies import upload
from steerline_server.engines.torch.kernels.softmax import Softmax, top_tokens
from steerline_server.engines.torch.readouts.head import top_columns
from steerline_server.engines.torch.readouts.sampler import Sampler


class DecodeStep(NamedTuple):
    """One generation's step, once the model has run: all that goes into its next token but the logits."""

    sampler: Sampler
    tokens: Ids  # so far
    readings: Sequence[float]  # as in `SampledToken`
    acted: Sequence[bool]  # as in `SampledToken`


def sample_tokens(logits: torch.Tensor, steps: Sequence[DecodeStep], softmax: Softmax) -> list[SampledToken]:
    """Samples a token for each step, from its row of the float32 logits [steps, vocabulary]. It may overwrite them."""
    top = top_tokens(logits)
    top_logit = logits.gather(1, top[:, None])  # which is not finite if any of the row's is NaN or infinitely large
    chosen = _choose(logits, top, steps, softmax)[:, None]

    # All that the host needs travels as one table of floats, [steps, columns]. A float32 holds any token's id.
    columns = [chosen.float(), top_logit]
    top_counts = [step.sampler.settings.logprobs for step in steps if step.sampler.settings.logprobs is not None]
    most_top = max(top_counts, default=0)
    if top_counts:
        logprobs, _ = softmax.logprobs(logits)
        columns.append(logprobs.gather(1, chosen))
        if most_top:
            columns.append(top_columns(logprobs, most_top, vocabulary=logprobs.shape[1]))
    table = torch.cat(columns, 1).tolist()
    return [_sampled_token(step, row, most_top) for step, row in zip(steps, table, strict=True)]


def _sampled_token(step: DecodeStep, row: list[float], most_top: int) -> SampledToken:
    """`row` has the token and the top logit; then, if any step asks, its logprob and the `top_columns`."""
    token, top_logit, *reported = row
    finite = math.isfinite(top_logit) and all(map(math.isfinite, step.readings))
    top_count = step.sampler.settings.logprobs
    if top_count is None:
        return SampledToken(int(token), step.readings, step.acted, finite=finite)
    logprob, *of_top = reported
    top_logprobs = of_top[:top_count]
    top_ids = map(int, of_top[most_top : most_top + top_count])
    top = list(zip(top_ids, top_logprobs, strict=True))
    return SampledToken(int(token), step.readings, step.acted, logprob, top, finite)


def _choose(logits: torch.Tensor, top: torch.Tensor, steps: Sequence[DecodeStep], softmax: Softmax) -> torch.Tensor:
    """Returns each step's token, [steps]. `top` has the likeliest ones before any penalty."""
    if any(step.sampler.penalises for step in steps):
        logits = _penalised(logits, steps)
        top = top_tokens(logits)
    drawing = [row for row, step in enumerate(steps) if step.sampler.draws]
    if not drawing:
        return top
    if len(drawing) == len(steps):
        return _draw(logits, steps, softmax)
    rows = upload(int_array(drawing), logits.device)
    drawn = _draw(logits.index_select(0, rows), [steps[row] for row in drawing], softmax)
    return top.index_copy(0, rows, drawn)


def _penalised(logits: torch.Tensor, steps: Sequence[DecodeStep]) -> torch.Tensor:
    """Returns a copy of the logits, with each step's penalties. Only that for repetition counts the prompt's tokens."""
    vocabulary = logits.shape[1]
    # Each has an entry for every distinct token that a penalising step has seen.
    places = []  # in the flattened logits
    factors = []
    deductions = []
    for row, step in enumerate(steps):
        if step.sampler.penalises:
            penalties = step.sampler.settings.penalties
            seen = step.sampler.seen(step.tokens)
            places.append(row * vocabulary + seen.tokens)
            factors.append(np.full(len(seen.tokens), penalties.repetition))
            was_generated = seen.times_generated > 0
            deductions.append(penalties.frequency * seen.times_generated + penalties.presence * was_generated)
    place = upload(np.concatenate(places), logits.device)
    factor = upload(np.concatenate(factors, dtype=np.float32), logits.device)
    deduction = upload(np.concatenate(deductions, dtype=np.float32), logits.device)

    flat = logits.flatten()
    before = flat.index_select(0, place)
    after = torch.where(before > 0, before / factor, before * factor) - deduction
    return flat.index_copy(0, place, after).view(logits.shape)


def _draw(logits: torch.Tensor, steps: Sequence[DecodeStep], softmax: Softmax) -> torch.Tensor:
    """Draws a token for each step, [steps], by the Gumbel-max trick in two rounds.

    In that trick each weight is divided by an exponential random number of its own, and the largest quotient wins.
    Unlike a point on the cumulative sum, the winner survives the rounding that differs from batch to batch, so a seed
    gives the same text in any batch. The vocabulary is laid out as a square. The first round draws one of its lines by
    their total weights, and the second a token in that line. So 49,152 tokens need only 2 x 222 random numbers.
    """
    rows, vocabulary = logits.shape
    side = math.ceil(math.sqrt(vocabulary))
    settings = [step.sampler.truncation for step in steps]
    weights = softmax.weights(logits, settings, width=side * side).view(rows, side, side)
    noise = np.stack([step.sampler.noise(step.tokens, 2 * side) for step in steps])
    line_noise, token_noise = upload(noise, logits.device).split(side, 1)  # each [rows, side]

    line: torch.Tensor = (weights.sum(2) / line_noise).argmax(1)
    weights_of_line = weights[torch.arange(rows, device=logits.device), line]  # [rows, side]
    place_in_line: torch.Tensor = (weights_of_line / token_noise).argmax(1)
    return line * side + place_in_line
