"""The model's own forward pass with its own cache, whatever kind that is."""

import inspect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedModel

from steerline_server.engines.planner.indices import Positions
from steerline_server.engines.tokens import Ids
from steerline_server.engines.torch.copies import upload
from steerline_server.engines.torch.memory import is_out_of_memory
from steerline_server.engines.torch.models.early_exit import states_at
from steerline_server.engines.torch.models.own_pass import FAILURES, trial_tokens
from steerline_server.engines.torch.plain.caches import CachedTexts

# The argument that takes a model's cache. Its name depends on the model, and on the release of transformers.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
# How far logits with the cache may be from those without, as a share of their norm.
_FLOAT32_STEP_TOLERANCE = 1e-3
_HALF_STEP_TOLERANCE = 0.1
_TRIAL_TOKENS = 8


class Prediction(NamedTuple):
    logits: torch.Tensor  # [texts, vocabulary], after each one's last token
    cached: CachedTexts | None  # with the tokens that were fed; None if the model has no cache that works


class CachedModel:
    def __init__(self, model: PreTrainedModel, vocabulary: int) -> None:
        self.model = model
        self._vocabulary = vocabulary
        arguments = inspect.signature(model.forward).parameters
        self._takes_positions = "position_ids" in arguments
        self._cache_name = next((name for name in _CACHE_NAMES if name in arguments), None)
        if self._cache_name and not self._cache_works():
            self._cache_name = None  # each token of a generation then takes a pass over all before it

    def predict(self, texts: Sequence[Ids], before: CachedTexts | None = None) -> Prediction:
        """Runs the whole model on texts that it pads on the left. After cached ones, all must be equally long.

        It uses `before` up, even if it fails.
        """
        if before is None:
            inputs = self._inputs_from_the_start(texts)
            lengths = [len(text) for text in texts]
        else:
            inputs = self._inputs_after(before, texts)
            lengths = [length + len(text) for length, text in zip(before.lengths, texts, strict=True)]

        def only_the_last_state(head: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
            return inputs[0][:, -1:]

        with self.model.get_output_embeddings().register_forward_pre_hook(only_the_last_state):
            output = self.model(**inputs)
        logits = output.logits[:, -1, : self._vocabulary].float().contiguous()
        cache = getattr(output, self._cache_name, None) if self._cache_name else None
        return Prediction(logits, None if cache is None else CachedTexts(cache, tuple(lengths)))

    def run_after(self, before: CachedTexts, texts: Sequence[Ids], last_block: torch.nn.Module) -> None:
        """Runs texts after the cached ones, padded on the right, as far as `last_block`. It uses `before` up."""
        inputs = self._inputs_after(before, texts)
        states_at(last_block, lambda: self.model(**inputs))

    def _inputs_from_the_start(self, texts: Sequence[Ids]) -> dict[str, object]:
        width = max(map(len, texts))
        ids = np.array([(0,) * (width - len(text)) + text for text in texts], np.int64)
        inputs: dict[str, object] = {
            "input_ids": upload(ids, self.model.device),
            "use_cache": self._cache_name is not None,
        }
        padding = np.array([width - len(text) for text in texts])
        if padding.any():
            positions = np.arange(width) - padding[:, None]  # [texts, width]; negative in the padding
            inputs |= self._about_padding(is_token=positions >= 0, positions=positions.clip(min=0))
        return inputs

    def _inputs_after(self, before: CachedTexts, texts: Sequence[Ids]) -> dict[str, object]:
        """No token attends to the padding on its right, so only the cache's padding needs a mask."""
        assert self._cache_name is not None
        width = max(map(len, texts))
        ids = np.array([text + (0,) * (width - len(text)) for text in texts], np.int64)
        inputs = {"input_ids": upload(ids, self.model.device), "use_cache": True, self._cache_name: before.cache}
        if before.is_padded:
            cached = np.array(before.lengths)[:, None]  # [texts, 1]
            last_columns = np.array([len(text) - 1 for text in texts])[:, None]
            # The padding repeats its text's last position. A later one could be past a rotary embedding's switch.
            positions = cached + np.minimum(np.arange(width), last_columns)
            is_token = np.arange(cached.max() + width) >= cached.max() - cached
            inputs |= self._about_padding(is_token, positions)
        return inputs

    def _about_padding(self, is_token: NDArray[np.bool_], positions: Positions) -> dict[str, object]:
        """`is_token` is [texts, the cache's columns and the new ones], and `positions` [texts, the new columns]."""
        inputs: dict[str, object] = {"attention_mask": upload(is_token.astype(np.int64), self.model.device)}
        if self._takes_positions:
            inputs["position_ids"] = upload(positions, self.model.device)
        return inputs

    @torch.inference_mode()
    def _cache_works(self) -> bool:
        """Says whether one text's steps with the model's cache give the logits of one whole pass.

        Some models keep their state in their modules, or need more than their cache to know where they are.
        """
        tokens = tuple(trial_tokens(self.model, _TRIAL_TOKENS).tolist())
        try:
            prefilled = self.predict([tokens[:-2]])
            whole = self.predict([tokens])
            self.predict([tokens[::-1]])  # as another generation would, in between
            one_more = self.predict([tokens[-2:-1]], prefilled.cached)
            stepped = self.predict([tokens[-1:]], one_more.cached)
        except (KeyError, *FAILURES) as error:
            if is_out_of_memory(error):
                raise
            return False
        tolerance = _FLOAT32_STEP_TOLERANCE if self.model.dtype == torch.float32 else _HALF_STEP_TOLERANCE
        return bool((stepped.logits - whole.logits).norm() <= tolerance * whole.logits.norm())
