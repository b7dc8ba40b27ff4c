"""The torch engine: a model on one of its two paths, with a budget for keys and values."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

import torch
from transformers import PreTrainedModel

from steerline_server.engines.base import (
    CacheInfo,
    Following,
    OutOfMemory,
    Pause,
    SteppedEngine,
    nothing_follows,
)
from steerline_server.engines.checkpoint import Checkpoint
from steerline_server.engines.costs import CachedPrefixCosts, SharedCosts, UnsharedCosts
from steerline_server.engines.generation import Generation, Stream
from steerline_server.engines.items import Item
from steerline_server.engines.outputs import BatchOutput, Output
from steerline_server.engines.readouts.attribution import PairReadout
from steerline_server.engines.readouts.logit_attribution import LogitAttribution
from steerline_server.engines.readouts.reply_likelihood import ReplyLikelihood, SteeredText
from steerline_server.engines.torch.allocator import return_freed_memory, reuse_freed_memory
from steerline_server.engines.torch.attribution.batches import Attribution
from steerline_server.engines.torch.attribution.direct_effects import DirectEffectsReader
from steerline_server.engines.torch.attribution.open_block import OpenBlocks
from steerline_server.engines.torch.attribution.plain_runs import PlainRunMaker
from steerline_server.engines.torch.attribution.runs import RunMaker
from steerline_server.engines.torch.attribution.shared_runs import SharedRunMaker
from steerline_server.engines.torch.attribution.support import (
    why_direct_effects_fail,
    why_no_direct_effects,
    why_no_edges,
)
from steerline_server.engines.torch.attribution.unembedding import Unembedding
from steerline_server.engines.torch.copies import use_device
from steerline_server.engines.torch.gradients.batches import Gradients
from steerline_server.engines.torch.gradients.footprint import PASS_BYTES
from steerline_server.engines.torch.gradients.plain import PlainGradients
from steerline_server.engines.torch.gradients.shared import SharedGradients
from steerline_server.engines.torch.gradients.support import why_no_gradients
from steerline_server.engines.torch.memory import attribution_budget, batch_budget, kv_budgets, memory_errors
from steerline_server.engines.torch.models.half_loading import weights_dtype
from steerline_server.engines.torch.models.loading import memory_errors_while_loading
from steerline_server.engines.torch.plain.path import PlainPath, token_bytes
from steerline_server.engines.torch.plain.sharing import Sharing
from steerline_server.engines.torch.shared.kv_pool import slot_bytes
from steerline_server.engines.torch.shared.path import SharedPath
from steerline_server.engines.torch.start import affordable_tokens, checked_plain_path, describe, load
from steerline_server.limits import OverLimit

# After a batch has run out of memory, so many must fit before the allocator keeps freed memory for reuse again.
_RECOVERY_BATCHES = 8
_Kind = Literal["ordinary", "training", "attribution"]  # of an item


class TorchEngine(SteppedEngine):
    def __init__(
        self,
        checkpoint: Checkpoint,
        dtype: str | None = None,
        device: str | None = None,
        kv_cache_bytes: int | None = None,
        prefix_cache_bytes: int | None = None,
    ) -> None:
        model, sites, decoder, reason_for_plain_path = load(checkpoint, dtype, device)
        self._device = model.device
        described = describe(checkpoint, model, sites)
        if decoder is None:
            self.info = replace(described, path="plain", path_reason=reason_for_plain_path)
            self._token_bytes = token_bytes(model)
        else:
            self.info = replace(
                described, path="shared", kernels=decoder.kernels, kernels_reason=decoder.kernels_reason
            )
            self.costs = SharedCosts(decoder.layers)
            self._token_bytes = slot_bytes(decoder)
        first_layer_config = model.config.get_text_config().per_layer_config[0]
        self.default_prompt_tokens = affordable_tokens(first_layer_config, checkpoint.max_tokens)

        default_pool_bytes, default_prefix_bytes = kv_budgets(model.device, self._token_bytes, checkpoint.max_tokens)
        if kv_cache_bytes is None:
            kv_cache_bytes = default_pool_bytes
        if prefix_cache_bytes is None:
            prefix_cache_bytes = default_prefix_bytes
        self.longest_generation = kv_cache_bytes // self._token_bytes + 1  # the last token sampled takes no room
        self._path: SharedPath | PlainPath
        run_maker: RunMaker
        with memory_errors_while_loading(checkpoint.name, model.device, weights_dtype(model)):
            if decoder is None:
                self._path = checked_plain_path(model, self.info, sites, kv_cache_bytes)
                self._adopt(self._path.sharing)
                self._gradients = Gradients(PlainGradients(model, self._path.head), self.info)
                run_maker = PlainRunMaker(model, sites, self._path.head)
            else:
                self._path = SharedPath(decoder, self.info, kv_cache_bytes, prefix_cache_bytes)
                self._gradients = Gradients(SharedGradients(decoder, model), self.info)
                run_maker = SharedRunMaker(decoder, model)
            blocks = OpenBlocks(model, sites)
            pass_bytes = attribution_budget(model.device, PASS_BYTES)
            self._attribution = Attribution(run_maker, blocks, sites, self.info, pass_bytes)
            self._offer("logit_attribution", self._add_direct_effects(model, blocks))
        self._offer("gradients", why_no_gradients(model, self.info.dtype))
        self._offer("edges", why_no_edges(self.info))
        self.batch_tokens = batch_budget(model, model.device)
        self._batches_until_recovered = 0
        return_freed_memory()  # what packing and the checks at the start have left in the heap
        reuse_freed_memory()

    def run(self, items: Sequence[Item], pause: Pause, following: Following = nothing_follows) -> BatchOutput:
        use_device(self._device)  # the scheduler's thread is not the one that loaded the model
        try:
            with memory_errors():
                batch = self._run(items, pause, following)
        except OutOfMemory:  # `memory_errors` has told the allocator to give freed memory back
            self._batches_until_recovered = _RECOVERY_BATCHES
            raise
        if self._batches_until_recovered > 0:
            self._batches_until_recovered -= 1
            if self._batches_until_recovered == 0:
                reuse_freed_memory()
        return batch

    def _run(self, items: Sequence[Item], pause: Pause, following: Following) -> BatchOutput:
        """Runs the items that need no gradient on the model's path, and the others on the differentiable pass."""
        if len(_ordinary(items)) == len(items):
            with torch.inference_mode():
                return self._path.run(items, pause, lambda: _ordinary(following()))
        runners: dict[_Kind, Callable[[Sequence[Item], Pause], BatchOutput]] = {
            "ordinary": partial(self._run, following=nothing_follows),
            "training": self._gradients.run,
            "attribution": self._attribution.run,
        }
        outputs: dict[_Kind, Iterator[Output]] = {}
        work = 0.0
        for kind, run in runners.items():
            if of_kind := [item for item in items if _kind_of(item) == kind]:
                batch = run(of_kind, pause)
                outputs[kind] = iter(batch.outputs)
                work += batch.work
        return BatchOutput([next(outputs[_kind_of(item)]) for item in items], work)

    def check_gradient_fits(self, work: SteeredText | PairReadout) -> None:
        if isinstance(work, SteeredText):
            self._gradients.check_fits(work)
        else:
            self._attribution.check_fits(work)

    def stream(self, generation: Generation) -> Stream:
        needed = generation.longest * self._token_bytes
        budget = self.cache_info().kv_cache_bytes
        if needed > budget:
            raise OverLimit(
                f"the prompt and max_tokens need {needed} bytes of keys and values, and the server has {budget} in "
                "all; lower max_tokens, or serve with --kv-cache-bytes N"
            )
        return self._path.stream(generation)

    def cache_info(self) -> CacheInfo:
        return self._path.cache_info()

    def _adopt(self, sharing: Sharing) -> None:
        """Takes the plain path's costs from what it can share on this model, and says in `info` what it cannot."""
        self.costs = CachedPrefixCosts(sharing.several_tokens) if sharing.copies else UnsharedCosts()
        if limits := sharing.limits():
            self.info = replace(self.info, path_reason=f"{self.info.path_reason}; {limits}")

    def _offer(self, readout: str, refusal: str) -> None:
        """Lists the readout in `info` or, if there is a refusal, says there why this model lacks it."""
        if refusal:
            self.info = replace(self.info, refusals={**self.info.refusals, readout: refusal})
        else:
            self.info = replace(self.info, readouts=(*self.info.readouts, readout))

    def _add_direct_effects(self, model: PreTrainedModel, blocks: OpenBlocks) -> str:
        """Gives the path its reader of direct effects. Returns the refusal if it cannot be used, and else ''."""
        if refusal := why_no_direct_effects(model, self.info):
            return refusal
        reader = partial(DirectEffectsReader, blocks=blocks, unembedding=Unembedding(model))
        self._path.reader_types[LogitAttribution] = reader
        if isinstance(self._path, PlainPath):
            return why_direct_effects_fail(model, self.info, self._path)
        return ""


def _kind_of(item: Item) -> _Kind:
    for readout in item.readouts:
        if isinstance(readout, ReplyLikelihood):
            return "training"
        if isinstance(readout, PairReadout):
            return "attribution"
    return "ordinary"


def _ordinary(items: Sequence[Item]) -> list[Item]:
    return [item for item in items if _kind_of(item) == "ordinary"]
