"""A model's own forward pass over a short prompt, which the checks at the start compare our results with."""

from contextlib import ExitStack
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from steerline_server.engines.torch.models.architectures import decoder_blocks

TOKENS = 10
# What a model's code raises when we use it in a way that it was not written for.
FAILURES = (AttributeError, TypeError, ValueError, IndexError, RuntimeError)

# A module's positional arguments, or the several things that it returns. The first is the states.
StatesFirst = tuple[torch.Tensor, *tuple[object, ...]]


@dataclass(frozen=True)
class BlockCall:
    """The arguments that the model gave one of its blocks."""

    stream: torch.Tensor  # [1, tokens, hidden]
    other_args: tuple[object, ...]
    named: dict[str, object]

    @property
    def input(self) -> torch.Tensor:
        """Returns the stream as [tokens, hidden]."""
        return self.stream[0]


@dataclass(frozen=True)
class OwnPass:
    tokens: torch.Tensor  # [tokens]
    calls: list[BlockCall]  # by layer
    outputs: list[torch.Tensor]  # by layer, [tokens, hidden]
    logits: torch.Tensor  # [tokens, vocabulary]
    rounds_coarsely: bool  # whether the model is in half precision, or quantised


@torch.inference_mode()
def own_pass(model: PreTrainedModel) -> OwnPass:
    """Runs the model, and records what goes into each block and what comes out."""
    tokens = trial_tokens(model, TOKENS)
    calls: list[BlockCall] = []
    outputs: list[torch.Tensor] = []

    # Both keep copies, since a block may change the stream in place.
    def before(module: object, args: StatesFirst, named: dict[str, object]) -> None:
        stream, *other_args = args
        calls.append(BlockCall(stream.clone(), tuple(other_args), named))

    def after(module: object, args: object, output: torch.Tensor | StatesFirst) -> None:
        outputs.append(stream_of(output)[0].clone())

    with ExitStack() as hooks:
        for block in decoder_blocks(model):
            hooks.enter_context(block.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(block.register_forward_hook(after))
        logits = model(input_ids=tokens[None], use_cache=False).logits[0].float()
    quantised = getattr(model.config, "quantization_config", None) is not None
    return OwnPass(tokens, calls, outputs, logits, rounds_coarsely=quantised or model.dtype != torch.float32)


def trial_tokens(model: PreTrainedModel, count: int) -> torch.Tensor:
    """Returns a prompt for a check, [count]: the arbitrary tokens 10, 17, 24, ..., kept within the vocabulary."""
    return (10 + 7 * torch.arange(count, device=model.device)) % _embedding_rows(model)


def _embedding_rows(model: PreTrainedModel) -> int:
    """Returns how many tokens the model's input embedding has."""
    rows = model.get_input_embeddings().num_embeddings
    if not isinstance(rows, int):
        raise TypeError("its input embedding has no single number of tokens")
    return rows


def stream_of(output: torch.Tensor | StatesFirst) -> torch.Tensor:
    """Returns the stream from a block's output, which is the stream itself or a tuple that starts with it."""
    return output if isinstance(output, torch.Tensor) else output[0]
