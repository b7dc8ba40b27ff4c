"""The reference's way to the sites inside a block. It watches which modules run, and on what.

All that it knows of any family is how that cuts a fused projection into queries, keys and values.
"""

from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch
from transformers.pytorch_utils import Conv1D

_ATTENTION_NAMES = ("attn", "attention")  # how the name of a block's child may end
_OTHER_MIXER_NAMES = ("linear_attn", "conv", "mamba")  # which stand in attention's place, and have no heads
_MLP_NAMES = ("mlp", "moe", "fc2", "feed_forward")


class Sublayer(NamedTuple):
    """The modules at the end of a block's attention, or of its MLP."""

    last_projection: torch.nn.Module | None  # whose input is `heads` or `neurons`; experts have none
    last_module: torch.nn.Module  # whose output is added to the stream: the sublayer, or a norm that follows it


class Columns(NamedTuple):
    """Where `q`, `k` or `v` is among a module's outputs."""

    module: torch.nn.Module
    columns: torch.Tensor  # [the site's width]


class Sublayers(NamedTuple):
    attention: Sublayer
    mlp: Sublayer
    qkv: dict[str, Columns]


class ModuleCall(NamedTuple):
    name: str  # within its block, as in `mlp.down_proj`
    module: torch.nn.Module
    args: tuple
    output: object


def main_output(output):
    return output[0] if isinstance(output, tuple) else output


def on_output(module, change):
    """Replaces the module's output with `change(output)`, until the returned handle is closed."""

    def hook(module, args, output):
        if isinstance(output, tuple):
            return (change(output[0]), *output[1:])
        return change(output)

    return module.register_forward_hook(hook)


def on_input(module, change):
    """Replaces the module's first argument with `change(argument)`, until the returned handle is closed."""

    def hook(module, args):
        return (change(args[0]), *args[1:])

    return module.register_forward_pre_hook(hook)


@torch.no_grad()
def find_block_modules(model, blocks):
    """Watches the model run on three tokens, and returns each block's `Sublayers`."""

    def record(calls, name, module, args, output):
        calls.append(ModuleCall(name, module, args, main_output(output)))

    calls_by_block = [[] for _ in blocks]
    with ExitStack() as hooks:
        for block, calls in zip(blocks, calls_by_block, strict=True):
            for name, module in block.named_modules():
                hooks.enter_context(module.register_forward_hook(partial(record, calls, name)))
        model(torch.tensor([[5, 6, 7]]), use_cache=False)
    config = model.config.get_text_config()
    return [Sublayers(_attention(calls), _mlp(calls), _qkv(calls, config)) for calls in calls_by_block]


def _attention(calls):
    for call in calls:
        if call.name in _OTHER_MIXER_NAMES:
            return Sublayer(None, call.module)
    return _sublayer(calls, _ATTENTION_NAMES)


def _mlp(calls):
    modules = {call.name: call.module for call in calls}
    if "experts" in modules:  # Gemma 4 has them beside its MLP, and norms the sum of the two
        return Sublayer(None, modules["post_feedforward_layernorm"])
    return _sublayer(calls, _MLP_NAMES)


def _qkv(calls, config):
    """Finds each site's columns, by cutting the columns' numbers as the model's own code cuts its outputs."""
    found = {}
    for call in calls:
        name = call.name.rpartition(".")[2]
        if name in ("q_proj", "k_proj", "v_proj"):
            found[name[0]] = Columns(call.module, torch.arange(call.output.shape[-1]))
        elif name in ("qkv_proj", "c_attn", "query_key_value"):
            parts = _cut_fused(torch.arange(call.output.shape[-1]), config)
            found = {site: Columns(call.module, part.flatten()) for site, part in zip("qkv", parts, strict=True)}
    if config.model_type.startswith(("qwen3_5", "qwen3_next")) and found:  # each query head is followed by its gate
        queries, _gates = found["q"].columns.view(config.num_attention_heads, -1).chunk(2, dim=1)
        found["q"] = Columns(found["q"].module, queries.flatten())
    return found


def _cut_fused(columns, config):
    heads = config.num_attention_heads
    head_width = config.hidden_size // heads
    if getattr(config, "new_decoder_architecture", False):  # Falcon's larger models
        grouped = columns.view(config.num_kv_heads, -1, head_width)
        return grouped[:, :-2], grouped[:, -2], grouped[:, -1]
    if config.model_type in ("gpt2", "phi3") or getattr(config, "multi_query", False):
        kv_width = (len(columns) - config.hidden_size) // 2
        return columns.split([config.hidden_size, kv_width, kv_width])
    return columns.view(heads, 3, head_width).unbind(1)


def _sublayer(calls, name_endings):
    """Finds the ends of the block's child of such a name, from the block's calls in the order that they ended."""
    children = [call for call in calls if "." not in call.name and not call.name.startswith("ln_")]  # as `ln_attn` does
    child = next(call for call in children if call.name.endswith(name_endings))

    last_projection = None
    for call in calls:
        is_within_child = call.name.split(".")[0] == child.name
        if is_within_child and isinstance(call.module, torch.nn.Linear | Conv1D):
            last_projection = call.module

    for call in calls:
        if "norm" in call.name and call.args and call.args[0] is child.output:
            return Sublayer(last_projection, call.module)
    return Sublayer(last_projection, child.module)


def hook_inside(hooks, block, sublayers, multiplier, edit):
    """Passes each site of a block but `resid_post` through `edit(site, tensor)`, until `hooks` is closed.

    The block multiplies each sublayer's output by `multiplier` as it adds it to the stream.
    """
    resid_pre = None

    def before_block(stream):
        nonlocal resid_pre
        resid_pre = edit("resid_pre", stream)
        return resid_pre.clone()

    def after_attention(output):
        # No module gives resid_mid, so its edit joins what attention adds. That has no meaning in a parallel block.
        attn_out = edit("attn_out", output * multiplier)
        resid_mid = resid_pre.view(attn_out.shape) + attn_out
        change = edit("resid_mid", resid_mid) - resid_mid
        return (attn_out + change) / multiplier

    def after_mlp(output):
        return edit("mlp_out", output * multiplier) / multiplier

    def after_projection(site, columns, output):
        edited = output.clone()
        edited[..., columns] = edit(site, output[..., columns].contiguous())
        return edited

    hooks.enter_context(on_input(block, before_block))
    for site, (module, columns) in sublayers.qkv.items():
        hooks.enter_context(on_output(module, partial(after_projection, site, columns)))
    if sublayers.attention.last_projection:
        hooks.enter_context(on_input(sublayers.attention.last_projection, partial(edit, "heads")))
    hooks.enter_context(on_output(sublayers.attention.last_module, after_attention))
    if sublayers.mlp.last_projection:
        hooks.enter_context(on_input(sublayers.mlp.last_projection, partial(edit, "neurons")))
    hooks.enter_context(on_output(sublayers.mlp.last_module, after_mlp))
