"""Puts a capture together from its reports, of which there is one for each step and each stage of a pipeline."""

from collections.abc import Sequence

import numpy as np

from steerline_server.engines.readouts.base import last_output
from steerline_server.engines.vllm.client.readouts.reader import NodeReply, NodeRequest, ServedModel
from steerline_server.engines.vllm.client.remote_head import Floats
from steerline_server.engines.vllm.payloads import PackedCapture, WorkerReport, floats


class Captured:
    def __init__(self, positions: int, sites: int, width: int, pooled: bool = False) -> None:
        self._pooled = pooled
        self._values = np.zeros((1 if pooled else positions, sites, width), np.float32)
        self._times_read = np.zeros((positions, sites), int)

    def put(self, report: WorkerReport, values: Floats) -> None:
        """Takes the report's data, or what has been made of each of its states."""
        positions, _ = self._times_read.shape
        indices = slice(report.start, report.start + report.count)
        self._times_read[indices, report.columns] += 1
        if self._pooled:
            self._values[0, report.columns] += values.reshape(len(report.columns), -1) / positions
        else:
            self._values[indices, report.columns] = values.reshape(report.count, len(report.columns), -1)

    def values(self) -> Floats:
        """Returns [positions (1 when pooled), sites, width]."""
        if (self._times_read != 1).any():
            raise RuntimeError("vLLM's workers did not report each state exactly once")
        return self._values


def asking_for_final_states(request: NodeRequest, positions: Sequence[int], model: ServedModel) -> NodeRequest:
    """Returns the request, which also reads the last block's output if it is of the item's own tokens alone."""
    if request.path:
        return request
    return request.capturing("final", PackedCapture([last_output(model.info.layers)], list(positions)))


def final_states(replies: Sequence[NodeReply], positions: int, model: ServedModel) -> Floats:
    """Returns what `asking_for_final_states` has asked for: [each case's positions in turn, hidden]."""
    by_case = []
    for reply in replies:
        if not reply.request.path:
            captured = Captured(positions, sites=1, width=model.info.hidden)
            for report in reply.take_reports("final"):
                captured.put(report, floats(report.data))
            by_case.append(captured.values()[:, 0])
    return np.concatenate(by_case)
