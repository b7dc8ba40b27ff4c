"""Loss: each text's likelihood under every case, and its KL from the baseline."""

import asyncio
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from functools import partial
from typing import NamedTuple

from steerline_data.cases import PromptedCase
from steerline_data.errors import SteerlineError, error_context
from steerline_data.positions import Positions, parse_positions
from steerline_data.specs import LossSpec, check_acts_before
from steerline_server import metrics
from steerline_server.calls.cases import in_messages
from steerline_server.calls.common import Backend, NextRows, Request
from steerline_server.calls.experiment import Experiment
from steerline_server.calls.loss_tables import LossTables, Window
from steerline_server.calls.prompted import Baseline, PromptedRun, check_prompted_size, prompted_runs, run_experiment
from steerline_server.calls.prompts import CheckedPrompt, check_prompts
from steerline_server.calls.windows import positions_in
from steerline_server.engines.items import Item
from steerline_server.engines.readouts.own_tokens import OwnTokens
from steerline_server.engines.tokens import Ids
from steerline_server.scheduling.chunks import Usage
from steerline_server.tokenization.tokens import Piece

_ROW_BYTES = 80  # of the table, less its names


class _ScoredPiece(NamedTuple):
    piece: Piece
    predicted: list[int]  # the positions in it of the tokens whose prediction counts; at least one


async def loss(backend: Backend, spec: LossSpec, request: Request, usage: Usage) -> AsyncGenerator[NextRows]:
    await asyncio.to_thread(check_prompted_size, spec, request)
    experiment = await asyncio.to_thread(Experiment, backend, spec.cases, request)
    texts = await asyncio.to_thread(check_prompts, backend, spec, request)
    windows = await asyncio.to_thread(_windows, backend, spec, experiment, texts)
    baselines = [Baseline(window.text, window.item) for window in windows]
    make_run = partial(_run, spec, experiment)
    prompted = await asyncio.to_thread(prompted_runs, backend, spec, request, baselines, make_run)
    noisy = experiment.pushes is not None
    tables = LossTables(texts, windows, prompted, experiment.labels, spec.per_token, noisy)
    label_bytes = experiment.label_bytes

    def case_bytes(index: int) -> int:
        window = windows[index]
        row_bytes = _ROW_BYTES + label_bytes + len(texts[window.text].id)
        return row_bytes * len(window.places) if spec.per_token else row_bytes

    if windows:
        results = run_experiment(backend, [window.item for window in windows], prompted, experiment.pushes, usage)
        async with aclosing(in_messages(backend, results, case_bytes)) as stream:
            async for runs in stream:
                with metrics.stage("table"):
                    table = tables.add(runs)
                yield NextRows(table, tables.texts_done)
    if tables.texts_done < len(texts):
        yield NextRows(tables.finish(), len(texts))


def _windows(backend: Backend, spec: LossSpec, experiment: Experiment, texts: Sequence[CheckedPrompt]) -> list[Window]:
    """Returns the texts' windows that have a token to predict. Without `spec.window`, a text is one window."""
    reads_kl = "kl" in backend.model.readouts
    windows = []
    for index, text in enumerate(texts):
        with error_context(str(text)):
            if text.choices:
                raise SteerlineError("a text for its loss cannot have choices")
            scored_pieces = list(_scored_pieces(backend, spec, text))
            for number, (piece, predicted) in enumerate(scored_pieces, 1):
                cases = experiment.cases_for(text, partial(_check_steer, piece=piece, end=predicted[-1]))
                window = Window(
                    text=index,
                    item=Item(piece.ids, cases, (OwnTokens(predicted, kl=reads_kl),)),
                    places=[piece.offset + position for position in predicted],
                    token_ids=[piece.ids[position] for position in predicted],
                    is_last=number == len(scored_pieces),
                )
                windows.append(window)
    return windows


def _run(
    spec: LossSpec, experiment: Experiment, case: PromptedCase, text: CheckedPrompt, baseline: Item
) -> PromptedRun:
    """Returns a text's run under a case that has a system prompt. With those, a text is one window."""
    predicted = spec.predicted_under_a_system(len(text.context), text.spans)
    check = partial(_check_steer, piece=Piece(text.context), end=predicted[-1])
    item = Item(text.context, experiment.prompted_case(case.place, text.spans, check), (OwnTokens(predicted),))
    return PromptedRun(case.place, item, aligned=_ending(item) == _ending(baseline))


def _ending(item: Item) -> tuple[Ids, list[int]]:
    """Returns a text's tokens from the first that is predicted, and the places of the predicted ones among them."""
    [readout] = item.readouts
    first = readout.positions_read[0]  # whose state predicts the token after it
    return item.tokens[first + 1 :], [position - first for position in readout.positions_read]


def _scored_pieces(backend: Backend, spec: LossSpec, text: CheckedPrompt) -> Iterator[_ScoredPiece]:
    first, *later = backend.tokenizer.pieces(text.context, spec.window)
    if predicted := spec.predicted(len(first.ids), text.spans):
        yield _ScoredPiece(first, predicted)
    for piece in later:
        if predicted := list(positions_in(piece, parse_positions(spec.on))):
            yield _ScoredPiece(piece, predicted)


def _check_steer(positions: Positions, piece: Piece, end: int) -> None:
    """A text's last window may be too short for a slice, and is then as the baseline. An index must be in it."""
    if not piece.start:
        check_acts_before(positions, len(piece.ids), end)
        return
    try:
        positions.ranges(len(piece.ids))
    except SteerlineError as error:
        raise SteerlineError(
            f"{error}, its last window; positions count in each window, so give a slice, such as '5:6' for '5'"
        ) from None
