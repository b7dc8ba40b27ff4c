"""The reference's way to the sites inside a block. It knows no family: it watches which modules run, and on what."""

from contextlib import ExitStack
from functools import partial

import torch
from transformers.pytorch_utils import Conv1D


def first(output):
    return output[0] if isinstance(output, tuple) else output


def on_output(module, change):
    def hook(module, args, output):
        changed = change(first(output))
        return (changed, *output[1:]) if isinstance(output, tuple) else changed

    return module.register_forward_hook(hook)


def on_input(module, change):
    return module.register_forward_pre_hook(lambda module, args: (change(args[0]), *args[1:]))


@torch.no_grad()
def trace(model, blocks):
    """For each block: attention's last projection and last module, and the MLP's. A norm after either counts."""
    calls = [[] for _ in blocks]
    with ExitStack() as hooks:
        for block, own in zip(blocks, calls, strict=True):
            for name, module in block.named_modules():
                note = partial(
                    lambda to, name, module, args, out: to.append((name, module, args, first(out))), own, name
                )
                hooks.enter_context(module.register_forward_hook(note))
        model(torch.tensor([[5, 6, 7]]), use_cache=False)
    return [(*_ends(own, ("attn", "attention")), *_ends(own, ("mlp", "moe", "fc2", "feed_forward"))) for own in calls]


def _ends(calls, endings):
    name, module, _, output = next(call for call in calls if "." not in call[0] and call[0].endswith(endings))
    linears = [one for its, one, *_ in calls if its.split(".")[0] == name and isinstance(one, torch.nn.Linear | Conv1D)]
    norms = [one for its, one, args, _ in calls if "norm" in its and args and args[0] is output]
    return linears[-1] if linears else None, norms[0] if norms else module


def hook_inside(hooks, block, modules, multiplier, edit):
    """resid_mid is edited by what attention adds, which means something only where the block is not parallel."""
    out_projection, attention, down_projection, mlp = modules
    stream = []

    def before(h):
        stream[:] = [edit(at="resid_pre", given=h).clone()]
        return stream[0].clone()

    def after_attention(output):
        added = edit(at="attn_out", given=output * multiplier)
        mid = stream[0].view(added.shape) + added
        return (added + (edit(at="resid_mid", given=mid) - mid)) / multiplier

    hooks.enter_context(on_input(block, before))
    hooks.enter_context(on_input(out_projection, lambda h: edit(at="heads", given=h)))
    hooks.enter_context(on_output(attention, after_attention))
    if down_projection:
        hooks.enter_context(on_input(down_projection, lambda h: edit(at="neurons", given=h)))
    hooks.enter_context(on_output(mlp, lambda output: edit(at="mlp_out", given=output * multiplier) / multiplier))
