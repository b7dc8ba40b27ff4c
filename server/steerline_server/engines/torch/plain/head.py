"""Any model's head, whatever it does after its last block: a pass over one token, whose last state is swapped."""

import torch
from transformers import PreTrainedModel

from steerline_data.errors import SteerlineError
from steerline_server.engines.torch.allocator import in_parts
from steerline_server.engines.torch.kernels.softmax import Softmax
from steerline_server.engines.torch.models.architectures import decoder_blocks
from steerline_server.engines.torch.models.own_pass import StatesFirst, stream_of
from steerline_server.engines.torch.readouts.head import all_float32_logits, is_plain_linear

_TRIAL_TOKENS = 4
# How far our logits for the trial may be from the model's own, as a share of their norm.
_FLOAT32_TOLERANCE = 1e-4
_HALF_TOLERANCE = 0.05
_ROWS_AT_ONCE = 128  # in `logits_of`, which must compute all of a row's logits to get those of a few tokens


class PlainHead:
    """The plain path's `Head`. It refuses a model whose logits do not follow from its last block's output."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._last_block = decoder_blocks(model)[-1]
        self._unembedding = model.get_output_embeddings()
        self._is_plain_linear = is_plain_linear(self._unembedding)
        self.device = model.device
        self.logit_count: int = self._unembedding.out_features
        self.softmax = Softmax()
        self._check()

    def logits(self, h: torch.Tensor) -> torch.Tensor:
        def put_in_states(module: object, args: object, output: torch.Tensor | StatesFirst) -> object:
            states = h[None].to(stream_of(output).dtype)
            if isinstance(output, torch.Tensor):
                return states
            return (states, *output[1:])

        def in_float32(module: torch.nn.Linear, args: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
            if self._is_plain_linear and output.dtype != torch.float32:
                return all_float32_logits(module, args[0])
            return output.float()

        any_token = torch.zeros(1, 1, dtype=torch.long, device=self.device)
        with self._last_block.register_forward_hook(put_in_states), self._unembedding.register_forward_hook(in_float32):
            logits: torch.Tensor = self._model(input_ids=any_token, use_cache=False).logits
        return logits.float().reshape(len(h), -1)

    def logits_of(self, h: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        return in_parts(lambda part: self.logits(part)[:, tokens], _ROWS_AT_ONCE, h)

    def _check(self) -> None:
        outputs = []

        def keep_output(module: object, args: object, output: torch.Tensor | StatesFirst) -> None:
            outputs.append(stream_of(output).clone())

        ids = torch.arange(_TRIAL_TOKENS, device=self.device)[None]
        with self._last_block.register_forward_hook(keep_output):
            own_logits = self._model(input_ids=ids, use_cache=False).logits[0].float()
        states = outputs[0]  # which should be [1, tokens, hidden]
        if states.shape[:-1] != ids.shape:
            raise SteerlineError(f"this model's layers give {list(states.shape)}, which is not one residual stream")
        error = (self.logits(states[0]) - own_logits).norm()
        tolerance = _FLOAT32_TOLERANCE if self._model.dtype == torch.float32 else _HALF_TOLERANCE
        if not error <= tolerance * own_logits.norm():  # a NaN fails too
            raise SteerlineError("its logits do not follow from its last block's output alone")
