"""Any model's head, whatever it does after its last block.

It is the model's own forward pass over one token, in which no block runs: each returns what it did in a trial, and the
last returns the states whose logits are wanted.
"""

from contextlib import ExitStack
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from steerline_data.errors import SteerlineError
from steerline_server.engines.torch.allocator import in_parts
from steerline_server.engines.torch.kernels.softmax import Softmax
from steerline_server.engines.torch.models.architectures import decoder_blocks
from steerline_server.engines.torch.models.own_pass import stream_of
from steerline_server.engines.torch.plain.skipping import BlockOutput, returning, with_stream
from steerline_server.engines.torch.readouts.head import all_float32_logits, is_plain_linear

_TRIAL_TOKENS = 4
# How far our logits for the trial may be from the model's own, as a share of their norm.
_FLOAT32_HEAD_TOLERANCE = 1e-4
_HALF_HEAD_TOLERANCE = 0.05
_ROWS_AT_ONCE = 128  # in `logits_of`, which must compute all of a row's logits to get those of a few tokens


class _Pass(NamedTuple):
    block_outputs: dict[torch.nn.Module, BlockOutput]  # of the blocks that ran
    logits: torch.Tensor  # [tokens, vocabulary]


class PlainHead:
    """The plain path's `Head`. It refuses a model whose logits do not follow from its last block's output."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._blocks = list(decoder_blocks(model))
        self._any_token = torch.zeros(1, 1, dtype=torch.long, device=model.device)
        self.outputs_for_one_token = self._run_model(self._any_token).block_outputs
        self._unembedding = model.get_output_embeddings()
        self._is_plain_linear = is_plain_linear(self._unembedding)
        self.device = model.device
        self.logit_count: int = self._unembedding.out_features
        self.softmax = Softmax()
        self._check()

    def logits(self, h: torch.Tensor) -> torch.Tensor:
        outputs = {}
        for block, output in self.outputs_for_one_token.items():
            stream = stream_of(output)
            # Between two blocks, a model may change the stream in place.
            states = h[None].to(stream.dtype) if block is self._blocks[-1] else stream.clone()
            outputs[block] = with_stream(output, states)

        def in_float32(module: torch.nn.Linear, args: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
            if self._is_plain_linear and output.dtype != torch.float32:
                return all_float32_logits(module, args[0])
            return output.float()

        with returning(outputs), self._unembedding.register_forward_hook(in_float32):
            logits: torch.Tensor = self._model(input_ids=self._any_token, use_cache=False).logits
        return logits.float().reshape(len(h), -1)

    def logits_of(self, h: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        return in_parts(lambda part: self.logits(part)[:, tokens], _ROWS_AT_ONCE, h)

    def _run_model(self, ids: torch.Tensor) -> _Pass:
        """Runs the whole model on [1, tokens]."""
        outputs: dict[torch.nn.Module, BlockOutput] = {}

        def keep_output(block: torch.nn.Module, args: object, output: BlockOutput) -> None:
            outputs[block] = with_stream(output, stream_of(output).clone())

        with ExitStack() as hooks:
            for block in self._blocks:
                hooks.enter_context(block.register_forward_hook(keep_output))
            logits = self._model(input_ids=ids, use_cache=False).logits[0].float()
        return _Pass(outputs, logits)

    def _check(self) -> None:
        ids = torch.arange(_TRIAL_TOKENS, device=self.device)[None]
        block_outputs, own_logits = self._run_model(ids)
        states = stream_of(block_outputs[self._blocks[-1]])  # which should be [1, tokens, hidden]
        if states.shape[:-1] != ids.shape:
            raise SteerlineError(f"this model's layers give {list(states.shape)}, which is not one residual stream")
        error = (self.logits(states[0]) - own_logits).norm()
        tolerance = _FLOAT32_HEAD_TOLERANCE if self._model.dtype == torch.float32 else _HALF_HEAD_TOLERANCE
        if not error <= tolerance * own_logits.norm():  # a NaN fails too
            raise SteerlineError("its logits do not follow from its last block's output alone")
