"""The table of a loss: a row for each text and case, or for each of their tokens."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from steerline_data import schemas
from steerline_server.calls.cases import CaseRun
from steerline_server.calls.noise import push_effects_column
from steerline_server.calls.prompted import PromptedRun
from steerline_server.calls.prompts import CheckedPrompt, key_columns
from steerline_server.engines.items import Item
from steerline_server.engines.readouts.own_tokens import OwnTokens, TokenLogprobs

Figures = Mapping[str, NDArray[np.float64]]  # by their columns' names
Columns = Mapping[str, NDArray[np.generic]]


class Window(NamedTuple):
    """A text, or one window of a long one."""

    text: int  # its place among the request's texts
    item: Item
    places: Sequence[int]  # of its predicted tokens, in the whole text
    token_ids: Sequence[int]  # of those tokens
    is_last: bool  # of its text


class LossTables:
    """Takes the windows' results in order. A text without a window gets rows that have no figures."""

    def __init__(
        self,
        texts: Sequence[CheckedPrompt],
        windows: Sequence[Window],
        prompted: Sequence[Sequence[PromptedRun]],
        labels: pa.Table,
        per_token: bool,
        noisy: bool,
    ) -> None:
        """`prompted` has each window's runs under the cases that have a system prompt."""
        self._texts = texts
        self._windows = windows
        self._prompted = [{run.case: run.item for run in runs} for runs in prompted]
        self._labels = labels
        self._per_token = per_token
        self._schema = schemas.TOKEN_LOSS if per_token else schemas.LOSS
        if noisy:
            self._schema = self._schema.append(schemas.PUSH_EFFECTS).append(schemas.PUSH_KL)
        self._tokens: Counter[int] = Counter()  # how many each text has to predict, in all of its windows
        for window in windows:
            self._tokens[window.text] += len(window.places)
        # For the text at hand: each figure's sum over its windows so far, with a row for each case.
        self._sums: dict[str, NDArray[np.float64]] = {}
        self.texts_done = 0

    def add(self, runs: Sequence[CaseRun]) -> pa.Table | None:
        """Returns the rows that these results complete, if any."""
        tables = []
        for run in runs:
            window = self._windows[run.item]
            tables += self._without_tokens(until=window.text)
            figures = _figures(self._texts[window.text], run)
            if own_item := self._prompted[run.item].get(run.cases.start):
                tables.append(self._prompted_rows(window, own_item, run, figures))
            elif self._per_token:
                tables.append(self._token_rows(window, run, figures))
            else:
                self._add_to_sums(run.cases, figures)
                if window.is_last:
                    tables.append(self._mean_rows(window.text, run.cases))
            if window.is_last and run.cases.stop == len(self._labels):
                self.texts_done += 1
                self._sums.clear()
        return pa.concat_tables(tables).combine_chunks() if tables else None

    def finish(self) -> pa.Table:
        """Returns the rows of the texts after the last window."""
        return pa.concat_tables(self._without_tokens(until=len(self._texts)))

    def _without_tokens(self, until: int) -> list[pa.Table]:
        """Returns the rows of the texts that are not done and come before this one, none of which has a window."""
        cases = np.arange(len(self._labels))
        columns = {} if self._per_token else {"tokens": np.zeros(len(cases), np.int32)}
        tables = [self._table(text, cases, columns) for text in range(self.texts_done, until)]
        self.texts_done = until
        return tables

    def _add_to_sums(self, cases: range, figures: Figures) -> None:
        for name, values in figures.items():
            if name not in self._sums:
                self._sums[name] = np.zeros((len(self._labels), *values.shape[2:]))
            self._sums[name][cases.start : cases.stop] += values.sum(axis=1)

    def _mean_rows(self, text: int, run: range) -> pa.Table:
        cases = np.arange(run.start, run.stop)
        tokens = self._tokens[text]
        means = {name: sums[cases] / tokens for name, sums in self._sums.items()}
        return self._table(text, cases, {**means, "tokens": np.full(len(cases), tokens, np.int32)})

    def _prompted_rows(self, window: Window, item: Item, run: CaseRun, figures: Figures) -> pa.Table:
        """Returns the rows of a case that has a system prompt, and so an `item` of its own tokens."""
        [readout] = item.readouts
        assert isinstance(readout, OwnTokens)
        places = readout.positions
        if self._per_token:
            own_window = window._replace(places=places, token_ids=[item.tokens[place] for place in places])
            return self._token_rows(own_window, run, figures)
        means = {name: values.mean(axis=1) for name, values in figures.items()}
        return self._table(window.text, np.array(run.cases), {**means, "tokens": np.array([len(places)], np.int32)})

    def _token_rows(self, window: Window, run: CaseRun, figures: Figures) -> pa.Table:
        cases = np.arange(run.cases.start, run.cases.stop)
        by_token = {name: np.concatenate(values) for name, values in figures.items()}  # [cases x tokens]
        nll = by_token.pop("nll")
        columns: Columns = {
            **by_token,
            "logprob": -nll,
            "greedy": run.output.of(TokenLogprobs).greedy.ravel(),
            "position": np.tile(window.places, len(cases)),
            "token_id": np.tile(window.token_ids, len(cases)),
        }
        return self._table(window.text, cases.repeat(len(window.places)), columns)

    def _table(self, text: int, cases: NDArray[np.int64], measured: Columns) -> pa.Table:
        """Returns a row for each of `cases`. A column of figures that `measured` lacks is null."""
        labels = self._labels.take(cases)
        columns = {field.name: pa.nulls(len(cases), field.type) for field in self._schema}
        columns |= key_columns([self._texts[text]], len(cases))
        columns |= dict(zip(labels.column_names, labels.columns, strict=True))
        columns |= measured
        if "push_effects" in measured:
            columns["push_effects"] = push_effects_column(columns["push_effects"])
        return pa.table(columns, self._schema)


def _figures(text: CheckedPrompt, run: CaseRun) -> Figures:
    """Returns each figure that was measured, as [cases, tokens]. `push_effects` adds an axis of pushes."""
    scored = text.checked(run.output).of(TokenLogprobs)
    figures = {"nll": -scored.logprobs, "kl": scored.kl}
    if run.noise is not None:
        figures["push_effects"] = -run.noise.logprobs.swapaxes(1, 2)
        figures["push_kl"] = run.noise.kl
    return {name: values for name, values in figures.items() if values is not None}
