"""Loss: each text's likelihood under every case, and its KL from the baseline."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from functools import partial

from steerline_data.errors import SteerlineError, error_context
from steerline_data.positions import Positions, parse_positions
from steerline_data.specs import LossSpec, check_acts_before
from steerline_server import metrics
from steerline_server.calls.cases import Experiment, in_messages, run_cases
from steerline_server.calls.common import Backend, Progress, Request, Row, prepare
from steerline_server.calls.loss_tables import LossTables, Window
from steerline_server.calls.windows import positions_in
from steerline_server.engines.items import Item
from steerline_server.engines.readouts.own_tokens import OwnTokens
from steerline_server.scheduling.chunks import Usage
from steerline_server.tokenization.tokens import Piece

_ROW_BYTES = 80  # of the table, less its names


async def loss(backend: Backend, request: Request, spec: LossSpec, usage: Usage) -> AsyncGenerator[Progress]:
    experiment = await asyncio.to_thread(Experiment, backend, request, spec.cases)
    rows, windows = await asyncio.to_thread(_checked, backend, request.for_saes_of(spec.steers), experiment, spec)
    labels = experiment.labels
    tables = LossTables(rows, windows, labels, spec.per_token, noisy=experiment.pushes is not None)

    def case_bytes(index: int) -> int:
        window = windows[index]
        each = int(_ROW_BYTES + labels.nbytes // len(labels) + len(rows[window.text].id))
        return each * len(window.places) if spec.per_token else each

    if windows:
        results = run_cases(backend, [window.item for window in windows], [experiment.pushes] * len(windows), usage)
        async with aclosing(in_messages(backend, results, case_bytes)) as stream:
            async for runs in stream:
                with metrics.stage("table"):
                    table = tables.add(runs)
                yield Progress(table, tables.texts_done)
    if tables.texts_done < len(rows):
        yield Progress(tables.finish(), len(rows))


def _checked(
    backend: Backend, request: Request, experiment: Experiment, spec: LossSpec
) -> tuple[list[Row], list[Window]]:
    """The texts, and the windows of them that have a token to predict. Without `spec.window`, a text is one window."""
    rows = list(prepare(backend, request, need_choices=False, windowed=spec.window is not None))
    reads_kl = "kl" in backend.model.readouts
    windows = []
    for text, row in enumerate(rows):
        with error_context(str(row)):
            if row.choices:
                raise SteerlineError("a text for its loss cannot have choices")
            chosen = list(_predicted(backend, row, spec))
            for number, (piece, predicted) in enumerate(chosen, 1):
                cases = experiment.for_row(row, partial(_check_steer, piece=piece, end=predicted[-1]))
                item = Item(piece.ids, cases, (OwnTokens(predicted, kl=reads_kl),))
                places = [piece.offset + at for at in predicted]
                token_ids = [piece.ids[at] for at in predicted]
                windows.append(Window(text, item, places, token_ids, is_last=number == len(chosen)))
    return rows, windows


def _predicted(backend: Backend, row: Row, spec: LossSpec) -> Iterator[tuple[Piece, list[int]]]:
    """Each window that has tokens whose prediction counts, with their positions in it."""
    positions = parse_positions(spec.on)
    first, *later = [Piece(row.context)] if spec.window is None else backend.tokenizer.pieces(row.context, spec.window)
    if predicted := spec.predicted(len(first.ids), row.spans() if positions.spans else {}):
        yield first, predicted
    for piece in later:
        if predicted := list(positions_in(piece, positions)):
            yield piece, predicted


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
