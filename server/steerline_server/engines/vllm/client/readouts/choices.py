"""Computes `Choices`. Each node of the item's tree is a request, which scores the tokens that may follow it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from steerline_server.engines.items import Item
from steerline_server.engines.readouts.choices import ChoiceLogprobs, Choices
from steerline_server.engines.tokens import Ids
from steerline_server.engines.torch.readouts.logprobs import Questions
from steerline_server.engines.vllm.client.readouts.captured import asking_for_final_states, final_states
from steerline_server.engines.vllm.client.readouts.reader import NodeReply, NodeRequest, ServedModel, VllmReader
from steerline_server.engines.vllm.payloads import floats


class ChoicesReader(VllmReader[Choices]):
    def __init__(self, item: Item, readout: Choices, model: ServedModel) -> None:
        super().__init__(item, readout, model)
        # For each path: the choices that start with it, and the token that each has next.
        self._next_tokens: dict[Ids, dict[int, int]] = defaultdict(dict)
        for number, choice in enumerate(readout.tokens):
            for depth, token in enumerate(choice):
                self._next_tokens[choice[:depth]][number] = token

    def ask(self, request: NodeRequest) -> NodeRequest:
        if self.readout.kl:
            request = asking_for_final_states(request, [len(self.item.tokens) - 1], self.model)
        scored = list(self._next_tokens[request.path].values())
        return replace(request, instructions=replace(request.instructions, scored=scored))

    async def result(self, replies: Sequence[NodeReply]) -> ChoiceLogprobs:
        logprobs = np.zeros((len(self.item.cases), len(self.readout.tokens)))
        top_token = None
        for reply in replies:
            [scores] = [report for report in reply.reports if report.kind == "scores"]
            choices = list(self._next_tokens[reply.request.path])
            logprobs[reply.request.case, choices] += floats(scores.data)
            if reply.request.case == 0 and not reply.request.path:
                [top_token] = scores.columns
        kl = await self._kl(replies) if self.readout.kl else None
        return ChoiceLogprobs(logprobs, kl, top_token)

    async def _kl(self, replies: Sequence[NodeReply]) -> NDArray[np.float64]:
        """Returns each case's KL from the first, [cases, 1]."""
        states = final_states(replies, positions=1, model=self.model)
        cases = np.arange(len(states))
        any_token = np.zeros_like(cases)  # a question names one, whose logprob is not needed
        questions = Questions(state=cases, token=any_token, baseline=np.zeros_like(cases))
        answers = await self.model.head.answer(states, questions, top=1)
        return answers.kl[:, None].astype(np.float64)
