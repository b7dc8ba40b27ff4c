"""Computes `States`, and `DirectionLens`, which needs no request."""

from collections.abc import Sequence

from steerline_server.engines.items import Item
from steerline_server.engines.readouts.direction_lens import DirectionLens, TopTokens
from steerline_server.engines.readouts.states import Projections, StateLens, States, StateValues
from steerline_server.engines.vllm.client.readouts.captured import Captured
from steerline_server.engines.vllm.client.readouts.reader import NodeReply, NodeRequest, ServedModel, VllmReader
from steerline_server.engines.vllm.payloads import PackedCapture, floats


class StatesReader(VllmReader[States]):
    """The workers pool and project states as they read them. A lens is applied afterwards, since under pipeline
    parallelism the head is on another worker than most layers."""

    def __init__(self, item: Item, readout: States, model: ServedModel) -> None:
        super().__init__(item, readout, model)
        self._lens = readout.view if isinstance(readout.view, StateLens) else None
        is_lens_of_a_mean = self._lens is not None and readout.pooled
        width = model.info.hidden if is_lens_of_a_mean else readout.view.width
        self._captured = Captured(len(readout.positions), len(readout.sites), width, readout.pooled)

    def ask(self, request: NodeRequest) -> NodeRequest:
        if request.path:
            return request
        readout = self.readout
        directions = readout.view.directions.tobytes() if isinstance(readout.view, Projections) else None
        capture = PackedCapture(list(readout.sites), list(readout.positions), readout.pooled, directions)
        return request.capturing("states", capture)

    async def digest(self, replies: Sequence[NodeReply]) -> None:
        """A batch's size allows for its results, and the states behind a lens are hundreds of times as large."""
        for report in replies[0].take_reports("states"):  # of the only case, and the empty path
            values = floats(report.data)
            if self._lens is not None and not self.readout.pooled:
                values = await self.model.head.lens(values.reshape(-1, self.model.info.hidden), self._lens.count)
            self._captured.put(report, values)

    async def result(self, replies: Sequence[NodeReply]) -> StateValues:
        await self.digest(replies)
        values = self._captured.values()
        if self._lens is not None and self.readout.pooled:
            of_each_site = await self.model.head.lens(values[0], self._lens.count)
            values = of_each_site[None]
        return StateValues(values, self.readout.view)


class DirectionLensReader(VllmReader[DirectionLens]):
    async def result(self, replies: Sequence[NodeReply]) -> TopTokens:
        columns = await self.model.head.lens(self.readout.directions, self.readout.count, are_directions=True)
        return TopTokens.from_columns(columns)
