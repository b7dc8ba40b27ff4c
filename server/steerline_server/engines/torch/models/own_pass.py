"""A model's own forward pass over a short prompt, which the checks at the start compare our results with."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from steerline_server.engines.torch.models.architectures import decoder_blocks

TOKENS = 10
FAILURES = (AttributeError, TypeError, ValueError, IndexError, RuntimeError)  # of a model's code that we misuse


@dataclass
class BlockCall:
    args: tuple[Any, ...]  # the first is the stream, [1, tokens, hidden]
    named: dict[str, Any]
    output: torch.Tensor | None = None  # [tokens, hidden]

    @property
    def input(self) -> torch.Tensor:
        """[tokens, hidden]"""
        stream: torch.Tensor = self.args[0][0]
        return stream


@dataclass(frozen=True)
class OwnPass:
    tokens: torch.Tensor
    calls: list[BlockCall]
    logits: torch.Tensor  # [tokens, vocabulary]
    rounds_coarsely: bool  # it is in half precision, or quantised

    def output(self, layer: int) -> torch.Tensor:
        output = self.calls[layer].output
        assert output is not None
        return output


@torch.inference_mode()
def own_pass(model: Any) -> OwnPass:
    tokens = (torch.arange(TOKENS, device=model.device) * 7 + 10) % model.get_input_embeddings().num_embeddings
    calls: list[BlockCall] = []

    def before(module: object, args: tuple[Any, ...], named: dict[str, Any]) -> None:
        calls.append(BlockCall((args[0].clone(), *args[1:]), named))

    def after(module: object, args: object, output: Any) -> None:
        calls[-1].output = stream_of(output)[0].clone()

    with ExitStack() as hooks:
        for block in decoder_blocks(model):
            hooks.enter_context(block.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(block.register_forward_hook(after))
        logits = model(input_ids=tokens[None], use_cache=False).logits[0].float()
    quantised = getattr(model.config, "quantization_config", None) is not None
    return OwnPass(tokens, calls, logits, rounds_coarsely=quantised or model.dtype != torch.float32)


def stream_of(output: Any) -> torch.Tensor:
    """A block returns the stream, or a tuple that starts with it."""
    return output if isinstance(output, torch.Tensor) else output[0]
