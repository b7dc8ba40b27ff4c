"""Generations that share a cache on the plain path: their room, and what one's trouble does to the others."""

import weakref
from contextlib import closing

import numpy as np
import pytest
import torch

import steerline as sl
from steerline_server.engines.base import never_pause, nothing_follows
from steerline_server.engines.generation import SampledToken
from steerline_server.engines.items import Item
from steerline_server.engines.readouts.choices import ChoiceLogprobs
from steerline_server.engines.torch.plain import batching, caches
from steerline_server.scheduling.batch import compute
from support import tiny
from support.in_process import InProcess, assert_greedy, reference_logprobs
from support.reference import Reference
from support.stepping import Stepper

MODEL = "qwen3_5"  # which has keys, recurrent states and convolution states
TOKENS = np.random.default_rng(0).integers(2, 300, 400).tolist()
TOKEN_BYTES = tiny.LAYERS * 2 * 2 * 16 * 4  # keys and values of two heads of 16, in float32
ROOM = 200  # tokens


@pytest.fixture(scope="module")
def engine(tiny_model, vectors):
    return InProcess(tiny_model(MODEL), vectors, kv_cache_bytes=ROOM * TOKEN_BYTES)


@pytest.fixture(scope="module")
def reference(tiny_model):
    return Reference(tiny_model(MODEL))


@pytest.fixture
def served(engine):
    yield engine
    assert engine.engine.cache_info().used_bytes == 0


def prompts_of(lengths):
    return [TOKENS[7 * number :][:length] for number, length in enumerate(lengths)]


class ByHand:
    """Admitted generations, whose steps a test runs as the scheduler would."""

    def __init__(self, served, lengths, count=5):
        self._served = served
        self.prompts = prompts_of(lengths)
        self.streams = [served.engine.stream(served.generation(prompt, count=count)) for prompt in self.prompts]
        self.sampled = [[] for _ in lengths]
        assert all(stream.admit(stream.generation.prompt) for stream in self.streams)

    def step(self, numbers=None):
        """Returns the tokens computed."""
        numbers = numbers or range(len(self.streams))
        items = []
        for number in numbers:
            text = (*self.prompts[number], *(token.id for token in self.sampled[number]))
            items.append(Item.decode_step(self.streams[number], text))
        batch = compute(self._served.engine, items, never_pause, nothing_follows)
        for number, output in zip(numbers, batch.outputs, strict=True):
            self.sampled[number].append(output.of(SampledToken))
        return batch.work

    def caches(self):
        return {stream.cohort.cached for stream in self.streams if stream.cohort}

    def assert_within_the_budget(self):
        tensors = []
        for cached in self.caches():
            for layer, is_linear in zip(cached.cache.layers, cached.cache.is_linear, strict=True):
                states = [*layer.conv_states.values(), *layer.recurrent_states.values()] if is_linear else []
                tensors += states or [layer.keys, layer.values]
        assert sum(tensor.nbytes for tensor in tensors) <= self._served.engine.cache_info().used_bytes
        assert self._served.engine.cache_info().used_bytes <= ROOM * TOKEN_BYTES

    def assert_greedy(self, reference):
        for prompt, tokens in zip(self.prompts, self.sampled, strict=True):
            assert_greedy(reference, prompt, [], self._served.vectors, tokens)

    def close(self):
        for stream in self.streams:
            stream.release()


def test_rows_that_were_released_count_until_their_room_is_wanted_and_are_freed_then(served, reference):
    with closing(ByHand(served, [3] * 5, count=3)) as stalled:
        stalled.step()
        stalled.assert_within_the_budget()
        for stream in stalled.streams[1:]:
            stream.release()
        stalled.assert_within_the_budget()
        with closing(ByHand(served, [ROOM - 40], count=1)):
            assert [cached.lengths for cached in stalled.caches()] == [(3,)]
            stalled.assert_within_the_budget()
        assert stalled.step([0]) == 1
        stalled.assert_greedy(reference)


def test_a_generation_that_waits_keeps_only_its_own_row(served):
    with closing(ByHand(served, [6, 5, 4])) as generations:
        generations.step()
        generations.step([0, 2])
        assert {cached.lengths for cached in generations.caches()} == {(7, 5), (5,)}


