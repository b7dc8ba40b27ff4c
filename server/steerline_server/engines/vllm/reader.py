"""After each step, takes what requests asked for from the taps. Only that leaves the device."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from steerline_server.engines.vllm.job import Job, Kind, Part, on_device
from steerline_server.engines.vllm.steering import Batch
from steerline_server.engines.vllm.taps import Tap


class Wish:
    """What one request wants read at the layers that this worker holds."""

    def __init__(self, job: Job, length: int, cells: Mapping[int, int], layers: range, device: torch.device) -> None:
        self.job = job
        self.length = length  # of the request's prompt
        self.unread = 0  # positions before this have been read, though a preemption may compute them again
        self.probes = [index for index, (layer, _) in enumerate(job.probes) if layer in layers]
        self.probe_layers = [job.probes[index][0] for index in self.probes]
        if self.probes:
            self.probe_directions = on_device([job.probes[index][1] for index in self.probes], device)
        self.gates = {index: cells[index] for index in job.gated if index in cells}
        captured = job.capture.layers if job.capture else []
        self.columns = [index for index, layer in enumerate(captured) if layer in layers]
        self.captured = [captured[index] for index in self.columns]
        if job.capture and job.capture.directions:
            self.directions = on_device([job.capture.directions], device)
        self.layers = {*self.probe_layers, *self.captured, *(job.edits[index].layer for index in self.gates)}


class Reader:
    def __init__(self, taps: Mapping[int, Tap], device: torch.device) -> None:
        self._taps = taps
        self._device = device
        self._captures: list[tuple[Wish, int, list[int]]] = []  # with the first of its places, and the batch's rows
        self._watched: list[tuple[Wish, int]] = []  # with the batch's row
        self.scored: list[tuple[Wish, int]] = []  # with its place among the batch's requests
        # Copies to the host are only started in a step. Each of these turns one into Parts when it has arrived.
        self._pending: list[Callable[[], Iterator[Part]]] = []

    def plan(self, batch: Batch, wishes: Sequence[Wish | None]) -> set[int]:
        """Finds this step's rows to read, and returns the layers that must keep their states."""
        self._captures, self._watched, self.scored = [], [], []
        layers: set[int] = set()
        ends, offsets = (batch.starts + batch.counts).tolist(), (batch.counts.cumsum() - batch.counts - batch.starts)
        for index, (wish, start, end, offset) in enumerate(
            zip(wishes, batch.starts.tolist(), ends, offsets.tolist(), strict=True)
        ):
            if wish is None or end <= wish.unread:
                continue
            if wish.job.capture and wish.captured:
                positions = wish.job.capture.positions
                first, stop = bisect_left(positions, max(start, wish.unread)), bisect_left(positions, end)
                if first < stop:
                    self._captures.append((wish, first, [offset + at for at in positions[first:stop]]))
            if end >= wish.length and (wish.probes or wish.gates):
                self._watched.append((wish, offset + end - 1))
            if end == wish.length and wish.job.scored:
                self.scored.append((wish, index))
            wish.unread = end
            layers |= wish.layers
        return layers

    def read_taps(self) -> None:
        if self._captures:
            self._read_captures()
        if probed := [(wish, row) for wish, row in self._watched if wish.probes]:
            self._read_probes(probed)
        if gated := [(wish, row) for wish, row in self._watched if wish.gates]:
            self._read_gates(gated)

    def read_logits(self, logits: torch.Tensor) -> None:
        """logits: [requests, vocabulary]. vLLM's own `logprob_token_ids` spoils the top logprobs of its neighbours."""
        wishes, rows = zip(*self.scored, strict=True)
        logits = logits[list(rows)].float()
        owners = [index for index, wish in enumerate(wishes) for _ in wish.job.scored]
        picked = _to_host(logits.log_softmax(-1)[owners, [token for wish in wishes for token in wish.job.scored]])
        likeliest = _to_host(logits.argmax(-1))

        def parts() -> Iterator[Part]:
            pieces = picked.split([len(wish.job.scored) for wish in wishes])
            for wish, token, piece in zip(wishes, likeliest.tolist(), pieces, strict=True):
                yield Part(wish.job.ticket, "scores", 0, 1, [token], piece.numpy().tobytes())

        self._pending.append(parts)

    def take(self) -> list[Part]:
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)
        pending, self._pending = self._pending, []
        return [part for parts in pending for part in parts()]

    def _gather(self, layers: set[int], rows: list[int]) -> tuple[torch.Tensor, dict[int, int]]:
        """The states [rows, layers, hidden], and each layer's place in them."""
        index = torch.tensor(rows, device=self._device)
        states = torch.stack([self._taps[layer].states[index] for layer in layers], dim=1)
        return states, {layer: place for place, layer in enumerate(layers)}

    def _read_captures(self) -> None:
        layers = {layer for wish, _, _ in self._captures for layer in wish.captured}
        states, place_of = self._gather(layers, [row for _, _, rows in self._captures for row in rows])
        taken = []
        for (wish, first, rows), own in zip(
            self._captures, states.split([len(rows) for _, _, rows in self._captures]), strict=True
        ):
            capture = wish.job.capture
            assert capture is not None
            own = own[:, [place_of[layer] for layer in wish.captured]].float()
            if capture.pooled:
                own = own.sum(0, keepdim=True)
            if capture.directions:
                directions = wish.directions.view(len(capture.layers), -1, own.shape[-1])[wish.columns]
                own = torch.einsum("plh,lvh->plv", own, directions)
            taken.append((Part(wish.job.ticket, "states", first, len(rows), wish.columns, b""), _to_host(own)))
        self._pending.append(lambda: (replace(part, data=own.numpy().tobytes()) for part, own in taken))

    def _read_probes(self, watched: list[tuple[Wish, int]]) -> None:
        wishes = [wish for wish, _ in watched]
        layers = [layer for wish in wishes for layer in wish.probe_layers]
        states, place_of = self._gather(set(layers), [row for _, row in watched])
        owners = np.arange(len(wishes)).repeat([len(wish.probes) for wish in wishes])
        states = states[torch.from_numpy(owners), [place_of[layer] for layer in layers]].float()
        readings = (states * torch.cat([wish.probe_directions for wish in wishes])).sum(-1)
        self._hand_over(readings, [self._head(wish, "probes", wish.probes) for wish in wishes])

    def _read_gates(self, watched: list[tuple[Wish, int]]) -> None:
        index = torch.tensor([row for _, row in watched], device=self._device)
        acted = torch.cat([tap.acted[index] for tap in self._taps.values()], dim=1)  # [requests, cells]
        owners = [owner for owner, (wish, _) in enumerate(watched) for _ in wish.gates]
        acted = acted[owners, [cell for wish, _ in watched for cell in wish.gates.values()]]
        self._hand_over(acted.float(), [self._head(wish, "gates", list(wish.gates)) for wish, _ in watched])

    @staticmethod
    def _head(wish: Wish, kind: Kind, columns: list[int]) -> Part:
        return Part(wish.job.ticket, kind, wish.unread - wish.length, 1, columns, b"")

    def _hand_over(self, values: torch.Tensor, heads: list[Part]) -> None:
        """values: one for each column of each part."""
        values = _to_host(values)

        def parts() -> Iterator[Part]:
            data, start = values.numpy().tobytes(), 0
            for head in heads:
                yield replace(head, data=data[start : (start := start + 4 * len(head.columns))])

        self._pending.append(parts)


def _to_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to("cpu", non_blocking=True)
