"""The plain path, for any causal model: padded batches through its own forward pass and its own cache, with hooks."""

import math
from collections.abc import Sequence

from transformers import PreTrainedModel

from steerline_server.engines.base import CacheInfo, Following, ModelInfo, Pause
from steerline_server.engines.generation import Generation, Stream
from steerline_server.engines.items import Item
from steerline_server.engines.outputs import BatchOutput, Output
from steerline_server.engines.torch.models.architectures import kv_shape
from steerline_server.engines.torch.models.sites import ModelSites
from steerline_server.engines.torch.plain.batching import Batching, TokenBudget
from steerline_server.engines.torch.plain.cached_model import CachedModel
from steerline_server.engines.torch.plain.forward_pass import PlainPass
from steerline_server.engines.torch.plain.generation import PlainGenerator
from steerline_server.engines.torch.plain.head import PlainHead
from steerline_server.engines.torch.plain.scoring import SequenceRunner
from steerline_server.engines.torch.plain.sequences import Sequences
from steerline_server.engines.torch.plain.sharing import find_sharing
from steerline_server.engines.torch.plain.streams import Cohorts, PlainStream
from steerline_server.engines.torch.readouts.batch import READERS, BatchReaders
from steerline_server.engines.torch.readouts.sampler import Sampler


def token_bytes(model: PreTrainedModel) -> int:
    """Estimates what a token takes in the model's own cache."""
    values = 0
    for layer_config in model.config.get_text_config().per_layer_config:
        keys_and_values = 2 * math.prod(kv_shape(layer_config))
        # The hidden width stands in for a cache of any other kind.
        values += keys_and_values or layer_config.hidden_size
    return values * model.dtype.itemsize


class PlainPath:
    def __init__(
        self, model: PreTrainedModel, info: ModelInfo, sites: ModelSites, kv_cache_bytes: int, rounds_coarsely: bool
    ) -> None:
        self._info = info
        self._sites = sites
        self.head = PlainHead(model)
        self.reader_types = dict(READERS)  # to which the engine may add
        self._model = CachedModel(model, info.vocabulary)
        self.sharing = find_sharing(self._model, self.head.outputs_for_one_token, rounds_coarsely)
        self._kv_cache_bytes = kv_cache_bytes
        bytes_each = token_bytes(model)
        state_tokens = math.ceil(self.sharing.state_bytes / bytes_each)
        self._budget = TokenBudget(kv_cache_bytes // bytes_each, bytes_each, state_tokens)
        self._cohorts = Cohorts(self._budget)
        self._batching = Batching(info, self.sharing, self._budget)
        self._generator = PlainGenerator(self._model, info, sites, self._batching, self._cohorts)

    def cache_info(self) -> CacheInfo:
        return CacheInfo(self._kv_cache_bytes, used_bytes=self._budget.used * self._budget.token_bytes)

    def stream(self, generation: Generation) -> Stream:
        return PlainStream(generation, self._cohorts, Sampler(generation))

    def run(self, items: Sequence[Item], pause: Pause, following: Following) -> BatchOutput:
        """Runs the generations' steps together, and the other items together. It plans nothing ahead."""
        # The steps come last: if anything after them ran out of memory, they would be run again from their prompts.
        others = self._run_others([item for item in items if item.stream is None], pause)
        texts = {item.stream: item.tokens for item in items if isinstance(item.stream, PlainStream)}
        steps = self._generator.step(texts, pause)
        other_outputs = iter(others.outputs)
        outputs = []
        for item in items:
            if isinstance(item.stream, PlainStream):
                outputs.append(Output((steps.tokens[item.stream],)))
            else:
                outputs.append(next(other_outputs))
        return BatchOutput(outputs, steps.computed_tokens + others.work)

    def _run_others(self, items: Sequence[Item], pause: Pause) -> BatchOutput:
        sequences = Sequences(self._info)
        rows = [sequences.add(item) for item in items]
        forward = PlainPass(sequences.all, self._info, self.head)
        readers = BatchReaders(items, rows, forward, self.reader_types)
        final_states = forward.allocate_final_states()
        work = SequenceRunner(self._model, self._sites, self._batching, forward, pause).run()
        return BatchOutput([Output(results) for results in readers.results(final_states)], work)
