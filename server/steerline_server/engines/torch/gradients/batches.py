"""Cuts a batch's items into passes that keep to the memory budget, and turns each pass's tensors into results."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from steerline_server import metrics
from steerline_server.engines.base import ModelInfo, Pause
from steerline_server.engines.items import Item
from steerline_server.engines.outputs import BatchOutput, Output
from steerline_server.engines.readouts.reply_likelihood import Likelihood, ReplyLikelihood, SteeredText
from steerline_server.engines.torch.copies import upload
from steerline_server.engines.torch.gradients.footprint import PASS_BYTES
from steerline_server.engines.torch.gradients.passes import DifferentiablePass
from steerline_server.limits import OverLimit


class _Kind(NamedTuple):
    """What the readouts of one pass have in common."""

    vectors_id: int
    layers: tuple[int, ...]
    with_gradient: bool
    past_rope_switch: bool  # LongRoPE chooses its frequencies by the longest text of a pass


class Gradients:
    def __init__(self, differentiable: DifferentiablePass, info: ModelInfo) -> None:
        self._pass = differentiable
        self._info = info

    def check_fits(self, text: SteeredText) -> None:
        """Does what `Engine.check_gradient_fits` says."""
        needed = self._pass.footprint([text]).with_recomputation  # the least that any pass with it takes
        if needed > PASS_BYTES:
            raise OverLimit(
                f"the gradient of its {len(text.tokens)} tokens would take {needed >> 20} MiB, and the limit is "
                f"{PASS_BYTES >> 20}; shorten it"
            )

    def run(self, items: Sequence[Item], pause: Pause) -> BatchOutput:
        """Runs items whose only readout is a `ReplyLikelihood`. Autograd is off at every pause."""
        readouts = [readout for item in items for readout in item.readouts if isinstance(readout, ReplyLikelihood)]
        results: dict[ReplyLikelihood, Likelihood] = {}
        work = 0.0
        with metrics.stage("model"), torch.inference_mode(False), torch.no_grad():
            for together in self._passes(readouts):
                first = together[0]
                vectors = upload(first.vectors, torch.device(self._info.device))
                computed = self._pass.run([readout.text for readout in together], vectors, first.with_gradient, pause)
                work += computed.work
                logprobs = computed.logprobs.tolist()
                norms = computed.norms.cpu().numpy()
                gradients = [None] * len(together) if computed.gradients is None else computed.gradients.cpu().numpy()
                for number, readout in enumerate(together):
                    results[readout] = Likelihood(logprobs[number], gradients[number], norms[number])
        return BatchOutput([Output((results[readout],)) for readout in readouts], work)

    def _passes(self, readouts: Sequence[ReplyLikelihood]) -> Iterator[list[ReplyLikelihood]]:
        """Yields the readouts of each pass: as many as can keep all their graphs, or else one alone."""
        by_kind: dict[_Kind, list[ReplyLikelihood]] = defaultdict(list)
        for readout in readouts:
            text = readout.text
            past_rope_switch = self._info.is_past_rope_switch(len(text.tokens))
            by_kind[_Kind(id(readout.vectors), text.layers, readout.with_gradient, past_rope_switch)].append(readout)
        for alike in by_kind.values():
            together: list[ReplyLikelihood] = []
            for readout in sorted(alike, key=lambda readout: len(readout.text.tokens)):  # so that little is padded
                texts = [member.text for member in (*together, readout)]
                if together and self._pass.footprint(texts).needs_recomputation:
                    yield together
                    together = []
                together.append(readout)
            yield together
