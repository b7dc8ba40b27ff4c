"""Sampling tokens from logits."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from steerline_server.engines.generation import NO_PENALTIES, Generation, Sample, SampledToken
from steerline_server.engines.tokens import Ids

_SMALLEST_NOISE = 1e-30  # so that its logarithm is finite


class _Drawn(NamedTuple):
    position: int
    token: torch.Tensor


class Sampler:
    """One generation's source of randomness. A step that is run again gets the same token."""

    def __init__(self, generation: Generation, device: torch.device) -> None:
        self.settings = generation.sample
        self._prompt_length = len(generation.prompt)
        self._penalises = self.settings.penalties != NO_PENALTIES
        self._generator = torch.Generator(device)
        seed = self._generator.seed() if self.settings.seed is None else self.settings.seed
        self._generator.manual_seed(seed)
        self._latest: _Drawn | None = None

    @property
    def takes_the_top_token(self) -> bool:
        return self.settings.temperature == 0 and not self._penalises

    def choose(self, logits: torch.Tensor, tokens: Ids) -> torch.Tensor:
        """Returns the token to put after `tokens`, from its float32 logits [vocabulary]."""
        if self._penalises:
            logits = self._penalised(logits, tokens)
        if self.settings.temperature == 0:
            return logits.argmax()
        position = len(tokens)
        if self._latest is None or self._latest.position != position:
            self._latest = _Drawn(position, sample(logits, self.settings, self._generator))
        return self._latest.token

    def _penalised(self, logits: torch.Tensor, tokens: Ids) -> torch.Tensor:
        """Returns the logits after the penalties. Only the penalty for repetition counts the prompt's tokens too."""
        penalties = self.settings.penalties
        seen = torch.tensor(tokens, device=logits.device)
        seen_logits = logits[seen]
        factor = torch.where(seen_logits > 0, 1 / penalties.repetition, penalties.repetition)
        logits = logits.index_put((seen,), seen_logits * factor)
        times_generated = torch.bincount(seen[self._prompt_length :], minlength=len(logits))
        return logits - penalties.frequency * times_generated - penalties.presence * (times_generated > 0)


def sample(logits: torch.Tensor, settings: Sample, generator: torch.Generator) -> torch.Tensor:
    """Draws a token from float32 logits [vocabulary]: temperature, then min_p, then top_k, then top_p, as in vLLM."""
    logits = logits / settings.temperature
    if settings.min_p:
        floor = logits.max() + math.log(settings.min_p)
        logits = logits.masked_fill(logits < floor, -torch.inf)
    if 0 < settings.top_k < len(logits):
        floor = logits.topk(settings.top_k).values[-1]
        logits = logits.masked_fill(logits < floor, -torch.inf)

    # The Gumbel-max trick: each token gets its own noise, and the highest wins. Unlike a point on the cumulative sum,
    # the winner survives the rounding that differs from batch to batch, so a seed gives the same text in any batch.
    noise = torch.empty_like(logits).exponential_(generator=generator).clamp_min_(_SMALLEST_NOISE)
    race = logits - noise.log()
    if settings.top_p == 1:
        return race.argmax()

    # The first winner is usually in the nucleus, so testing winners is far quicker than sorting the vocabulary.
    probs = logits.softmax(-1)
    while True:
        winner = race.argmax()
        no_likelier = probs <= probs[winner]
        # This is a Python float: in float32 a tiny top_p is 0, which even the top token would fail.
        mass_above = probs.masked_fill(no_likelier, 0).sum().item()
        if mass_above < settings.top_p or math.isnan(mass_above):  # a NaN would mask nothing, and never end
            return winner
        race.masked_fill_(no_likelier, -torch.inf)


class DecodeStep(NamedTuple):
    """One generation's step, once the model has run: all that goes into its next token but the logits."""

    sampler: Sampler
    tokens: Ids  # so far
    readings: Sequence[float]  # as in `SampledToken`
    acted: Sequence[bool]  # as in `SampledToken`


def sample_tokens(logits: torch.Tensor, steps: Sequence[DecodeStep]) -> list[SampledToken]:
    """Samples a token for each step, from its row of the float32 logits [steps, vocabulary]."""
    chosen = top_tokens(logits)
    top_logits = logits.gather(1, chosen[:, None])[:, 0].tolist()
    finite = []
    for row, (step, top_logit) in enumerate(zip(steps, top_logits, strict=True)):
        finite.append(math.isfinite(top_logit) and all(map(math.isfinite, step.readings)))
        # A NaN may have come from another item of the batch, and must not use up a draw.
        if finite[row] and not step.sampler.takes_the_top_token:
            chosen[row] = step.sampler.choose(logits[row], step.tokens)

    tokens = []
    for row, (step, token) in enumerate(zip(steps, chosen.tolist(), strict=True)):
        logprob = None
        top: list[tuple[int, float]] = []
        if step.sampler.settings.logprobs is not None:
            logprobs = logits[row].log_softmax(-1)
            logprob = logprobs[token].item()
            best = logprobs.topk(step.sampler.settings.logprobs)
            top = list(zip(best.indices.tolist(), best.values.tolist(), strict=True))
        tokens.append(SampledToken(token, step.readings, step.acted, logprob, top, finite[row]))
    return tokens


def top_tokens(logits: torch.Tensor) -> torch.Tensor:
    """Returns each row's likeliest token, or one whose logit is NaN."""
    if logits.device.type == "cpu":  # there, NumPy's argmax is vectorised and PyTorch's is not
        return torch.from_numpy(logits.numpy().argmax(-1))
    return logits.argmax(-1)
