"""Many generations at once, each under its own steer, beside batched `generate` and vLLM."""

from functools import partial
from typing import NamedTuple

import numpy as np

from contenders import Round
from inputs import VECTORS, story_prompts
from timing import timed

_CHECKED = 8  # at most so many generations have their answers checked
_MONITORS = 8
_STEER_LENGTH = 8.0
_VLLM = "vLLM with our plugin"


class AddedSteer(NamedTuple):
    """A generation's steer, which adds the named vector at a length of `_STEER_LENGTH`."""

    vector: str
    layer: int
    positions: str


def unrelated_prompts(contenders, seed):
    """Generates from short prompts with nothing in common, and on Steerline also with monitors."""
    count = 32
    new_tokens = 48
    steers = [AddedSteer(f"v{index % VECTORS}", index % contenders.layers, "all") for index in range(count)]
    texts = story_prompts(count, 700 + seed)
    round_ = generation_round(contenders, seed, texts, steers, new_tokens, contenders.peers(_VLLM))

    monitored_layers = [index * contenders.layers // _MONITORS for index in range(_MONITORS)]
    uncached_texts = story_prompts(count, 750 + seed)
    sdk_steers = [_for_the_sdk(contenders, steer) for steer in steers]
    monitored = contenders.ours.generate(uncached_texts, sdk_steers, new_tokens, monitored_layers)
    round_.rates[f"steerline, {_MONITORS} monitors"] = count * new_tokens / monitored.seconds
    return round_


def shared_prompts(contenders, seed):
    """Generates from four long prompts, each under every vector."""
    texts = []
    steers = []
    for text in story_prompts(4, 800 + seed, sentences=21):
        for index in range(VECTORS):
            texts.append(text)
            steers.append(AddedSteer(f"v{index}", contenders.layers // 2, "answer"))
    return generation_round(contenders, seed, texts, steers, new_tokens=32, peers=contenders.peers(_VLLM))


def distinct_steers(contenders, seed):
    """Generates under 64 distinct steers, beside Steerline without any."""
    count = 64
    new_tokens = 32
    steers = [AddedSteer(f"v{index % VECTORS}", (index // 2) % contenders.layers, "all") for index in range(count)]
    round_ = generation_round(contenders, seed, story_prompts(count, 850 + seed), steers, new_tokens, peers={})

    unsteered = contenders.ours.generate(story_prompts(count, 870 + seed), [None] * count, new_tokens)
    round_.rates["steerline, unsteered"] = count * new_tokens / unsteered.seconds
    return round_


def generation_round(contenders, seed, texts, steers, new_tokens, peers):
    """Times every contender on the texts, and returns the `Round`.

    In bfloat16 greedy texts part ways, so a version's answers are the logprobs of the tokens that it wrote itself.
    """
    sdk_steers = [_for_the_sdk(contenders, steer) for steer in steers]
    unit_steers = [contenders.unit_steer(steer.layer, steer.positions, steer.vector, _STEER_LENGTH) for steer in steers]
    checked = slice(None, None, len(texts) // _CHECKED + 1)

    round_ = Round()
    for name, version in contenders.versions(seed).items():
        with contenders.watching(name, round_):
            written, seconds = version.generate(texts, sdk_steers, new_tokens)
        round_.rates[name] = len(texts) * new_tokens / seconds
        round_.answers[name] = np.array([tokens.logprobs for tokens in written[checked]])
        round_.own_truths[name] = partial(_logprobs_by_hooks, texts[checked], unit_steers[checked], written[checked])
    for name, peer in peers.items():
        written_ids, seconds = timed(peer.generate, texts, unit_steers, new_tokens)
        round_.rates[name] = sum(len(ids) for ids in written_ids) / seconds

    round_.truth = round_.own_truths["steerline"]
    round_.answers["hooks"] = round_.truth(contenders.hooks)
    return round_


def _for_the_sdk(contenders, steer):
    """Returns the arguments of the `sl.Steer` that does the same."""
    norm = float(np.linalg.norm(contenders.ours.vectors[steer.vector][steer.layer]))
    alpha = _STEER_LENGTH / norm
    return {"vector": steer.vector, "layers": [steer.layer], "alpha": alpha, "positions": steer.positions}


def _logprobs_by_hooks(texts, unit_steers, written, hooks):
    """Returns the logprobs [texts, new tokens] that hooks give to what was written."""
    generations = zip(texts, unit_steers, written, strict=True)
    return np.array([hooks.logprobs(text, steer, tokens.ids) for text, steer, tokens in generations])
