"""After each step, takes what requests asked for from the kept states and the logits. Only that leaves the device."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from steerline_server.engines.base import ModelInfo
from steerline_server.engines.vllm.payloads import ReportKind, WorkerReport
from steerline_server.engines.vllm.plugin.kept_states import KeptStates, WantedStates
from steerline_server.engines.vllm.plugin.request_reads import LocalCapture, RequestReads
from steerline_server.engines.vllm.plugin.step_table import RequestSpan

_FLOAT_BYTES = 4


@dataclass(slots=True)
class _Captured:
    """The states of this step that one of a request's captures takes."""

    request: RequestReads
    capture: LocalCapture
    first_index: int  # of the first row's position, among all that it captures
    wanted: WantedStates


@dataclass(slots=True)
class _Watched:
    """The states, at its monitors or at its gates, of the row from which a request gets its next token."""

    request: RequestReads
    wanted: WantedStates


@dataclass(slots=True)
class _ScoredRequest:
    """A request whose prompt ends in this step, and that wants the logprobs of some tokens after it."""

    request: RequestReads
    index: int  # among the batch's requests, each of which has a row of the logits


class StepReader:
    """In each step, `plan` comes before the forward pass, and `read_states` and `read_logits` after it."""

    def __init__(self, kept: KeptStates, model: ModelInfo) -> None:
        self._kept = kept
        self._model = model
        self._device = kept.states.device
        self._captured: list[_Captured] = []
        self._monitored: list[_Watched] = []
        self._gated: list[_Watched] = []
        self._scored: list[_ScoredRequest] = []
        # Copies to the host are only started in a step. Each of these turns one into reports when it has arrived.
        self._pending: list[Callable[[], Iterator[WorkerReport]]] = []
        self._latest_copy = None if self._device.type == "cpu" else torch.Event(self._device)

    @property
    def wants_logits(self) -> bool:
        return bool(self._scored)

    def plan(self, spans: Sequence[RequestSpan], requests: Sequence[RequestReads | None]) -> list[WantedStates]:
        """Returns the states that are to be read in this step."""
        self._captured = []
        self._monitored = []
        self._gated = []
        self._scored = []
        for index, (span, request) in enumerate(zip(spans, requests, strict=True)):
            if request is None or span.stop <= request.first_unread:
                continue
            self._plan_captures(span, request)
            if span.stop >= request.prompt_length:
                self._plan_next_token(span, request)
            if span.stop == request.prompt_length and request.scored:
                self._scored.append(_ScoredRequest(request, index))
            request.first_unread = span.stop
        watched = [*self._monitored, *self._gated]
        return [captured.wanted for captured in self._captured] + [each.wanted for each in watched]

    def read_states(self) -> None:
        for captured in self._captured:
            self._read_capture(captured)
        if self._monitored:
            self._read_monitors()
        if self._gated:
            self._read_gates()

    def read_logits(self, logits: torch.Tensor) -> None:
        """Reads the scored tokens' logprobs from the logits [requests, vocabulary].

        vLLM's own `logprob_token_ids` would spoil the top logprobs of the other requests in the batch.
        """
        requests = [scored.request for scored in self._scored]
        logits = logits[self._index([scored.index for scored in self._scored])].float()
        token_counts = [len(request.scored) for request in requests]
        owners = self._kept.index(np.arange(len(requests)).repeat(token_counts))  # [2, 1] gives [0, 0, 1]
        tokens = self._index([token for request in requests for token in request.scored])
        logprobs = self._to_host(logits.log_softmax(-1)[owners, tokens])  # [scored tokens]
        top_tokens = self._to_host(logits.argmax(-1))  # [scored requests]

        def reports() -> Iterator[WorkerReport]:
            by_request = zip(requests, top_tokens.tolist(), logprobs.split(token_counts), strict=True)
            for request, top_token, values in by_request:
                data = values.numpy().tobytes()
                yield WorkerReport(request.ticket, "scores", start=0, count=1, columns=[top_token], data=data)

        self._pending.append(reports)

    def take(self) -> list[WorkerReport]:
        """Returns all that has been read since the last call, once it has reached the host."""
        if self._latest_copy and self._pending:
            self._latest_copy.synchronize()
        pending = self._pending
        self._pending = []
        return [report for reports in pending for report in reports()]

    def _plan_captures(self, span: RequestSpan, request: RequestReads) -> None:
        for capture in request.captures:
            first_index = bisect_left(capture.positions, max(span.start, request.first_unread))
            if positions := capture.positions[first_index : bisect_left(capture.positions, span.stop)]:
                wanted = WantedStates(span.rows(positions), capture.sites)
                self._captured.append(_Captured(request, capture, first_index, wanted))

    def _plan_next_token(self, span: RequestSpan, request: RequestReads) -> None:
        if request.monitors.sites:
            self._monitored.append(_Watched(request, WantedStates(span.rows([span.stop - 1]), request.monitors.sites)))
        if request.gates.sites:
            self._gated.append(_Watched(request, WantedStates(span.rows([span.stop - 1]), request.gates.sites)))

    def _read_capture(self, captured: _Captured) -> None:
        capture = captured.capture
        site = capture.sites[0]
        places = self._kept.index(self._kept.places(captured.wanted))
        states = self._kept.states[places, : capture.widest].float()  # [rows, sites, width]
        if site.heads:
            by_head = states.unflatten(2, (self._model.heads, -1))
            states = by_head.index_select(2, self._index(site.heads)).flatten(2)
        if capture.pooled:
            states = states.sum(0, keepdim=True)
        if capture.directions is not None:
            states = torch.einsum("psw,svw->psv", states, capture.directions)
        copy = self._to_host(states)

        def reports() -> Iterator[WorkerReport]:
            yield WorkerReport(
                captured.request.ticket,
                capture.kind,
                start=captured.first_index,
                count=len(captured.wanted.rows),
                columns=capture.indices,
                data=copy.numpy().tobytes(),
            )

        self._pending.append(reports)

    def _read_monitors(self) -> None:
        requests = [watched.request for watched in self._monitored]
        states = self._kept.states[self._places_of(self._monitored)].float()  # [monitors, the widest site's width]
        directions = torch.cat([request.monitors.directions for request in requests])
        readings = (states * directions).sum(-1)
        self._hand_over(
            readings, [_token_header(request, "monitors", request.monitors.indices) for request in requests]
        )

    def _read_gates(self) -> None:
        requests = [watched.request for watched in self._gated]
        offsets = self._index([offset for request in requests for offset in request.gates.offsets])
        acted = self._kept.acted[self._places_of(self._gated), offsets].float()  # [gated edits]
        self._hand_over(acted, [_token_header(request, "gates", request.gates.indices) for request in requests])

    def _places_of(self, all_watched: Sequence[_Watched]) -> torch.Tensor:
        """Returns the place of each one's row at each of its sites, in one list."""
        return self._kept.index(np.concatenate([self._kept.places(watched.wanted)[0] for watched in all_watched]))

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

    def _index(self, values: Sequence[int]) -> torch.Tensor:
        return self._kept.index(np.array(values, np.int64))

    def _to_host(self, tensor: torch.Tensor) -> torch.Tensor:
        """Starts a copy, and returns its destination, which may be read only in `take`."""
        copy = tensor.to("cpu", non_blocking=True)
        if self._latest_copy:
            self._latest_copy.record(torch.accelerator.current_stream(self._device))
        return copy


def _token_header(request: RequestReads, kind: ReportKind, columns: list[int]) -> WorkerReport:
    """Returns a report, without its data, about the token that the request generates in this step."""
    tokens_generated = request.first_unread - request.prompt_length
    return WorkerReport(request.ticket, kind, start=tokens_generated, count=1, columns=columns, data=b"")
