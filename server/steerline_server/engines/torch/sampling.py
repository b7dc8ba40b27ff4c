"""Drawing one token."""

import torch

from steerline_server.engines.base import Generation


def draw(logits: torch.Tensor, generation: Generation, generator: torch.Generator) -> torch.Tensor:
    """From float32 logits [vocabulary]: temperature, then top_k, then top_p, as in vLLM."""
    if generation.temperature == 0:
        return logits.argmax()
    logits = logits / generation.temperature
    if 0 < generation.top_k < len(logits):
        logits = logits.masked_fill(logits < logits.topk(generation.top_k).values[-1], -torch.inf)
    if generation.top_p < 1:
        probs, order = logits.softmax(-1).sort(descending=True)
        beyond = probs.cumsum(-1) - probs >= generation.top_p
        logits = logits.masked_fill(beyond.scatter(0, order, beyond), -torch.inf)
    # A race with noise for each token. Unlike a point on the cumulative sum, its winner survives the rounding that
    # differs from batch to batch, so a seed gives the same text among any neighbours.
    noise = torch.empty_like(logits).exponential_(generator=generator).clamp_min_(1e-30)
    return (logits - noise.log()).argmax()
