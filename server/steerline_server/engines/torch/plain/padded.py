"""The model's own forward pass on a right-padded batch, as far as one of its blocks."""

from collections.abc import Sequence

import torch
from transformers import PreTrainedModel

from steerline_server.engines.tokens import Ids
from steerline_server.engines.torch.models.early_exit import states_at


def run_padded(model: PreTrainedModel, texts: Sequence[Ids], last_block: torch.nn.Module) -> torch.Tensor:
    """Returns the output of `last_block`, [texts, the longest's tokens, hidden], after any hooks that it has."""
    ids = torch.zeros(len(texts), max(map(len, texts)), dtype=torch.long)
    mask = torch.zeros_like(ids)
    for number, tokens in enumerate(texts):
        ids[number, : len(tokens)] = torch.tensor(tokens)
        mask[number, : len(tokens)] = 1
    inputs = {"input_ids": ids.to(model.device), "attention_mask": mask.to(model.device), "use_cache": False}
    return states_at(last_block, lambda: model(**inputs))
