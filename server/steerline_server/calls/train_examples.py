"""Checking the examples of `train`, and choosing which are held out and which each step takes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from steerline_data.cases import Cases
from steerline_data.errors import SteerlineError, error_context
from steerline_data.positions import Positions, Spans, parse_positions
from steerline_data.specs import LossSpec
from steerline_data.training import TrainSpec
from steerline_server.calls.common import Backend, Request
from steerline_server.calls.prompts import CheckedPrompt, check_prompts
from steerline_server.engines.readouts.reply_likelihood import SteeredText
from steerline_server.engines.tokens import Ids

Example = tuple[SteeredText, ...]
"""Its *sides*: the text with the wanted reply and, in a pair, the text with the unwanted one."""


class Split(NamedTuple):
    """The examples' numbers, ascending."""

    training: list[int]
    held_out: list[int]


def check_examples(
    backend: Backend, spec: TrainSpec, layers: tuple[int, ...], wanted: Request, unwanted: Request
) -> list[Example]:
    if unwanted.prompts and len(unwanted.prompts) != len(wanted.prompts):
        raise SteerlineError(
            f"there are {len(unwanted.prompts)} unwanted prompts for {len(wanted.prompts)} prompts; give one for each"
        )
    wanted_texts = _texts(backend, spec, layers, wanted)
    if not unwanted.prompts:
        return [(text,) for text in wanted_texts]
    with error_context("unwanted"):
        unwanted_texts = _texts(backend, spec, layers, unwanted)
    pairs: list[Example] = list(zip(wanted_texts, unwanted_texts, strict=True))
    for number, (first, second) in enumerate(pairs):
        if _content(first) == _content(second):
            raise SteerlineError(f"pair {number}: its wanted and its unwanted side are the same; leave it out")
    return pairs


def split_examples(examples: Sequence[Example], spec: TrainSpec, random: np.random.Generator) -> Split:
    """Holds some examples out. Those with the same wanted text stay together, and at least one such group trains."""
    by_content: dict[Ids, list[int]] = defaultdict(list)
    for number, example in enumerate(examples):
        by_content[_content(example[0])].append(number)
    groups = list(by_content.values())
    count = spec.held_out_count(len(examples))
    if len(groups) == 1:
        raise SteerlineError("train needs two or more examples that differ, since it holds some out; give more")
    if count >= len(examples):
        raise SteerlineError(
            f"holding out {count} of {len(examples)} examples leaves none to train on; lower held_out, or give more"
        )
    held_out: list[int] = []
    for group in random.permutation(len(groups))[:-1]:
        if len(held_out) < count:
            held_out += groups[group]
    training = set(range(len(examples))) - set(held_out)
    return Split(sorted(training), sorted(held_out))


def batches(training: Sequence[int], size: int, random: np.random.Generator) -> Iterator[list[int]]:
    """Yields batches without end. `size` is at most the number of examples.

    Each round is in a new order, and leaves out those that would not fill a batch.
    """
    while True:
        order = random.permutation(training).tolist()
        for start in range(0, len(order) - size + 1, size):
            yield order[start : start + size]


def _texts(backend: Backend, spec: TrainSpec, layers: tuple[int, ...], request: Request) -> list[SteeredText]:
    # The examples are read just as `loss` would read them to measure their replies.
    as_loss = LossSpec(Cases(), on="@reply", template_options=spec.template_options, bos=spec.bos)
    texts = []
    for prompt in check_prompts(backend, as_loss, request):
        with error_context(str(prompt)):
            text = _text(prompt, layers, spec.positions)
            backend.scheduler.engine.check_gradient_fits(text)
        texts.append(text)
    return texts


def _text(prompt: CheckedPrompt, layers: tuple[int, ...], positions: str) -> SteeredText:
    if prompt.choices or prompt.case:
        raise SteerlineError("an example cannot have choices or steers of its own")
    span = prompt.spans.get("reply")
    if not span:
        raise SteerlineError(
            "it has no reply, or an empty one; give a chat with a prefill or a final assistant turn (--chat makes a "
            "chat of a question and its answer), or name a span 'reply'"
        )
    reply = range(max(span.start, 1), span.stop)
    if not reply:
        raise SteerlineError("its reply is only its first token, which nothing predicts; put a prompt before it")
    steered = _steered_as_generated(parse_positions(positions), prompt.spans, reply)
    return SteeredText(prompt.context, reply, layers, steered)


def _steered_as_generated(positions: Positions, spans: Spans, reply: range) -> tuple[int, ...]:
    """Returns the positions that a steer acts on while the model generates the reply from the tokens before it."""
    for name in positions.spans:
        if name in spans and spans[name].stop > reply.start:
            raise SteerlineError(
                f"its span @{name} does not end before its reply, so a steer could not name it while that reply is "
                "generated; give positions in the prompt, or reply"
            )
    bound = positions.bound(spans)
    steered = bound.resolve(reply.start)
    if bound.after_prompt:
        steered += reply[:-1]  # the reply's last token predicts none that counts
    return tuple(steered)


def _content(text: SteeredText) -> Ids:
    """Returns the tokens that decide the text's loss."""
    return text.tokens[: text.reply.stop]
