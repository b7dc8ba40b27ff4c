"""Generation on the plain path: one sequence at a time, with the model's own cache, whatever kind that is."""

import inspect
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from steerline_server.engines.base import ModelInfo
from steerline_server.engines.generation import Generation
from steerline_server.engines.items import Item
from steerline_server.engines.readouts.sample import SampledToken
from steerline_server.engines.tokens import Ids
from steerline_server.engines.torch.memory import is_out_of_memory
from steerline_server.engines.torch.models.sites import ModelSites
from steerline_server.engines.torch.plain.hooks import Fed, PlainHooks
from steerline_server.engines.torch.readouts.sampling import Sampler, sample_tokens

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")  # by the model, and transformers' release


@dataclass
class Room:
    """The tokens that the generations' own caches may hold together."""

    capacity: int
    reserved: int = 0


class PlainStream:
    def __init__(self, generation: Generation, room: Room, sampler: Sampler) -> None:
        self.generation, self.sampler, self._room = generation, sampler, room
        self._reserved = 0  # tokens
        self.cache: Any = None
        self.cached = 0  # tokens

    def admit(self, tokens: Ids) -> bool:
        return self.grow(tokens)

    def grow(self, tokens: Ids) -> bool:
        if len(tokens) <= self._reserved:
            return True
        more = self.generation.tokens_to_reserve(len(tokens)) - self._reserved
        if self._room.reserved + more > self._room.capacity:
            return False
        self._room.reserved += more
        self._reserved += more
        return True

    def ready(self, tokens: Ids) -> int:
        return len(tokens) - 1  # not every cache can take a prompt in parts, so the first sample is fed all of it

    def release(self) -> None:
        self._room.reserved -= self._reserved
        self._reserved = 0
        self.cache, self.cached = None, 0


class PlainGenerator:
    def __init__(self, model: Any, info: ModelInfo, sites: ModelSites) -> None:
        self._model, self._sites, self._vocabulary, self._rope_switch = model, sites, info.vocabulary, info.rope_switch
        self._cache_name = next((n for n in _CACHE_NAMES if n in inspect.signature(model.forward).parameters), None)
        if self._cache_name and not self._cache_works():
            self._cache_name = None  # each token then takes a pass over all before it

    def step(self, item: Item, stream: PlainStream) -> tuple[SampledToken, int]:
        """The next token, and how many were computed for it."""
        tokens, [case], probes = item.tokens, item.cases, stream.generation.sample.probes
        # LongRoPE's keys change when a sequence outgrows the switch.
        usable = stream.cached == len(tokens) - 1 and stream.cached != self._rope_switch
        cache, span = (stream.cache, range(stream.cached, len(tokens))) if usable else (None, range(len(tokens)))
        stream.cache, stream.cached = None, 0  # a pass that fails leaves it half written
        readings = [0.0] * len(probes)

        def read(index: int, h: torch.Tensor) -> None:
            readings[index] = float(h[0].float() @ torch.from_numpy(probes[index][1]).to(h.device))

        hooks = PlainHooks(self._model, self._sites, [Fed(case, item.prompt_length, span)])
        for index, (site, _) in enumerate(probes):
            hooks.read(site, 0, span[-1:], partial(read, index))
        with hooks.attached():
            logits, stream.cache = self._forward(tokens[span.start :], cache)
        stream.cached = 0 if stream.cache is None else len(tokens)
        did_act = [hooks.acted(0, index) for index in range(len(case))]
        return sample_tokens(logits, [stream.sampler], [item], [readings], [did_act])[0], len(span)

    def _forward(self, tokens: Ids, cache: Any) -> tuple[torch.Tensor, Any]:
        """The last position's logits [1, vocabulary], and the cache with these tokens in it."""
        ids, name = torch.tensor([tokens], device=self._model.device), self._cache_name
        with self._model.get_output_embeddings().register_forward_pre_hook(lambda _, args: args[0][:, -1:]):
            output = self._model(input_ids=ids, use_cache=bool(name), **({name: cache} if name else {}))
        return output.logits[:, -1, : self._vocabulary].float(), getattr(output, name, None) if name else None

    @torch.inference_mode()
    def _cache_works(self) -> bool:
        """Some models keep their state in their modules, or need more than their cache to know where they are."""
        tokens = tuple((7 * at + 10) % self._vocabulary for at in range(8))
        try:
            _, cache = self._forward(tokens[:-2], None)
            whole, _ = self._forward(tokens, None)
            self._forward(tokens[::-1], None)  # as another generation would, in between
            stepped, _ = self._forward(tokens[-1:], self._forward(tokens[-2:-1], cache)[1])
        except (AttributeError, TypeError, ValueError, IndexError, KeyError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise
            return False
        tolerance = 1e-3 if self._model.dtype == torch.float32 else 0.1
        return bool((stepped - whole).norm() <= tolerance * whole.norm())
