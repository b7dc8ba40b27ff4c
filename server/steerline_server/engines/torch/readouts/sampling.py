"""Sampling tokens."""

import math
from collections.abc import Sequence

import torch

from steerline_server.engines.items import Item
from steerline_server.engines.readouts.sample import Sample, SampledToken, Shaping


class Sampler:
    """One generation's source of randomness. A step that is run again gets the same token."""

    def __init__(self, settings: Sample, device: torch.device) -> None:
        self.settings = settings
        self._generator = torch.Generator(device)
        self._generator.manual_seed(self._generator.seed() if settings.seed is None else settings.seed)
        self._latest: tuple[int, torch.Tensor] | None = None  # a position, and the token sampled for it

    def sample(self, logits: torch.Tensor, position: int) -> torch.Tensor:
        if self._latest is None or self._latest[0] != position:
            self._latest = position, sample(logits, self.settings, self._generator)
        return self._latest[1]


def sample(logits: torch.Tensor, settings: Sample, generator: torch.Generator) -> torch.Tensor:
    """From float32 logits [vocabulary]: temperature, then min_p, then top_k, then top_p, as in vLLM."""
    logits = logits / settings.temperature
    if settings.shaping.min_p:
        logits = logits.masked_fill(logits < logits.max() + math.log(settings.shaping.min_p), -torch.inf)
    if 0 < settings.top_k < len(logits):
        logits = logits.masked_fill(logits < logits.topk(settings.top_k).values[-1], -torch.inf)
    # A race with noise for each token. Unlike a point on the cumulative sum, its winner survives the rounding that
    # differs from batch to batch, so a seed gives the same text among any neighbours.
    noise = torch.empty_like(logits).exponential_(generator=generator).clamp_min_(1e-30)
    race = logits - noise.log()
    if settings.top_p == 1:
        return race.argmax()
    # The first winner is usually in the nucleus, so testing winners is far quicker than sorting the vocabulary.
    probs = logits.softmax(-1)
    # They are compared as doubles: in float32 a tiny top_p is 0, which even the top token would fail.
    while probs.masked_fill(probs <= probs[winner := race.argmax()], 0).sum().item() >= settings.top_p:
        race.masked_fill_(probs <= probs[winner], -torch.inf)
    return winner


def sample_tokens(
    logits: torch.Tensor,
    samplers: Sequence[Sampler],
    items: Sequence[Item],
    readings: Sequence[Sequence[float]],
    acted: Sequence[Sequence[bool]],
) -> list[SampledToken]:
    """A token from each row of float32 logits [rows, vocabulary]."""
    chosen = top_tokens(logits)
    largest = logits.gather(1, chosen[:, None])[:, 0].tolist()
    finite = [all(map(math.isfinite, (top, *own))) for top, own in zip(largest, readings, strict=True)]
    for row, (sampler, item) in enumerate(zip(samplers, items, strict=True)):
        settings = sampler.settings
        # A NaN may be a neighbour's, and must not use up a draw.
        if finite[row] and (settings.temperature or settings.shaping.penalises):
            own = _penalised(logits[row], item, settings.shaping) if settings.shaping.penalises else logits[row]
            chosen[row] = sampler.sample(own, len(item.tokens)) if settings.temperature else own.argmax()
    tokens = []
    for row, (token, sampler) in enumerate(zip(chosen.tolist(), samplers, strict=True)):
        logprob, top = None, []
        if sampler.settings.logprobs is not None:
            logprobs = logits[row].log_softmax(-1)
            values, ids = logprobs.topk(sampler.settings.logprobs)
            logprob, top = logprobs[token].item(), list(zip(ids.tolist(), values.tolist(), strict=True))
        tokens.append(SampledToken(token, readings[row], acted[row], logprob, top, finite[row]))
    return tokens


def _penalised(logits: torch.Tensor, item: Item, shaping: Shaping) -> torch.Tensor:
    """For repetition, the prompt's tokens count too."""
    tokens = torch.tensor(item.tokens, device=logits.device)
    counts, seen = torch.bincount(tokens[item.prompt_length :], minlength=len(logits)), logits[tokens]
    factor = torch.where(seen > 0, 1 / shaping.repetition_penalty, shaping.repetition_penalty)
    logits = logits.index_put((tokens,), seen * factor)
    return logits - shaping.frequency_penalty * counts - shaping.presence_penalty * (counts > 0)


def top_tokens(logits: torch.Tensor) -> torch.Tensor:
    """A NaN wins. On a CPU, NumPy's argmax is vectorised and PyTorch's is not."""
    return torch.from_numpy(logits.numpy().argmax(-1)) if logits.device.type == "cpu" else logits.argmax(-1)
