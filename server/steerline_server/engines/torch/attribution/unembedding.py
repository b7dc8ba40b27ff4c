"""What lies between the last block and the logits, as a direction in the residual stream."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from steerline_server.engines.torch.attribution.linear_parts import HeldNorm
from steerline_server.engines.torch.models.architectures import FAMILIES, Family, decoder_blocks
from steerline_server.engines.torch.models.float32_stream import in_dtype

# For a model of no known family. The check at the start finds out whether that is all that it does.
_USUAL = Family(after_blocks=("norm", "ln_f", "final_layernorm", "final_layer_norm"))
_SMALL_LOGIT = 1e-6  # which no soft cap changes


class LogitDifference(NamedTuple):
    """A prompt's difference of logits is `direction . state + constant`, at the scale of its own final state."""

    direction: torch.Tensor  # [prompts, hidden]
    constant: torch.Tensor  # [prompts]


class Unembedding:
    """The model's head must be a plain linear layer."""

    def __init__(self, model: PreTrainedModel) -> None:
        family = FAMILIES.get(model.config.model_type, _USUAL)
        self._head: torch.nn.Linear = model.get_output_embeddings()
        self._norm: torch.nn.Module | None = None
        self._projection: torch.nn.Linear | None = None  # to a head that is narrower than the stream
        blocks = decoder_blocks(model)
        backbone = next(module for module in model.modules() if blocks in list(module.children()))
        for name in family.after_blocks:
            module = getattr(backbone, name, None)
            if isinstance(module, torch.nn.Linear):
                self._projection = in_dtype(module, torch.float32)
            elif module is not None:
                self._norm = in_dtype(module, torch.float32)
        small = torch.tensor(_SMALL_LOGIT, dtype=torch.float64)
        self._factor = float(family.logits(model.config.get_text_config(), small) / small)  # on every logit

    def difference_at(self, final_states: torch.Tensor, choices: Sequence[Sequence[int]]) -> LogitDifference:
        """Takes each prompt's final state and its choices' tokens. The difference is the first's less the others'."""
        direction = torch.stack([self._contrast(self._head.weight, tokens) for tokens in choices])
        constant = direction.new_zeros(len(choices))
        if self._head.bias is not None:
            constant = torch.stack([self._contrast(self._head.bias, tokens) for tokens in choices])
        if self._projection is not None:
            direction = direction @ self._projection.weight
        if self._norm is not None:
            norm = HeldNorm.at(self._norm, final_states)
            constant = constant + (direction * norm.shift).sum(1)
            direction = norm.pull_back(direction)
        return LogitDifference(direction, constant)

    def _contrast(self, by_token: torch.Tensor, tokens: Sequence[int]) -> torch.Tensor:
        """Returns the first token's entry less the mean of the others', times the factor on every logit."""
        entries = by_token[torch.tensor(tokens, device=by_token.device)].float()
        return self._factor * (entries[0] - entries[1:].mean(0))
