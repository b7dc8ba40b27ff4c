"""Workloads for the near-empty model, where all the time is the host's: what would keep a GPU waiting."""

from contenders import Round
from generation import AddedSteer, generation_round
from inputs import VECTORS, rating_prompts, story_prompts
from workloads import ALPHAS, LAST_TOKEN_VECTORS, PROBS_ONLY

_CHECKED = slice(-24, None)  # the prompts whose answers are checked


def sweep(contenders, seed):
    prompts = rating_prompts(contenders.sized(768), 1400 + seed)
    steer = contenders.unit_steer(contenders.layers // 2, "last")
    scores = len(prompts) * contenders.layers * LAST_TOKEN_VECTORS * len(ALPHAS)
    round_ = Round(truth=lambda exact: exact.score(prompts[_CHECKED], steer))
    for name, version in contenders.versions(seed).items():
        with contenders.watching(name, round_):
            probs, seconds = version.sweep(prompts, LAST_TOKEN_VECTORS, ALPHAS, steer, PROBS_ONLY)
        round_.rates[name] = scores / seconds
        round_.answers[name] = probs[_CHECKED]
    round_.answers["hooks"] = round_.truth(contenders.hooks)
    return round_


def dump(contenders, seed):
    prompts = rating_prompts(contenders.sized(2048), 1500 + seed)
    layers = list(range(contenders.layers))
    round_ = Round(truth=lambda exact: exact.states(prompts[_CHECKED], layers, "last"))
    for name, version in contenders.versions(seed).items():
        with contenders.watching(name, round_):
            states, seconds = version.dump(prompts, layers, "last", _CHECKED)
        round_.rates[name] = len(prompts) / seconds
        round_.answers[name] = states
    round_.answers["hooks"] = round_.truth(contenders.hooks)
    return round_


def generate(contenders, seed):
    texts = story_prompts(64, 1600 + seed)
    steers = [AddedSteer(f"v{index % VECTORS}", index % contenders.layers, "all") for index in range(len(texts))]
    return generation_round(contenders, seed, texts, steers, new_tokens=48, peers={})
