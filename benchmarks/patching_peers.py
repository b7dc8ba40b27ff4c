"""Patching as people do it without Steerline.

A point of a grid is a layer and an index, which is a position or a head. Each peer returns logit differences
[points, pairs] as a `Timed`, whose seconds leave out the sources' pass.
"""

import time
from contextlib import ExitStack
from functools import partial

import torch

from timing import Timed


@torch.inference_mode()
def patch_by_hooks(hooks, prompts, sources, site, points, at_once):
    """Runs every pair at `at_once` points in one batch, with logits for the last token only."""
    model = hooks.model
    prompts = torch.tensor(prompts, device=model.device)  # [pairs, tokens]
    sources = torch.tensor(sources, device=model.device)
    pairs = len(prompts)
    source_states = {}  # by layer

    def keep(layer, states):
        source_states[layer] = states.clone()

    def patch(copy, layer, index, states):
        """Patches one of the batch's copies of the prompts."""
        states[copy * pairs : (copy + 1) * pairs, index] = source_states[layer][:, index]

    with ExitStack() as stack:
        for layer in range(len(hooks.blocks)):
            stack.enter_context(_attach(hooks, site, layer, partial(keep, layer)))
        hooks.decoder(sources, use_cache=False)

    differences = []
    began = time.perf_counter()
    for start in range(0, len(points), at_once):
        batch_points = points[start : start + at_once]
        with ExitStack() as stack:
            for copy, (layer, index) in enumerate(batch_points):
                stack.enter_context(_attach(hooks, site, layer, partial(patch, copy, layer, index)))
            batch = prompts.repeat(len(batch_points), 1)
            logits = model(batch, use_cache=False, logits_to_keep=1).logits[:, -1]
        differences.append(_difference(logits, hooks.choices).view(len(batch_points), pairs).cpu())
    return Timed(torch.cat(differences).numpy(), time.perf_counter() - began)


def _attach(hooks, site, layer, visit):
    """Has each pass call `visit` with a site's states, and returns the hook's handle.

    The states are [batch, tokens, hidden] or [batch, heads, tokens, head size]: a point's index is on the second axis.
    """
    block = hooks.blocks[layer]
    if site == "resid_post":
        return block.register_forward_hook(lambda module, args, output: visit(output))

    head_count = hooks.model.config.num_attention_heads

    def visit_heads(module, args):
        [joined_heads] = args
        visit(joined_heads.unflatten(2, (head_count, -1)).transpose(1, 2))

    projection = block.attn.c_proj if hasattr(block, "attn") else block.self_attn.o_proj  # GPT-2's, or Llama's
    return projection.register_forward_pre_hook(visit_heads)


class TransformerLens:
    """Patches with that library's `generic_activation_patch`. It needs an older transformers, so it is a `Remote`."""

    def __init__(self, model, dtype, device, choices):
        from transformer_lens.model_bridge import TransformerBridge

        from steerline_server.engines.torch.allocator import reuse_freed_memory

        reuse_freed_memory()
        self.model = TransformerBridge.boot_transformers(model, device=device, dtype=getattr(torch, dtype))
        self.choices = choices
        self.device = device
        self.patch(prompts=[[5, 6]], sources=[[6, 6]], site="resid_post", points=[(0, 0)])  # to warm up

    @torch.no_grad()
    def patch(self, prompts, sources, site, points):
        import pandas as pd
        from transformer_lens import patching

        prompts = torch.tensor(prompts, device=self.device)
        sources = torch.tensor(sources, device=self.device)
        _, source_cache = self.model.run_with_cache(sources)
        if site == "heads":
            setter = patching.layer_head_vector_patch_setter
            activation = "z"
            axis = "head"
        else:
            setter = patching.layer_pos_patch_setter
            activation = "resid_post"
            axis = "pos"
        began = time.perf_counter()
        differences = patching.generic_activation_patch(
            self.model,
            prompts,
            source_cache,
            lambda logits: _difference(logits[:, -1], self.choices),
            setter,
            activation,
            index_df=pd.DataFrame(points, columns=["layer", axis]),
            reduce="none",
        )
        return Timed(differences.values.cpu().numpy(), time.perf_counter() - began)


def _difference(logits, choices):
    """Returns the first choice's logit less the second's, for logits [batch, vocabulary]."""
    first, second = choices[:2]
    return logits[:, first].float() - logits[:, second].float()
