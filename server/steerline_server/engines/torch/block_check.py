"""Takes a model apart only if, so taken, it gives what its own forward pass does on a short prompt.

The tests hold each family to the reference. This catches what they cannot: a checkpoint's unusual setting, or a change
in a later release of transformers.
"""

import copy
from collections import deque
from typing import Any

import numpy as np
import torch

from steerline_server.engines.torch.architectures import CannotShare, Family, decoder_blocks
from steerline_server.engines.torch.attention import Forest
from steerline_server.engines.torch.decoder import Decoder
from steerline_server.engines.torch.float32_stream import in_dtype
from steerline_server.engines.torch.memory import is_out_of_memory
from steerline_server.engines.torch.own_pass import TOKENS, BlockCall, OwnPass, own_pass, stream_of
from steerline_server.engines.torch.site_hooks import ModelSites
from steerline_server.engines.torch.trees import NONE

_WINDOW = 4  # a real sliding window is far longer than the prompt, so it is narrowed for the check
_ROUNDING, _COARSE_ROUNDING = 1e-4, 0.02  # differences that need no explanation, as shares of a state's norm
_TIMES_ITS_OWN = 4  # how much further than the model's own block ours may lie from the more precise result
_FAILURES = (AttributeError, TypeError, ValueError, IndexError, RuntimeError)  # of a model's code that we misuse


@torch.inference_mode()
def checked_decoder(model: Any, family: Family, sites: ModelSites) -> tuple[Decoder, OwnPass]:
    """Uses the model up, even if it raises CannotShare."""
    config = model.config.get_text_config()
    window = getattr(config, "sliding_window", None)
    try:
        if window:
            config.sliding_window = _WINDOW
        model.get_decoder().set_attn_implementation("eager")  # the only one that is always given a mask
        own = own_pass(model)
        originals = deque(map(_sharing_weights, decoder_blocks(model)))
        slides = [_slides(call) for call in own.calls]
        decoder = Decoder(model, family, sites, [_WINDOW if one else None for one in slides])
        compare(decoder, own, originals)
    except _FAILURES as error:
        if is_out_of_memory(error):
            raise
        raise CannotShare(f"its blocks do not run on our attention ({type(error).__name__}: {error})") from None
    decoder.windows = [window if one else None for one in slides]
    return decoder, own


def compare(decoder: Decoder, own: OwnPass, originals: deque[torch.nn.Module]) -> None:
    """Each part starts from the model's own input to it, so that rounding does not build up.

    Each of the `originals` is let go once its block is checked, so that the weights are never held twice.
    """
    rows = np.arange(TOKENS)
    chain = Forest(end=np.full(TOKENS, TOKENS), parent=rows - 1, position=rows, past=np.full(TOKENS, NONE), pasts=[])
    layout = decoder.attention.lay_out(chain, rows[:0], rows)
    _require_close(decoder.embed(own.tokens, layout.attending[0].position), own.calls[0].input, "its embedding", own)
    for layer, call in enumerate(own.calls):
        if layer:
            _require_close(own.output(layer - 1), call.input, f"the input of its block {layer}", own)
        original = originals.popleft()
        decoder.use_kernels(layer)
        decoder.reach(TOKENS)
        nothing = call.input[:0]
        ours, _ = decoder.block(layer, call.input.clone(), nothing, layout, nothing, lambda: None, {})
        if not _is_close(ours, own.output(layer), own) and not _is_rounding(ours, original, layer, own):
            _require_close(ours, own.output(layer), f"its block {layer}", own)
    _require_close(decoder.logits(own.output(-1)), own.logits, "its head", own)


def _is_rounding(ours: torch.Tensor, original: torch.nn.Module, layer: int, own: OwnPass) -> bool:
    """Whether the model's own block is about as far from a more precise run of itself as ours is.

    Some blocks magnify rounding a thousand times, as Pythia's huge attention scores do, or Qwen2's large biases.
    """
    call = own.calls[layer]
    precise = torch.float32 if own.rounds_coarsely else torch.float64

    def widened(given: Any) -> Any:
        if isinstance(given, tuple):
            return tuple(map(widened, given))
        return given.to(precise) if isinstance(given, torch.Tensor) and given.is_floating_point() else given

    try:
        named = {name: widened(given) for name, given in call.named.items()}
        exact = stream_of(in_dtype(original, precise)(*widened(call.args), **named))[0]
    except _FAILURES:  # it has no such precision, or no room for it
        return False
    return _distance(ours, exact, own) <= _TIMES_ITS_OWN * _distance(own.output(layer), exact, own)


def _sharing_weights(block: torch.nn.Module) -> torch.nn.Module:
    """A copy that keeps the block's modules and settings as they are now, and takes no memory for weights."""
    tensors = {id(tensor): tensor for tensor in (*block.parameters(), *block.buffers())}
    return copy.deepcopy(block, tensors)


def _slides(call: BlockCall) -> bool:
    """Whether the block's mask is a sliding window."""
    given = (*call.args[1:], *call.named.values())
    mask = next((one for one in given if getattr(one, "shape", ())[2:] == (TOKENS, TOKENS)), None)
    back = torch.arange(TOKENS)[:, None] - torch.arange(TOKENS)
    for slides, visible in ((False, back >= 0), (True, (back >= 0) & (back < _WINDOW))):
        if mask is not None and bool(((mask.cpu() == 0) == visible).all()):
            return slides
    raise CannotShare("its attention is neither causal nor a causal sliding window")


def _distance(ours: torch.Tensor, expected: torch.Tensor, own: OwnPass) -> float:
    """As a share of a token's norm: the largest or, where rounding can send a token to another expert, the median."""
    errors = (ours - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-20)
    return float(errors.median() if own.rounds_coarsely else errors.max())


def _is_close(ours: torch.Tensor, expected: torch.Tensor, own: OwnPass) -> bool:
    return _distance(ours, expected, own) <= (_COARSE_ROUNDING if own.rounds_coarsely else _ROUNDING)


def _require_close(ours: torch.Tensor, expected: torch.Tensor, part: str, own: OwnPass) -> None:
    if not _is_close(ours, expected, own):
        error = _distance(ours, expected, own)
        raise CannotShare(f"{part} does something that we do not understand: our result is off by {error:.2g}")
