"""The texts on which a steer is measured: replies that the model gives, with the steer and without."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from steerline.client import Client
from steerline.judging.chats import chat
from steerline.portable.request import Request
from steerline.tuning.questions import neutral_questions
from steerline_data.errors import SteerlineError
from steerline_data.prompt import Prompt
from steerline_data.steer import Steer

_QUESTIONS = 16
_MAX_TOKENS = 40
_TEMPERATURE = 0.7
_SEED = 0


class Reply(NamedTuple):
    prompt: int  # the number of the prompt that it answers
    is_steered: bool
    prompt_ids: Sequence[int]
    prefill_tokens: int
    token_ids: Sequence[int]

    def as_prompt(self, steers: Sequence[Steer] = ()) -> Prompt:
        """Returns the whole text with the span `reply`. The steers act on the tokens on which they would generate."""
        text_ids = [*self.prompt_ids, *self.token_ids]
        spans = {"reply": (len(self.prompt_ids), len(text_ids))}
        return Prompt(token_ids=text_ids, spans=spans, steers=self.as_generating(steers))

    def as_generating(self, steers: Sequence[Steer]) -> list[Steer]:
        """Writes the steers' positions as slices, since `answer` or `-3:` would now count from the end of the reply."""
        return [replace(steer, positions=self._as_slices(steer)) for steer in steers]

    def _as_slices(self, steer: Steer) -> str:
        length = len(self.prompt_ids)
        spans = {}
        if self.prefill_tokens:  # the position `reply` then starts before the prefill, which begins the reply
            spans["reply"] = range(length - self.prefill_tokens, length)
        in_prompt = steer.parsed_positions().bound(spans).ranges(length)
        slices = [f"{positions.start}:{positions.stop}" for positions in in_prompt]
        return ",".join([*slices, f"{length}:"])


def generate_replies(client: Client, request: Request) -> list[Reply]:
    """Returns a steered reply to each prompt, which shows what is added, and a plain one, for what is removed."""
    table = client.complete(
        request.prompts or _neutral_prompts(client),
        cases={"steered": request.steers},
        vectors=request.sets,
        max_tokens=_MAX_TOKENS,
        temperature=_TEMPERATURE,
        seed=_SEED,
        progress=request.progress("replying with the steer and without"),
        **request.text_options,
    )
    replies = []
    for row in table.sort("row", "case").iter_rows(named=True):
        reply = Reply(
            prompt=row["row"],
            is_steered=row["case"] is not None,
            prompt_ids=row["prompt_ids"],
            prefill_tokens=row["prefill_tokens"] or 0,
            token_ids=row["token_ids"],
        )
        if reply.token_ids:
            replies.append(reply)
    if not any(reply.is_steered for reply in replies):
        raise SteerlineError("under the steer, the model replies to no prompt; give other prompts, or a lower alpha")
    return replies


def _neutral_prompts(client: Client) -> list[Prompt]:
    """Returns some of `tune`'s questions: as chats or, for a model without a chat template, as texts."""
    every_question = neutral_questions()
    step = len(every_question) // _QUESTIONS  # so that they come from all over the list
    questions = every_question[::step][:_QUESTIONS]
    chats = [chat(question) for question in questions]
    try:
        client.tokenize(chats)
    except SteerlineError as error:
        if "no chat template" not in str(error):
            raise
        return [Prompt(f"Question: {question}\nAnswer:") for question in questions]
    return chats
