"""Generations, each under its own steer, beside batched `generate`, vLLM and llama.cpp."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from contenders import Round
from inputs import VECTORS, story_prompts
from machine import memory_bandwidth
from served import peak_kibibytes
from timing import timed

_CHECKED = 8  # at most so many generations have their answers checked
_MONITORS = 8
_STEER_LENGTH = 8.0
_NUCLEUS = {"temperature": 1.0, "top_p": 0.9, "seed": 0}
_ONE_STREAM_TOKENS = 96
_COMPARED_TOKENS = 16
_VLLM = "vLLM with our plugin"


class AddedSteer(NamedTuple):
    """A generation's steer, which adds the named vector at a length of `_STEER_LENGTH`."""

    vector: str
    layer: int
    positions: str


def one_stream(contenders, seed):
    """Generates from one short prompt."""
    new_tokens = _ONE_STREAM_TOKENS
    [text] = story_prompts(1, 650 + seed)
    steer = AddedSteer("v0", contenders.layers // 2, "all")
    round_ = generation_round(contenders, seed, [text], [steer], new_tokens, contenders.peers())

    # Each token reads every weight once.
    weights_dtype = getattr(torch, contenders.ours.client.info().weights_dtype)
    weight_bytes = contenders.hooks.model.num_parameters() * weights_dtype.itemsize
    bandwidth = memory_bandwidth()
    round_.figures["the host's memory bandwidth in GB/s"] = bandwidth / 1e9
    round_.figures["steerline: its share of that"] = round_.rates["steerline"] * weight_bytes / bandwidth

    unit_steer = contenders.unit_steer(steer.layer, steer.positions, steer.vector, _STEER_LENGTH)
    for name, llama_cpp in contenders.llama_cpps.items():
        written, seconds = llama_cpp.generate(text, unit_steer, new_tokens)
        round_.rates[f"{name}, {llama_cpp.file_type}"] = new_tokens / seconds
        # It rounds its keys, and in half precision its inputs, so its greedy text parts from the true one in time.
        [ids] = contenders.hooks.generate([text], [unit_steer], _COMPARED_TOKENS)
        agrees = written.startswith(contenders.hooks.tokenizer.decode(ids))
        round_.figures[f"{name}: whether its first {_COMPARED_TOKENS} tokens are those of hooks"] = agrees
    return round_


def stream_memory(contenders):
    """Returns each version's peak in GB, of a new server that has loaded the model and written one stream."""
    steer = _for_the_sdk(contenders, AddedSteer("v0", contenders.layers // 2, "all"))
    peaks = {}
    for name, version in contenders.new_versions():
        version.generate(story_prompts(1, 640), [steer], _ONE_STREAM_TOKENS)
        peaks[name] = round(peak_kibibytes(version.server_pid()) * 1024 / 1e9, 2)
    return peaks


def unrelated_prompts(contenders, seed):
    """Generates from short prompts with nothing in common, and on Steerline also in three other ways."""
    count = 32
    new_tokens = 48
    steers = [AddedSteer(f"v{index % VECTORS}", index % contenders.layers, "all") for index in range(count)]
    texts = story_prompts(count, 700 + seed)
    round_ = generation_round(contenders, seed, texts, steers, new_tokens, contenders.peers(_VLLM))

    # Each has prompts of its own, which no cache holds.
    sdk_steers = [_for_the_sdk(contenders, steer) for steer in steers]
    monitored_layers = [index * contenders.layers // _MONITORS for index in range(_MONITORS)]
    monitored = contenders.ours.generate(story_prompts(count, 750 + seed), sdk_steers, new_tokens, monitored_layers)
    round_.rates[f"steerline, {_MONITORS} monitors"] = count * new_tokens / monitored.seconds
    for name, version in contenders.versions(seed).items():
        greedy = version.generate(story_prompts(count, 770 + seed), sdk_steers, new_tokens)
        sampled = version.generate(story_prompts(count, 760 + seed), sdk_steers, new_tokens, (), _NUCLEUS)
        round_.rates[f"{name}, top_p"] = count * new_tokens / sampled.seconds
        round_.figures[f"{name}: top_p over greedy"] = greedy.seconds / sampled.seconds
        completed = version.complete(story_prompts(count, 780 + seed), sdk_steers, new_tokens)
        round_.rates[f"{name}, complete"] = count * new_tokens / completed.seconds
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
