"""The model's own forward pass on a right-padded batch, as far as one of its blocks."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import torch
from transformers import PreTrainedModel

from steerline_server.engines.tokens import Ids
from steerline_server.engines.torch.models.own_pass import StatesFirst, stream_of


class _DeepEnough(Exception):
    """Leaves the forward pass before the later blocks, and the head, which would run on every token."""


def run_padded(model: PreTrainedModel, texts: Sequence[Ids], last_block: torch.nn.Module) -> torch.Tensor:
    """Returns the output of `last_block`, [texts, the longest's tokens, hidden], after any hooks that it has."""
    ids = torch.zeros(len(texts), max(map(len, texts)), dtype=torch.long)
    mask = torch.zeros_like(ids)
    for number, tokens in enumerate(texts):
        ids[number, : len(tokens)] = torch.tensor(tokens)
        mask[number, : len(tokens)] = 1
    inputs = {"input_ids": ids.to(model.device), "attention_mask": mask.to(model.device), "use_cache": False}
    return run_as_far_as(model, inputs, last_block)


def run_as_far_as(model: PreTrainedModel, inputs: Mapping[str, object], last_block: torch.nn.Module) -> torch.Tensor:
    """Calls the model with these arguments, and leaves its pass with the output of `last_block`."""
    outputs = []

    def stop(module: object, args: object, output: torch.Tensor | StatesFirst) -> None:
        outputs.append(stream_of(output))
        raise _DeepEnough

    with suppress(_DeepEnough), last_block.register_forward_hook(stop):
        model(**inputs)
    return outputs.pop()
