"""The model's head, which lies on vLLM's workers. States go there, and only a few numbers for each come back."""

import asyncio

import msgspec
import numpy as np
from numpy.typing import NDArray

from steerline_server.engines.readouts.base import FLOAT32_BYTES
from steerline_server.engines.torch.readouts.logprobs import NO_KL, Answers, Questions
from steerline_server.engines.vllm.client.engine_client import EngineClient
from steerline_server.engines.vllm.payloads import HeadAnswers, HeadLens, HeadQuestions, floats

Floats = NDArray[np.float32]
_MESSAGE_BYTES = 8 << 20  # of states


class RemoteHead:
    def __init__(self, client: EngineClient, hidden: int) -> None:
        self._client = client
        self._rows_in_a_message = max(_MESSAGE_BYTES // (FLOAT32_BYTES * hidden), 2)

    async def answer(self, states: Floats, questions: Questions, top: int) -> Answers:
        """Does what `answer_over_vocabulary` does, for final states [states, hidden]."""
        order = np.argsort(questions.baseline, kind="stable")  # so that a message needs few baselines
        size = self._rows_in_a_message // 2  # a question names up to two states
        runs = [order[start : start + size] for start in range(0, len(order), size)]
        parts = [Questions(questions.state[run], questions.token[run], questions.baseline[run]) for run in runs]
        answers = await asyncio.gather(*(self._answer_at_once(states, part, top) for part in parts))
        to_asked_order = np.argsort(order)
        return Answers(*(np.concatenate(arrays)[to_asked_order] for arrays in zip(*answers, strict=True)))

    async def lens(self, rows: Floats, count: int, are_directions: bool = False) -> Floats:
        """Returns [rows, 2 * count], as `lens_of_states` or `lens_of_directions` does."""
        size = self._rows_in_a_message
        parts = [rows[start : start + size] for start in range(0, len(rows), size)]
        lenses = [HeadLens(part.tobytes(), are_directions, count) for part in parts]
        replies = await asyncio.gather(*(self._ask("lens_for_steerline", lens) for lens in lenses))
        return floats(b"".join(replies)).reshape(len(rows), 2 * count)

    async def _answer_at_once(self, states: Floats, questions: Questions, top: int) -> Answers:
        has_baseline = questions.baseline != NO_KL
        needed = np.union1d(questions.state, questions.baseline[has_baseline])
        asked = HeadQuestions(
            states=states[needed].tobytes(),
            state=needed.searchsorted(questions.state).tolist(),
            token=questions.token.tolist(),
            baseline=np.where(has_baseline, needed.searchsorted(questions.baseline), NO_KL).tolist(),
            top=top,
        )
        answers = msgspec.msgpack.decode(await self._ask("answer_for_steerline", asked), type=HeadAnswers)
        return Answers(
            logprob=floats(answers.logprob),
            kl=floats(answers.kl),
            top_ids=np.array(answers.top_ids, np.int64),
            top_logprobs=floats(answers.top_logprobs).reshape(-1, top),
        )

    async def _ask(self, method: str, asked: HeadQuestions | HeadLens) -> bytes:
        [reply] = await self._client.ask_workers(method, msgspec.msgpack.encode(asked))
        return reply
