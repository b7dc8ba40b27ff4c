"""Takes a model apart only if, so taken, it gives what its own forward pass does on a short prompt.

The tests hold each family to the reference. This catches what they cannot: a checkpoint's unusual setting, or a change
in a later release of transformers.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from steerline_server.engines.planner.indices import NO_ENTRY
from steerline_server.engines.torch.attention.interface import Forest
from steerline_server.engines.torch.memory import is_out_of_memory
from steerline_server.engines.torch.models.architectures import CannotShare, Family, decoder_blocks
from steerline_server.engines.torch.models.float32_stream import in_dtype
from steerline_server.engines.torch.models.own_pass import FAILURES, TOKENS, BlockCall, OwnPass, own_pass, stream_of
from steerline_server.engines.torch.models.sites import ModelSites
from steerline_server.engines.torch.shared.decoder import Decoder

_WINDOW = 4  # a real sliding window is far longer than the prompt, so it is narrowed for the check
_ROUNDING, _COARSE_ROUNDING = 1e-4, 0.02  # differences that need no explanation, as shares of a state's norm
# How much further than the model's own block ours may lie from a more precise result. In half precision both round at
# the same places. In float32 the order of a sum matters: on Pythia-160m our kernels' error is about twice PyTorch's.
_TIMES_ITS_OWN, _COARSE_TIMES_ITS_OWN = 32, 4


@torch.inference_mode()
def checked_decoder(model: Any, family: Family, sites: ModelSites) -> tuple[Decoder, OwnPass]:
    """Uses the model up, even if it raises CannotShare."""
    config = model.config.get_text_config()
    window = getattr(config, "sliding_window", None)
    try:
        if window:
            config.sliding_window = _WINDOW
        own = own_pass(model)
        original_block = partial(_copy_of_block, model, copy.deepcopy(config))
        # Only eager attention is always given a mask. Its numbers are not used, since its scores can overflow float16.
        model.get_decoder().set_attn_implementation("eager")
        slides = [_slides(call) for call in own_pass(model).calls]
        decoder = Decoder(model, family, sites, [_WINDOW if one else None for one in slides])
        _compare(decoder, own, original_block)
    except FAILURES as error:
        if is_out_of_memory(error):
            raise
        raise CannotShare(f"its blocks do not run on our attention ({type(error).__name__}: {error})") from None
    decoder.windows = [window if one else None for one in slides]
    return decoder, own


def _compare(decoder: Decoder, own: OwnPass, original_block: Callable[[int], torch.nn.Module]) -> None:
    """Each part starts from the model's own input to it, so that rounding does not build up."""
    rows = np.arange(TOKENS)
    chain = Forest(
        subtree_end=np.full(TOKENS, TOKENS),
        parent=rows - 1,
        position=rows,
        prefix=np.full(TOKENS, NO_ENTRY),
        prefixes=[],
    )
    layout = decoder.attention.lay_out(chain, rows[:0], rows)
    _require_close(decoder.embed(own.tokens, layout.attending[0].position), own.calls[0].input, "its embedding", own)
    for layer, call in enumerate(own.calls):
        if layer:
            _require_close(own.output(layer - 1), call.input, f"the input of its block {layer}", own)
        original = original_block(layer)  # one at a time, or the weights would be held twice
        decoder.use_kernels(layer)
        decoder.extend_rotary_tables(TOKENS)
        nothing = call.input[:0]
        ours, _ = decoder.block(layer, call.input.clone(), nothing, layout, nothing, lambda: None, {})
        if not _is_close(ours, own.output(layer), own) and not _is_rounding(ours, original, layer, own):
            _require_close(ours, own.output(layer), f"its block {layer}", own)
    _require_close(decoder.logits(own.output(-1)), own.logits, "its head", own)
    _require_close(decoder.sampling_logits(own.output(-1)), own.logits, "its head", own)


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
    except FAILURES:  # it has no such precision, or no room for it
        return False
    times = _COARSE_TIMES_ITS_OWN if own.rounds_coarsely else _TIMES_ITS_OWN
    return _distance(ours, exact, own) <= times * _distance(own.output(layer), exact, own)


def _copy_of_block(model: Any, own_config: Any, layer: int) -> torch.nn.Module:
    """Returns a copy that shares the block's weights, and runs on the attention that `own_config` names."""
    block = decoder_blocks(model)[layer]
    substitutes = {id(tensor): tensor for tensor in (*block.parameters(), *block.buffers())}
    substitutes[id(model.config.get_text_config())] = own_config
    return copy.deepcopy(block, substitutes)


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
