"""Takes a model apart only if, so taken, it gives what its own forward pass does on a short prompt.

The tests hold each family to the reference. This catches what they cannot: a checkpoint's unusual setting, or a change
in a later release of transformers.

`own` is the record of that pass. Our embedding, each block on our attention and kernels, and our head each start from
the model's own input to that part, so that rounding does not build up, and must end close to its own output.
"""

import copy
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedModel

from steerline_server.engines.planner.indices import NO_ENTRY
from steerline_server.engines.torch.attention.interface import Forest, LayerLayout
from steerline_server.engines.torch.memory import is_out_of_memory
from steerline_server.engines.torch.models.architectures import CannotShare, Family, decoder_blocks
from steerline_server.engines.torch.models.float32_stream import in_dtype
from steerline_server.engines.torch.models.own_pass import FAILURES, TOKENS, BlockCall, OwnPass, own_pass, stream_of
from steerline_server.engines.torch.models.sites import ModelSites
from steerline_server.engines.torch.shared.decoder import Decoder

_WINDOW = 4  # a real sliding window is far longer than the prompt, so it is narrowed to this for the check
# Differences that need no explanation, as shares of a state's norm. "Coarse" is for half precision or quantisation.
_ROUNDING = 1e-4
_COARSE_ROUNDING = 0.02
# How many times further than the model's own block ours may lie from a more precise result. In half precision both
# round at the same places. In float32 the order of a sum matters: on Pythia-160m our error is about twice PyTorch's.
_TIMES_ITS_OWN = 32
_COARSE_TIMES_ITS_OWN = 4


@torch.no_grad()  # and not inference mode, whose tensors a backward pass cannot use: this makes the fused weights
def checked_decoder(model: PreTrainedModel, family: Family, sites: ModelSites) -> tuple[Decoder, OwnPass]:
    """Returns the model as a Decoder on our kernels, with the pass that it was checked against; or raises CannotShare.

    Either way the model is changed, and its own forward pass no longer works.
    """
    config = model.config.get_text_config()
    real_window = getattr(config, "sliding_window", None)
    try:
        if real_window:
            config.sliding_window = _WINDOW
        own = own_pass(model)
        # The configuration names the attention function, and is about to change. This copy keeps the model's own.
        original_block = partial(_copy_of_block, model, copy.deepcopy(config))
        sliding = _sliding_layers(model)
        decoder = Decoder(model, family, sites, [_WINDOW if slides else None for slides in sliding])
        _compare(decoder, own, original_block)
    except FAILURES as error:
        if is_out_of_memory(error):
            raise
        raise CannotShare(f"its blocks do not run on our attention ({type(error).__name__}: {error})") from None
    decoder.windows = [real_window if slides else None for slides in sliding]
    return decoder, own


def _sliding_layers(model: PreTrainedModel) -> list[bool]:
    """Says for each layer whether it has a sliding window, from the mask that the model gives its block."""
    # Only eager attention is always given a mask. Its numbers are not used, since its scores can overflow float16.
    model.get_decoder().set_attn_implementation("eager")
    return [_slides(call) for call in own_pass(model).calls]


def _slides(call: BlockCall) -> bool:
    """Says whether the block's mask is a sliding window rather than plainly causal. Refuses any other mask."""
    visible = _visible_under_mask(call)
    distance = torch.arange(TOKENS)[:, None] - torch.arange(TOKENS)  # [queries, keys]: how far back the key lies
    causal = distance >= 0
    windowed = causal & (distance < _WINDOW)
    if visible is not None and (visible == causal).all():
        return False
    if visible is not None and (visible == windowed).all():
        return True
    raise CannotShare("its attention is neither causal nor a causal sliding window")


def _visible_under_mask(call: BlockCall) -> torch.Tensor | None:
    """Finds the mask among the block's arguments by its shape, [1, 1 or heads, queries, keys]. It adds 0 where seen."""
    for argument in (*call.other_args, *call.named.values()):
        if isinstance(argument, torch.Tensor) and argument.shape[2:] == (TOKENS, TOKENS):
            return argument.cpu() == 0
    return None


def _compare(decoder: Decoder, own: OwnPass, original_block: Callable[[int], torch.nn.Module]) -> None:
    """Raises CannotShare at the first part that differs. Each block is put on our kernels just before its turn."""
    layout = _layout_of_the_prompt(decoder)
    positions = torch.arange(TOKENS, device=decoder.device)
    _require_close(decoder.embed(own.tokens, positions), own.calls[0].input, "its embedding", own)
    for layer, call in enumerate(own.calls):
        if layer > 0:  # we do nothing between two blocks, so the model must do nothing either
            _require_close(own.outputs[layer - 1], call.input, f"the input of its block {layer}", own)
        # The copy keeps the weights that `use_kernels` replaces. It is made block by block, or all would be held twice.
        original = original_block(layer)
        decoder.use_kernels(layer)
        decoder.extend_rotary_tables(TOKENS)  # anew, since `use_kernels` discards them
        _require_same_block(decoder, layer, layout, original, own)
        if decoder.use_whole_block(layer):  # which is a second way through it
            _require_same_block(decoder, layer, layout, original, own)
    last_states = own.outputs[-1]
    _require_close(decoder.logits(last_states), own.logits, "its head", own)
    _require_close(decoder.sampling_logits(last_states), own.logits, "its head", own)


