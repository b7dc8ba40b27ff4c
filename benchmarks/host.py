"""The near-empty model, where all the time is the host's: what would keep a GPU waiting."""

import generation
from contenders import Round
from inputs import rating_prompts, story_prompts

_CHECKED = 24


def sweep(on, seed):
    prompts, cell = rating_prompts(on.sized(768), 1400 + seed), on.cell(on.layers // 2, "last")
    done = Round(truth=lambda exact: exact.score(prompts[-_CHECKED:], cell))
    for name, ours in on.versions(seed):
        with on.watching(name, done):
            probs, seconds = ours.sweep(prompts, 4, (-0.5, 0.5), cell, {"logprobs": False})
        done.rates[name], done.answers[name] = len(prompts) * on.layers * 8 / seconds, probs[-_CHECKED:]
    done.answers["hooks"] = done.truth(on.hooks)
    return done


def dump(on, seed):
    prompts, layers = rating_prompts(on.sized(2048), 1500 + seed), list(range(on.layers))
    done = Round(truth=lambda exact: exact.states(prompts[-_CHECKED:], layers, "last"))
    for name, ours in on.versions(seed):
        with on.watching(name, done):
            done.answers[name], seconds = ours.dump(prompts, layers, "last", slice(-_CHECKED, None))
        done.rates[name] = len(prompts) / seconds
    done.answers["hooks"] = done.truth(on.hooks)
    return done


def generate(on, seed):
    cells = [(f"v{at % 8}", at % on.layers, "all") for at in range(64)]
    return generation.generate(on, story_prompts(64, 1600 + seed), cells, 48, {})
