"""Any model's head, whatever it does after its last block: a pass over one token, whose last state is swapped."""

from typing import Any

import torch

from steerline_data.errors import SteerlineError
from steerline_server.engines.torch.allocator import in_parts
from steerline_server.engines.torch.kernels.softmax import Softmax
from steerline_server.engines.torch.models.architectures import decoder_blocks
from steerline_server.engines.torch.models.own_pass import stream_of
from steerline_server.engines.torch.readouts.head import all_float32_logits, is_plain_linear


class PlainHead:
    def __init__(self, model: Any) -> None:
        self._model, self._last, self.device = model, decoder_blocks(model)[-1], model.device
        self.logit_count, self.softmax = model.get_output_embeddings().out_features, Softmax()
        self._is_plain = is_plain_linear(model.get_output_embeddings())
        seen = []
        with self._last.register_forward_hook(lambda _, args, output: seen.append(stream_of(output).clone())):
            own = model(input_ids=torch.arange(4, device=self.device)[None], use_cache=False).logits[0].float()
        if seen[0].shape[:-1] != (1, 4):
            raise SteerlineError(f"this model's layers give {list(seen[0].shape)}, which is not one residual stream")
        if not (self.logits(seen[0][0]) - own).norm() <= (1e-4 if model.dtype == torch.float32 else 0.05) * own.norm():
            raise SteerlineError("its logits do not follow from its last block's output alone")

    def logits(self, h: torch.Tensor) -> torch.Tensor:
        def swap(module: object, args: object, output: Any) -> Any:
            states = h[None].to(stream_of(output).dtype)
            return states if isinstance(output, torch.Tensor) else (states, *output[1:])

        def after_head(module: torch.nn.Linear, args: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
            if self._is_plain and output.dtype != torch.float32:
                return all_float32_logits(module, args[0])
            return output.float()

        head, token = self._model.get_output_embeddings(), torch.zeros(1, 1, dtype=torch.long, device=self.device)
        with self._last.register_forward_hook(swap), head.register_forward_hook(after_head):
            logits: torch.Tensor = self._model(input_ids=token, use_cache=False).logits
        return logits.float().reshape(len(h), -1)

    def logits_of(self, h: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        return in_parts(lambda part: self.logits(part)[:, tokens], 128, h)