@pytest.mark.parametrize(
    ("lengths", "short_text", "expected"),
    [
        ([40, 30, 4], 512, {(41, 31, 5)}),
        ([40, 30, 4], 32, {(41, 31), (5,)}),  # the shortest is not worth so much padding
        ([80, 60, 4], 512, {(81, 61), (5,)}),  # or there is no room for it
    ],
)
def test_a_step_is_split_where_padding_costs_too_much(lengths, short_text, expected, served, reference, monkeypatch):
    monkeypatch.setattr(batching, "_SHORT_TEXT", short_text)
    with closing(ByHand(served, lengths)) as generations:
        generations.step()
        generations.step()
        assert {cached.lengths for cached in generations.caches()} == expected
        padding = sum(max(cached) - length for cached in expected for length in cached)
        assert served.engine.cache_info().used_bytes >= (sum(lengths) + padding) * TOKEN_BYTES
        generations.step()
        assert len(generations.caches()) == len(expected)  # the padding that they hold is not asked for again
        generations.assert_greedy(reference)


def test_a_join_frees_each_layer_before_it_copies_the_next(served, monkeypatch):
    copy_layer = caches._copy_layer
    copied = []

    def noting(sources, rows, width):
        assert not any(layer() for layer in copied)
        copied.extend(map(weakref.ref, sources))
        return copy_layer(sources, rows, width)

    with closing(ByHand(served, [6, 4])) as generations:
        generations.step([0])
        generations.step([1])
        monkeypatch.setattr(caches, "_copy_layer", noting)
        generations.step()
    assert len(copied) == 2 * tiny.LAYERS


def test_a_join_that_runs_out_of_memory_is_not_tried_again(served, reference, monkeypatch):
    copy_layer = caches._copy_layer

    def with_little_memory(sources, rows, width):
        if sum(map(len, rows)) > 2 and getattr(sources[0], "keys", None) is not None:  # which the last layer has
            raise torch.OutOfMemoryError
        return copy_layer(sources, rows, width)

    monkeypatch.setattr(caches, "_copy_layer", with_little_memory)
    with closing(ByHand(served, [9, 8, 7, 6])) as generations:
        generations.step([0, 1])
        generations.step([2, 3])
        assert [generations.step() for _ in range(3)] == [10 + 9 + 8 + 7, 4, 4]
        generations.assert_greedy(reference)


def test_a_step_that_fails_midway_leaves_no_half_written_cache(served, reference):
    def fail(block, args):
        raise ValueError("midway")

    with closing(ByHand(served, [9, 8, 7])) as generations:
        generations.step()
        block = served.engine._path._model.model.model.layers[2]
        with block.register_forward_pre_hook(fail), pytest.raises(ValueError, match="midway"):
            generations.step([0, 1])
        assert generations.step() == 10 + 9 + 1  # the third had no part in it
        generations.assert_greedy(reference)


def test_a_generation_that_is_set_aside_goes_on_with_the_same_tokens(served, reference, vectors):
    prompts = prompts_of([56, 55])
    with closing(Stepper(served.engine)) as stepper:
        callers = [stepper.start(served.generation(prompt, count=52)) for prompt in prompts]
        stepper.finish()
    assert [caller.was_set_aside for caller in callers] == [False, True]
    for prompt, caller in zip(prompts, callers, strict=True):
        assert len(caller.tokens) == 52
        assert_greedy(reference, prompt, [], vectors, caller.tokens)


@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_a_generation_that_turns_nan_leaves_its_neighbours_alone(served, reference, vectors):
    prompts = prompts_of([9, 8, 7])
    overflowing = [sl.Steer("a", [0, 1], alpha=3e38, positions="answer")]
    cases = [[], overflowing, []]
    with closing(Stepper(served.engine)) as stepper:
        callers = [stepper.start(served.generation(*request, count=5)) for request in zip(prompts, cases, strict=True)]
        stepper.finish()
    assert not callers[1].tokens[-1].finite
    for number in (0, 2):
        assert len(callers[number].tokens) == 5
        assert_greedy(reference, prompts[number], [], vectors, callers[number].tokens)


def test_generations_step_in_the_pauses_of_a_sweep_and_neither_disturbs_the_other(served, reference, vectors):
    prompt = TOKENS[100:130]
    choices = [[9], [10]]
    cases = [[], *([sl.Steer("a", [layer], alpha=0.5, positions="last")] for layer in range(tiny.LAYERS))]
    with closing(ByHand(served, [9, 6], count=8)) as generations:
        [output] = served.run([served.item(prompt, cases, choices)], pause=generations.step)
        assert served.work < 2 * len(prompt)
        assert len(generations.sampled[0]) > 2  # before the prefix, and before each of several passes on its copies
        generations.assert_greedy(reference)
    expected = [reference_logprobs(reference, prompt, choices, steers, vectors) for steers in cases]
    np.testing.assert_allclose(output.of(ChoiceLogprobs).logprobs, expected, atol=1e-3, rtol=0)
