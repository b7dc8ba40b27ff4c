"""Computes `OwnTokens`."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from steerline_server.engines.readouts.own_tokens import OwnTokens, TokenLogprobs
from steerline_server.engines.torch.readouts.own_tokens import own_token_questions, own_token_result
from steerline_server.engines.vllm.client.readouts.captured import asking_for_final_states, final_states
from steerline_server.engines.vllm.client.readouts.reader import NodeReply, NodeRequest, VllmReader


class OwnTokensReader(VllmReader[OwnTokens]):
    """Takes the last block's outputs to the workers' head, where each case can meet the first."""

    def ask(self, request: NodeRequest) -> NodeRequest:
        return asking_for_final_states(request, self.readout.positions_read, self.model)

    async def result(self, replies: Sequence[NodeReply]) -> TokenLogprobs:
        positions = len(self.readout.positions)
        states = final_states(replies, positions, self.model)
        places = np.arange(len(states)).reshape(-1, positions)  # [cases, positions]
        questions = own_token_questions(self.item, self.readout, places)
        top = max(self.readout.top, 1)  # `greedy` needs the likeliest token
        answers = await self.model.head.answer(states, questions, top)
        return own_token_result(self.readout, questions, answers, span=slice(None))


class PromptLogprobsReader(VllmReader[OwnTokens]):
    """Uses vLLM's own logprobs of a prompt, which give no KL. It is for a model whose head the trial has not found."""

    def ask(self, request: NodeRequest) -> NodeRequest:
        if request.path:
            return request
        return replace(request, prompt_logprobs=self.readout.top, needs_every_token=True)

    async def result(self, replies: Sequence[NodeReply]) -> TokenLogprobs:
        top = self.readout.top
        shape = (len(self.item.cases), len(self.readout.positions))
        result = TokenLogprobs(
            logprobs=np.zeros(shape),
            kl=None,
            greedy=np.zeros(shape, bool),
            top_ids=np.zeros((*shape, top), np.int64),
            top_logprobs=np.zeros((*shape, top)),
        )
        for reply in replies:
            if reply.request.path:
                continue
            case = reply.request.case
            for column, position in enumerate(self.readout.positions):
                candidates = reply.output.prompt_logprobs[position]  # by id: the top tokens, and the item's own
                actual = candidates[self.item.tokens[position]]
                result.logprobs[case, column] = actual.logprob
                result.greedy[case, column] = actual.rank == 1
                ranked = sorted(candidates, key=lambda token: -candidates[token].logprob)
                for rank, token in enumerate(ranked[:top]):
                    result.top_ids[case, column, rank] = token
                    result.top_logprobs[case, column, rank] = candidates[token].logprob
        return result
