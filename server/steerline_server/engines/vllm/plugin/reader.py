"""After each step, takes what requests asked for from the hooks. Only that leaves the device."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import ArrayLike

from steerline_server.engines.torch.copies import upload
from steerline_server.engines.vllm.payloads import Instructions, ReportKind, WorkerReport, on_device
from steerline_server.engines.vllm.plugin.hooks import LayerHook
from steerline_server.engines.vllm.plugin.steering import StepBatch

_FLOAT_BYTES = 4
_FIRST_KEPT = 1  # the first row of a hook's `states` that is read; row 0 takes all the tokens that are not


class RequestReads:
    """What one request wants read at the layers that this worker holds."""

    def __init__(
        self,
        instructions: Instructions,
        prompt_length: int,
        column_of_edit: Mapping[int, int],
        layers: range,
        device: torch.device,
    ) -> None:
        self.instructions = instructions
        self.prompt_length = prompt_length
        self.first_unread = 0  # positions before this have been read, though a preemption may compute them again

        monitors = {index: monitor for index, monitor in enumerate(instructions.monitors) if monitor.layer in layers}
        self.monitor_indices = list(monitors)  # among all the request's monitors
        self.monitor_layers = [monitor.layer for monitor in monitors.values()]
        if monitors:
            directions = [monitor.direction for monitor in monitors.values()]
            self.monitor_directions = on_device(directions, device)  # [monitors, hidden]

        # For each gated edit, by its index, the column of the hooks' effects that it is in.
        self.gate_columns = {index: column_of_edit[index] for index in instructions.gated if index in column_of_edit}
        gate_layers = [instructions.edits[index].layer for index in self.gate_columns]

        all_capture_layers = instructions.capture.layers if instructions.capture else []
        self.capture_indices = [index for index, layer in enumerate(all_capture_layers) if layer in layers]
        self.capture_layers = [all_capture_layers[index] for index in self.capture_indices]
        if instructions.capture and instructions.capture.directions:
            # [1, layers * vectors * hidden]
            self.capture_directions = on_device([instructions.capture.directions], device)

        self.layers = {*self.monitor_layers, *gate_layers, *self.capture_layers}


@dataclass(slots=True)
class _CapturedRows:
    """The rows of this step whose states one request captures."""

    request: RequestReads
    first_index: int  # of the first row's position, among all that the request captures
    rows: list[int]


@dataclass(slots=True)
class _WatchedRow:
    """The row of this step from which a request with monitors or gates gets its next token."""

    request: RequestReads
    row: int


@dataclass(slots=True)
class _ScoredRequest:
    """A request whose prompt ends in this step, and that wants the logprobs of some tokens after it."""

    request: RequestReads
    index: int  # among the batch's requests, each of which has a row of the logits


class StepReader:
    """In each step, `plan` comes before the forward pass, and `read_hooks` and `read_logits` after it."""

    def __init__(self, hooks: Mapping[int, LayerHook], kept_at: torch.Tensor) -> None:
        self._hooks = hooks
        self._kept_at = kept_at  # [tokens], which all the hooks share
        self._device = kept_at.device
        self._kept_rows = np.zeros(0, np.int64)  # the batch's rows that the hooks keep, ascending
        self._captured: list[_CapturedRows] = []
        self._watched: list[_WatchedRow] = []
        self._scored: list[_ScoredRequest] = []
        # Copies to the host are only started in a step. Each of these turns one into reports when it has arrived.
        self._pending: list[Callable[[], Iterator[WorkerReport]]] = []
        self._latest_copy = None if self._device.type == "cpu" else torch.Event(self._device)

    @property
    def wants_logits(self) -> bool:
        return bool(self._scored)

    def plan(self, batch: StepBatch, requests: Sequence[RequestReads | None]) -> set[int]:
        """Finds this step's rows to read, and returns the layers that must keep their states."""
        self._captured = []
        self._watched = []
        self._scored = []
        layers: set[int] = set()
        starts = batch.first_positions.tolist()
        stops = (batch.first_positions + batch.row_counts).tolist()
        first_rows = (batch.row_counts.cumsum() - batch.row_counts).tolist()
        for index, (request, start, stop, first_row) in enumerate(
            zip(requests, starts, stops, first_rows, strict=True)
        ):
            if request is None or stop <= request.first_unread:
                continue
            position_to_row = first_row - start
            if request.instructions.capture and request.capture_layers:
                wanted = request.instructions.capture.positions
                first_index = bisect_left(wanted, max(start, request.first_unread))
                if positions := wanted[first_index : bisect_left(wanted, stop)]:
                    rows = [position + position_to_row for position in positions]
                    self._captured.append(_CapturedRows(request, first_index, rows))
            if stop >= request.prompt_length and (request.monitor_indices or request.gate_columns):
                self._watched.append(_WatchedRow(request, stop - 1 + position_to_row))
            if stop == request.prompt_length and request.instructions.scored:
                self._scored.append(_ScoredRequest(request, index))
            request.first_unread = stop
            layers |= request.layers
        if layers or len(self._kept_rows):  # otherwise the hooks keep nothing, as in the step before
            self._keep([watched.row for watched in self._watched] + self._all_captured_rows())
        return layers

    def read_hooks(self) -> None:
        if self._captured:
            self._read_captures()
        if with_monitors := [watched for watched in self._watched if watched.request.monitor_indices]:
            self._read_monitors(with_monitors)
        if with_gates := [watched for watched in self._watched if watched.request.gate_columns]:
            self._read_gates(with_gates)

    def read_logits(self, logits: torch.Tensor) -> None:
        """Reads the scored tokens' logprobs from the logits [requests, vocabulary].

        vLLM's own `logprob_token_ids` would spoil the top logprobs of the other requests in the batch.
        """
        all_instructions = [scored.request.instructions for scored in self._scored]
        logits = logits[self._index([scored.index for scored in self._scored])].float()
        token_counts = [len(instructions.scored) for instructions in all_instructions]
        tokens = self._index([token for instructions in all_instructions for token in instructions.scored])
        logprobs = self._to_host(logits.log_softmax(-1)[self._owners(token_counts), tokens])  # [scored tokens]
        top_tokens = self._to_host(logits.argmax(-1))  # [scored requests]

        def reports() -> Iterator[WorkerReport]:
            by_request = zip(all_instructions, top_tokens.tolist(), logprobs.split(token_counts), strict=True)
            for instructions, top_token, values in by_request:
                data = values.numpy().tobytes()
                yield WorkerReport(instructions.ticket, "scores", start=0, count=1, columns=[top_token], data=data)

        self._pending.append(reports)

    def take(self) -> list[WorkerReport]:
        """Returns all that has been read since the last call, once it has reached the host."""
        if self._latest_copy and self._pending:
            self._latest_copy.synchronize()
        pending = self._pending
        self._pending = []
        return [report for reports in pending for report in reports()]

    def _all_captured_rows(self) -> list[int]:
        return [row for captured in self._captured for row in captured.rows]

    def _keep(self, rows: list[int]) -> None:
        """Tells the hooks to keep these rows of the batch, and no others."""
        self._kept_rows = np.unique(np.array(rows, np.int64))
        kept_at = np.zeros(len(self._kept_at), np.int64)
        kept_at[self._kept_rows] = _FIRST_KEPT + np.arange(len(self._kept_rows))
        self._kept_at.copy_(self._index(kept_at))

    def _where_kept(self, rows: list[int]) -> torch.Tensor:
        """Returns the rows of the hooks' `states` and `acted` that hold these rows of the batch."""
        return self._index(_FIRST_KEPT + self._kept_rows.searchsorted(rows))

    def _gather(self, layers: set[int], rows: list[int]) -> tuple[torch.Tensor, dict[int, int]]:
        """Returns the states [rows, layers, hidden], and each layer's index in them."""
        index_of_layer = {layer: index for index, layer in enumerate(layers)}
        kept_at = self._where_kept(rows)
        states = torch.stack([self._hooks[layer].states[kept_at] for layer in index_of_layer], dim=1)
        return states, index_of_layer

    def _read_captures(self) -> None:
        layers = {layer for captured in self._captured for layer in captured.request.capture_layers}
        all_states, index_of_layer = self._gather(layers, self._all_captured_rows())
        states_by_request = all_states.split([len(captured.rows) for captured in self._captured])
        headers = []
        copies = []
        for captured, states in zip(self._captured, states_by_request, strict=True):
            request = captured.request
            own_layers = self._index([index_of_layer[layer] for layer in request.capture_layers])
            copies.append(self._to_host(self._reduced(request, states[:, own_layers].float())))
            header = WorkerReport(
                request.instructions.ticket,
                "states",
                start=captured.first_index,
                count=len(captured.rows),
                columns=request.capture_indices,
                data=b"",
            )
            headers.append(header)

        def reports() -> Iterator[WorkerReport]:
            for header, copy in zip(headers, copies, strict=True):
                yield replace(header, data=copy.numpy().tobytes())

        self._pending.append(reports)

    def _reduced(self, request: RequestReads, states: torch.Tensor) -> torch.Tensor:
        """Returns the states [positions, layers, hidden], summed and projected if the request's capture says so."""
        capture = request.instructions.capture
        assert capture is not None
        if capture.pooled:
            states = states.sum(0, keepdim=True)
        if capture.directions:
            hidden = states.shape[-1]
            all_directions = request.capture_directions.view(len(capture.layers), -1, hidden)
            directions = all_directions[self._index(request.capture_indices)]  # [layers, vectors, hidden]
            states = torch.einsum("plh,lvh->plv", states, directions)
        return states

    def _read_monitors(self, watched_rows: list[_WatchedRow]) -> None:
        requests = [watched.request for watched in watched_rows]
        layers = [layer for request in requests for layer in request.monitor_layers]  # [monitors]
        all_states, index_of_layer = self._gather(set(layers), [watched.row for watched in watched_rows])
        owners = self._owners([len(request.monitor_indices) for request in requests])
        states = all_states[owners, self._index([index_of_layer[layer] for layer in layers])].float()
        directions = torch.cat([request.monitor_directions for request in requests])  # [monitors, hidden]
        readings = (states * directions).sum(-1)
        self._hand_over(readings, [_token_header(request, "monitors", request.monitor_indices) for request in requests])

    def _read_gates(self, watched_rows: list[_WatchedRow]) -> None:
        requests = [watched.request for watched in watched_rows]
        kept_at = self._where_kept([watched.row for watched in watched_rows])
        all_acted = torch.cat([hook.acted[kept_at] for hook in self._hooks.values()], dim=1)  # [requests, columns]
        owners = self._owners([len(request.gate_columns) for request in requests])
        columns = self._index([column for request in requests for column in request.gate_columns.values()])
        acted = all_acted[owners, columns].float()  # [gated edits]
        self._hand_over(acted, [_token_header(request, "gates", list(request.gate_columns)) for request in requests])

    def _hand_over(self, values: torch.Tensor, headers: list[WorkerReport]) -> None:
        """Starts to copy the values, which are one for each column of each header, in order."""
        copy = self._to_host(values)

        def reports() -> Iterator[WorkerReport]:
            data = copy.numpy().tobytes()
            start = 0
            for header in headers:
                stop = start + _FLOAT_BYTES * len(header.columns)
                yield replace(header, data=data[start:stop])
                start = stop

        self._pending.append(reports)

    def _owners(self, counts: list[int]) -> torch.Tensor:
        """Returns the request that each value belongs to, where they have so many each: [2, 1] gives [0, 0, 1]."""
        return self._index(np.arange(len(counts)).repeat(counts))

    def _index(self, values: ArrayLike) -> torch.Tensor:
        """Returns an index on the device. A list as an index would be a blocking copy, which waits for the model."""
        return upload(np.array(values, np.int64), self._device)

    def _to_host(self, tensor: torch.Tensor) -> torch.Tensor:
        """Starts a copy, and returns its destination, which may be read only in `take`."""
        copy = tensor.to("cpu", non_blocking=True)
        if self._latest_copy:
            self._latest_copy.record(torch.accelerator.current_stream(self._device))
        return copy


def _token_header(request: RequestReads, kind: ReportKind, columns: list[int]) -> WorkerReport:
    """Returns a report, without its data, about the token that the request generates in this step."""
    tokens_generated = request.first_unread - request.prompt_length
    return WorkerReport(request.instructions.ticket, kind, start=tokens_generated, count=1, columns=columns, data=b"")
