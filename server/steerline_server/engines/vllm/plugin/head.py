"""The model's head on a worker: logits in float32, and the KLs and lenses that our server asks for between steps."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.logits_processor import LogitsProcessor

from steerline_data.errors import SteerlineError
from steerline_server.engines.base import ModelInfo
from steerline_server.engines.torch.kernels.softmax import Softmax
from steerline_server.engines.torch.readouts.lens import lens_of_directions, lens_of_states
from steerline_server.engines.torch.readouts.logprobs import Questions, answer_over_vocabulary
from steerline_server.engines.vllm.payloads import HeadAnswers, HeadLens, HeadQuestions, on_device
from steerline_server.engines.vllm.plugin.trial import normed


class Unembedding:
    """The model's own `compute_logits`, which takes states after the final norm."""

    def __init__(self, model: Any, hidden: int, dtype: torch.dtype, device: torch.device) -> None:
        _check_unquantised(model)
        self.in_own_dtype = model.compute_logits
        if get_pp_group().is_last_rank and hasattr(model, "get_language_model"):
            # Gemma 4's outer class bans the tokens that its `generation_config.json` suppresses, as no logprob may.
            with torch.inference_mode():
                any_logits = model.compute_logits(torch.zeros(1, hidden, dtype=dtype, device=device))
            if any_logits.isinf().any():
                self.in_own_dtype = model.get_language_model().compute_logits
        self._processors = [module for module in model.modules() if isinstance(module, LogitsProcessor)]

    def in_float32(self, *args: object, **named: object) -> torch.Tensor:
        """In bfloat16, a logit near 20 would be a multiple of 1/8."""
        with self._head_dtype(torch.float32):
            logits: torch.Tensor = self.in_own_dtype(*args, **named)
        return logits

    @contextmanager
    def _head_dtype(self, dtype: torch.dtype) -> Iterator[None]:
        own_dtypes = [processor.head_dtype for processor in self._processors]
        for processor in self._processors:
            processor.head_dtype = dtype
        try:
            yield
        finally:
            for processor, own_dtype in zip(self._processors, own_dtypes, strict=True):
                processor.head_dtype = own_dtype


class WorkerHead:
    """A `VocabularyHead`. Under tensor parallelism each worker has some of the logits, so all must call it alike."""

    def __init__(
        self,
        norm: torch.nn.Module,
        unembedding: Unembedding,
        model: ModelInfo,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.device = device
        self.logit_count = model.vocabulary
        self.softmax = Softmax()
        self._norm = norm
        self._unembedding = unembedding
        self._hidden = model.hidden
        self._dtype = dtype

    def logits(self, h: torch.Tensor) -> torch.Tensor:
        return self._unembedding.in_float32(normed(self._norm, h.to(self._dtype)))

    def answer(self, asked: HeadQuestions) -> HeadAnswers:
        states = on_device(asked.states, self._hidden, self.device)
        questions = Questions(np.array(asked.state), np.array(asked.token), np.array(asked.baseline))
        answers = answer_over_vocabulary(self, states, questions, asked.top)
        return HeadAnswers(
            logprob=answers.logprob.tobytes(),
            kl=answers.kl.tobytes(),
            top_ids=answers.top_ids.tolist(),
            top_logprobs=answers.top_logprobs.tobytes(),
        )

    def lens(self, asked: HeadLens) -> bytes:
        rows = on_device(asked.rows, self._hidden, self.device)
        lens = lens_of_directions if asked.are_directions else lens_of_states
        return lens(self, rows, asked.count, self.logit_count).cpu().numpy().tobytes()


def _check_unquantised(model: torch.nn.Module) -> None:
    for name, module in model.named_modules():
        method = getattr(module, "quant_method", None)
        if name.endswith("lm_head") and method and not type(method).__name__.startswith("Unquantized"):
            raise SteerlineError("scores need float32 logits, which vLLM cannot compute from a quantised lm_head")
