"""Generation on the plain path: one sequence at a time, with the model's own cache, whatever kind that is."""

import inspect
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel

from steerline_server.engines.base import ModelInfo
from steerline_server.engines.generation import Generation, SampledToken
from steerline_server.engines.tokens import Ids
from steerline_server.engines.torch.kernels.softmax import Softmax
from steerline_server.engines.torch.memory import is_out_of_memory
from steerline_server.engines.torch.models.sites import ModelSites
from steerline_server.engines.torch.plain.hooks import FedSequence, PlainHooks
from steerline_server.engines.torch.readouts.monitors import MonitorReadings
from steerline_server.engines.torch.readouts.sampler import Sampler
from steerline_server.engines.torch.readouts.sampling import DecodeStep, sample_tokens

# The argument that takes a model's cache. Its name depends on the model, and on the release of transformers.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
# How far logits with the cache may be from those without, as a share of their norm.
_FLOAT32_TOLERANCE = 1e-3
_HALF_TOLERANCE = 0.1


@dataclass
class TokenBudget:
    """The tokens that the generations' own caches may hold together."""

    capacity: int
    reserved: int = 0


class PlainStream:
    """The plain path's `Stream`."""

    def __init__(self, generation: Generation, budget: TokenBudget, sampler: Sampler) -> None:
        self.generation = generation
        self.sampler = sampler
        self.cache: object | None = None  # the model's own
        self.cached_tokens = 0
        self._budget = budget
        self._reserved_tokens = 0

    def admit(self, tokens: Ids) -> bool:
        return self.grow(tokens)

    def grow(self, tokens: Ids) -> bool:
        if len(tokens) <= self._reserved_tokens:
            return True
        more = self.generation.tokens_to_reserve(len(tokens)) - self._reserved_tokens
        if self._budget.reserved + more > self._budget.capacity:
            return False
        self._budget.reserved += more
        self._reserved_tokens += more
        return True

    def ready(self, tokens: Ids) -> int:
        return len(tokens) - 1  # not every cache can take a prompt in parts, so the first decode step is fed all of it

    def release(self) -> None:
        self._budget.reserved -= self._reserved_tokens
        self._reserved_tokens = 0
        self.drop_cache()

    def drop_cache(self) -> None:
        self.cache = None
        self.cached_tokens = 0


class PlainStep(NamedTuple):
    token: SampledToken
    computed_tokens: int


class _Prediction(NamedTuple):
    logits: torch.Tensor  # [1, vocabulary], after the last token
    cache: object | None  # with the tokens that were fed


class PlainGenerator:
    def __init__(self, model: PreTrainedModel, info: ModelInfo, sites: ModelSites) -> None:
        self._model = model
        self._info = info
        self._sites = sites
        arguments = inspect.signature(model.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in arguments), None)
        if self._cache_name and not self._cache_works():
            self._cache_name = None  # each token then takes a pass over all before it

    def step(self, stream: PlainStream, tokens: Ids) -> PlainStep:
        """Samples the token after `tokens`."""
        generation = stream.generation
        last = len(tokens) - 1
        # LongRoPE's keys all change when a sequence outgrows the switch.
        if stream.cached_tokens == last and last != self._info.rope_switch:
            cache = stream.cache
            fed = range(last, len(tokens))
        else:
            cache = None
            fed = range(len(tokens))
        stream.drop_cache()  # a pass that fails would leave the cache half written

        hooks = PlainHooks(self._model, self._sites, [FedSequence(generation.case, len(generation.prompt), fed)])
        monitor_readings = MonitorReadings([generation.sample.monitors])
        for read in monitor_readings.reads(self._model.device):
            hooks.read(read.site, sequence=0, positions=np.full(len(read.steps), last), take=read.take)
        with hooks.attached():
            prediction = self._predict(tokens[fed.start :], cache)
        if prediction.cache is not None:
            stream.cache = prediction.cache
            stream.cached_tokens = len(tokens)

        [readings] = monitor_readings.by_step()
        acted = [hooks.acted(sequence=0, edit=number) for number in range(len(generation.case))]
        [token] = sample_tokens(prediction.logits, [DecodeStep(stream.sampler, tokens, readings, acted)], Softmax())
        return PlainStep(token, len(fed))

    def _predict(self, tokens: Ids, cache: object | None) -> _Prediction:
        def only_the_last_state(head: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
            return inputs[0][:, -1:]

        ids = torch.tensor([tokens], device=self._model.device)
        with self._model.get_output_embeddings().register_forward_pre_hook(only_the_last_state):
            if self._cache_name is None:
                output = self._model(input_ids=ids, use_cache=False)
                cache = None
            else:
                output = self._model(input_ids=ids, use_cache=True, **{self._cache_name: cache})
                cache = getattr(output, self._cache_name, None)
        return _Prediction(output.logits[:, -1, : self._info.vocabulary].float(), cache)

    @torch.inference_mode()
    def _cache_works(self) -> bool:
        """Says whether steps with the model's cache give the logits of one whole pass.

        Some models keep their state in their modules, or need more than their cache to know where they are.
        """
        tokens = tuple((7 * position + 10) % self._info.vocabulary for position in range(8))  # any will do
        try:
            prefilled = self._predict(tokens[:-2], None)
            whole = self._predict(tokens, None)
            self._predict(tokens[::-1], None)  # as another generation would, in between
            one_more = self._predict(tokens[-2:-1], prefilled.cache)
            stepped = self._predict(tokens[-1:], one_more.cache)
        except (AttributeError, TypeError, ValueError, IndexError, KeyError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise
            return False
        tolerance = _FLOAT32_TOLERANCE if self._model.dtype == torch.float32 else _HALF_TOLERANCE
        return bool((stepped.logits - whole.logits).norm() <= tolerance * whole.logits.norm())
