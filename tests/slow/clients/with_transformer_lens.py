"""Asks TransformerLens about GPT-2, and writes its answers to observed.npz. The one argument is the setup, as JSON."""

import json
import sys

import numpy as np
import pandas as pd
import torch
from transformer_lens import patching
from transformer_lens.model_bridge import TransformerBridge

setup = json.loads(sys.argv[1])
torch.set_grad_enabled(False)
model = TransformerBridge.boot_transformers(setup["model"], device="cpu", dtype=torch.float32)
# Its direct effects need the final norm folded into the unembedding. A head keeps its value's bias, as in Steerline.
model.enable_compatibility_mode(fold_value_biases=False)

prompts = model.to_tokens(setup["prompts"], prepend_bos=False)  # [pairs, tokens]
sources = model.to_tokens(setup["sources"], prepend_bos=False)
right, wrong = torch.tensor([[model.to_single_token(choice) for choice in pair] for pair in setup["choices"]]).T
pairs = torch.arange(len(prompts))
logits, cache = model.run_with_cache(sources)


def logit_difference(logits):
    return logits[pairs, -1, right] - logits[pairs, -1, wrong]


def direct_effects(parts):
    """Takes what some parts add to the last token's stream, and returns their effects as [pairs, parts]."""
    return cache.logit_attrs(parts, right, wrong, pos_slice=-1).T


def patched(site):
    """Returns the logit differences with each head of the setup's layers patched, as [pairs, layers x heads]."""
    points = [(layer, head) for layer in setup["patched_layers"] for head in range(model.cfg.n_heads)]
    index = pd.DataFrame(points, columns=["layer", "head"])
    setter = patching.layer_head_vector_patch_setter
    result = patching.generic_activation_patch(
        model, prompts, cache, logit_difference, setter, site, index_df=index, reduce="none"
    )
    return result.values.T


observed = {
    "patterns": cache.stack_activation("pattern"),  # [layers, pairs, heads, queries, keys]
    "logit_difference": logit_difference(logits),
    "resid_pre": direct_effects(cache["resid_pre", 0][None, :, -1]),
    "heads": direct_effects(cache.stack_head_results(pos_slice=-1)),
    "mlp_out": direct_effects(cache.decompose_resid(mode="mlp", incl_embeds=False, pos_slice=-1)),
    **{site: patched(site) for site in "qkv"},
}
np.savez("observed.npz", **{name: tensor.numpy() for name, tensor in observed.items()})
