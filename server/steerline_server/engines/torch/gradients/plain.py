"""The differentiable pass on the plain path: the model's own forward pass on a padded batch, with hooks.

Nothing is kept between passes, since a block of an unknown model may hand its successors more than the stream. The
layers below the lowest vector have no graph, as nothing in them requires a gradient.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from steerline_server.engines.base import Pause
from steerline_server.engines.readouts.reply_likelihood import SteeredText
from steerline_server.engines.torch.gradients.footprint import Footprint, GraphSizes
from steerline_server.engines.torch.gradients.passes import PassResults, score_replies, typical_norm
from steerline_server.engines.torch.models.architectures import decoder_blocks
from steerline_server.engines.torch.models.own_pass import StatesFirst, stream_of
from steerline_server.engines.torch.plain.padded import run_padded
from steerline_server.engines.torch.readouts.head import Head


class PlainGradients:
    def __init__(self, model: PreTrainedModel, head: Head) -> None:
        self._model = model
        self._head = head
        self._blocks = decoder_blocks(model)
        self._sizes = GraphSizes.of(model.config)

    def footprint(self, texts: Sequence[SteeredText]) -> Footprint:
        blocks = len(self._blocks) - 1 - texts[0].layers[0]
        return self._sizes.on_plain_path([len(text.tokens) for text in texts], blocks)

    def run(
        self, texts: Sequence[SteeredText], vectors: torch.Tensor, with_gradients: bool, pause: Pause
    ) -> PassResults:
        pause()
        recomputes = with_gradients and self.footprint(texts).needs_recomputation
        with torch.set_grad_enabled(with_gradients):
            # Each text gets its own copy of the vectors, and so its own gradient.
            copies = vectors.repeat(len(texts), 1, 1).requires_grad_(with_gradients)
            with recomputed(list(self._blocks)[texts[0].layers[0] + 1 :] if recomputes else []):
                final, norms = self._through_blocks(texts, copies)
            predicting = [
                states[text.predicting.start : text.predicting.stop] for text, states in zip(texts, final, strict=True)
            ]
            states = torch.cat(predicting).float()
        scores = score_replies(self._head, texts, states.detach(), with_gradients, pause)
        rows = len(texts) * final.shape[1]
        if not with_gradients:
            return PassResults(scores.logprobs, None, norms, work=rows)
        pause()
        [gradients] = torch.autograd.grad(states, copies, scores.gradient)
        backward_work = rows * self.footprint(texts).blocks / len(self._blocks) * (2 if recomputes else 1)
        return PassResults(scores.logprobs, gradients * scores.unit, norms, rows + backward_work)

    def _through_blocks(self, texts: Sequence[SteeredText], vectors: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Takes [texts, layers, hidden]. Returns the last block's output, [texts, width, hidden], and the norms."""
        device = self._model.device
        is_steered = torch.zeros(len(texts), max(len(text.tokens) for text in texts), 1)
        for number, text in enumerate(texts):
            is_steered[number, list(text.steered)] = 1
        is_steered = is_steered.to(device)
        norms = torch.empty(vectors.shape[:2], device=device)

        def add(place: int, module: object, args: object, output: torch.Tensor | StatesFirst) -> object:
            states = stream_of(output)
            for number, text in enumerate(texts):
                norms[number, place] = typical_norm(text, states.detach()[number, list(text.steered)])
            steered = (states + is_steered * vectors[:, place, None]).to(states.dtype)
            return steered if isinstance(output, torch.Tensor) else (steered, *output[1:])

        with ExitStack() as hooks:
            for place, layer in enumerate(texts[0].layers):
                hooks.enter_context(self._blocks[layer].register_forward_hook(partial(add, place)))
            return run_padded(self._model, [text.tokens for text in texts], self._blocks[-1]), norms


@contextmanager
def recomputed(blocks: Sequence[torch.nn.Module]) -> Iterator[None]:
    """Makes these blocks keep only their inputs, and run again in the backward pass."""
    originals = [block.forward for block in blocks]
    try:
        for block in blocks:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        yield
    finally:
        for block, original in zip(blocks, originals, strict=True):
            block.forward = original