def _require_same_block(
    decoder: Decoder, layer: int, layout: LayerLayout, original: torch.nn.Module, own: OwnPass
) -> None:
    states = own.calls[layer].input.clone()
    empty = states[:0]
    ours = decoder.block(layer, states, empty, layout, pool=empty, pause=lambda: None, site_hooks={}).states
    expected = own.outputs[layer]
    if not _is_close(ours, expected, own) and not _is_rounding(ours, original, layer, own):
        raise _not_understood(ours, expected, f"its block {layer}", own)


def _layout_of_the_prompt(decoder: Decoder) -> LayerLayout:
    """Lays the prompt out as one chain of attending rows, with no cached prefix."""
    rows = np.arange(TOKENS)
    chain = Forest(
        subtree_end=np.full(TOKENS, TOKENS),
        parent=rows - 1,  # which for the first is -1, or NO_ROW
        position=rows,
        prefix=np.full(TOKENS, NO_ENTRY),
        prefixes=[],
    )
    return decoder.attention.lay_out(chain, kv_only=rows[:0], attending=rows)


def _is_rounding(ours: torch.Tensor, original: torch.nn.Module, layer: int, own: OwnPass) -> bool:
    """Says whether the model's own block is about as far from a more precise run of itself as ours is.

    Some blocks magnify rounding a thousand times, as Pythia's huge attention scores do, or Qwen2's large biases.
    """
    call = own.calls[layer]
    dtype = torch.float32 if own.rounds_coarsely else torch.float64
    try:
        args = [_widened(argument, dtype) for argument in (call.stream, *call.other_args)]
        named = {name: _widened(argument, dtype) for name, argument in call.named.items()}
        precise_block = in_dtype(original, dtype)
        precise = stream_of(precise_block(*args, **named))[0]  # [tokens, hidden]
    except FAILURES:  # the block cannot run in that dtype, or there is no room for it
        return False
    times = _COARSE_TIMES_ITS_OWN if own.rounds_coarsely else _TIMES_ITS_OWN
    return _distance(ours, precise, own) <= times * _distance(own.outputs[layer], precise, own)


def _widened(argument: object, dtype: torch.dtype) -> object:
    """Returns a block's argument with its floats in `dtype`. It may be a tuple, as the rotary embedding's is."""
    if isinstance(argument, tuple):
        return tuple(_widened(element, dtype) for element in argument)
    if isinstance(argument, torch.Tensor) and argument.is_floating_point():
        return argument.to(dtype)
    return argument


def _copy_of_block(model: PreTrainedModel, own_config: PreTrainedConfig, layer: int) -> torch.nn.Module:
    """Returns a copy that shares the block's weights, and runs on the attention that `own_config` names."""
    block = decoder_blocks(model)[layer]
    # In place of an object whose id is in this table, `deepcopy` puts the table's entry.
    substitutes: dict[int, object] = {id(tensor): tensor for tensor in (*block.parameters(), *block.buffers())}
    substitutes[id(model.config.get_text_config())] = own_config
    return copy.deepcopy(block, substitutes)


def _distance(ours: torch.Tensor, expected: torch.Tensor, own: OwnPass) -> float:
    """Returns how far a token's result is off, as a share of its norm. Both arguments are [tokens, width].

    It takes the worst token. But coarse rounding can send a token to another expert, so then it takes the median one.
    """
    errors = (ours - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-20)  # which is never 0 / 0
    return float(errors.median() if own.rounds_coarsely else errors.max())


def _is_close(ours: torch.Tensor, expected: torch.Tensor, own: OwnPass) -> bool:
    allowed = _COARSE_ROUNDING if own.rounds_coarsely else _ROUNDING
    return _distance(ours, expected, own) <= allowed


def _require_close(ours: torch.Tensor, expected: torch.Tensor, part: str, own: OwnPass) -> None:
    if not _is_close(ours, expected, own):
        raise _not_understood(ours, expected, part, own)


def _not_understood(ours: torch.Tensor, expected: torch.Tensor, part: str, own: OwnPass) -> CannotShare:
    error = _distance(ours, expected, own)
    return CannotShare(f"{part} does something that we do not understand: our result is off by {error:.2g}")
