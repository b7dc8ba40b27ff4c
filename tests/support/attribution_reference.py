"""The reference for estimated patches and direct effects: one text, transformers, hooks and autograd."""

from contextlib import ExitStack
from functools import partial

import numpy as np
import torch

from support.reference import acts_at, chosen, is_open, site_of, steered
from support.reference_sites import find_block_modules, hook_inside, on_input, on_output

MIDPOINTS = [0.1, 0.3, 0.5, 0.7, 0.9]  # of the five steps from the prompt's embeddings to the source's


def measure_of(logprobs, values=None):
    """Takes the choices' logprobs as a tensor."""
    if values is not None:
        return logprobs.softmax(0) @ torch.tensor(values, dtype=logprobs.dtype)
    if len(logprobs) == 1:
        return logprobs[0]
    return logprobs[0] - logprobs[1:].logsumexp(0)


def logprob_of(logits, prompt_length, choice):
    """Takes the logits [tokens, vocabulary] of the prompt and all of the choice but its last token."""
    return logits[prompt_length - 1 :].log_softmax(-1)[range(len(choice)), list(choice)].sum()


def hooked_logits(reference, ids, edit):
    """Returns [tokens, vocabulary], with each site's states [tokens, width] replaced by `edit(layer, site, states)`."""

    def on_rows(layer, site, tensor):
        return edit(layer, site, tensor.reshape(len(ids), -1)).view(tensor.shape)

    multiplier = getattr(reference.model.config, "residual_multiplier", 1)
    sublayers = find_block_modules(reference.model, reference.layers)
    with ExitStack() as hooks:
        for layer, block in enumerate(reference.layers):
            hook_inside(hooks, block, sublayers[layer], multiplier, partial(on_rows, layer))
            hooks.enter_context(on_output(block, partial(on_rows, layer, "resid_post")))
        return reference.model(torch.tensor([ids]), use_cache=False).logits[0]


def estimated_changes(
    reference, prompt, source, choices, site, steers=(), vectors=None, integrated=False, places=None, layers=None
):
    """Returns (the source's state - the prompt's) * the log-odds' gradient, as [layers, the prompt's tokens, width].

    `places` maps positions of the prompt to those of the source, where they differ. `layers` default to all.
    """
    layers = layers or range(len(reference.layers))

    def run(ids, prompt_length, states, embeddings=None, probes=None):
        """Fills the dict `states` with the site's by layer, and the embeddings under "input"."""

        def edit(layer, hooked_site, rows):
            if (layer, hooked_site) == (0, "resid_pre"):
                states["input"] = rows.detach()
                if embeddings is not None:
                    rows = torch.cat([embeddings, rows[prompt_length:]])
            for steer in steers:
                if acts_at(steer, hooked_site, layer):
                    rows = _steered_rows(rows, steer, vectors, layer, prompt_length)
            if hooked_site != site or layer not in layers:
                return rows
            states[layer] = rows.detach()
            if probes is None:
                return rows
            return torch.cat([rows[:prompt_length] + probes[layers.index(layer)], rows[prompt_length:]])

        return hooked_logits(reference, ids, edit)

    own = {}
    other = {}
    run(prompt, len(prompt), own)
    run(source, len(source), other)
    taken = [(places or {}).get(position, min(position, len(source) - 1)) for position in range(len(prompt))]
    difference = torch.stack([other[layer][taken] - own[layer] for layer in layers])

    on_the_way = [torch.lerp(own["input"], other["input"], share) for share in MIDPOINTS] if integrated else [None]
    gradients = []
    for embeddings in on_the_way:
        probes = torch.zeros_like(difference, requires_grad=True)
        logprobs = []
        for choice in choices:
            logits = run([*prompt, *choice[:-1]], len(prompt), {}, embeddings, probes)
            logprobs.append(logprob_of(logits, len(prompt), choice))
        gradients += torch.autograd.grad(measure_of(torch.stack(logprobs)), probes)
    return (difference * torch.stack(gradients).mean(0)).numpy()


def _steered_rows(rows, steer, vectors, layer, prompt_length):
    assert not steer.heads or site_of(steer) == "heads"
    by_position = list(rows)
    for position in chosen(steer, prompt_length, len(rows)):
        h = by_position[position]
        if steer.sae and steer.op == "clamp":  # of an SAE with only a threshold
            weights = {name: torch.tensor(array) for name, array in steer.sae.weights.items()}
            features = (h - weights["b_in"]) @ weights["w_enc"] + weights["b_enc"]
            features = features * (features > weights["threshold"])
            by_position[position] = h + (steer.alpha - features[steer.feature]) * weights["w_dec"][steer.feature]
        elif is_open(steer.when, h.detach(), vectors, layer, slice(None)):
            by_position[position] = steered(h, steer, vectors, layer, slice(None))
    return torch.stack(by_position)


def written_by_heads(projection, heads, attn_out, head_count):
    """Returns what each head adds to the stream, [heads, tokens, hidden], and what the projection's bias does.

    Whatever follows the projection, a norm or a factor, is held at the ratio by which it changes each entry.
    """
    bias = projection.forward(torch.zeros_like(heads))
    ratio = attn_out / projection.forward(heads)
    head_of_column = torch.arange(heads.shape[1]) // (heads.shape[1] // head_count)
    parts = [projection.forward(heads * (head_of_column == head)) - bias for head in range(head_count)]
    return torch.stack(parts) * ratio, bias * ratio


@torch.no_grad()
def direct_effects(reference, prompt, choices):
    """Returns the parts' effects in the order of their table, and the whole. `choices` has a token for each."""
    model = reference.model
    config = model.config.get_text_config()
    states = {}

    def keep(layer, site, rows):
        states[layer, site] = rows[-1:]
        return rows

    hooked_logits(reference, prompt, keep)
    parts = [states[0, "resid_pre"]]
    biases = 0
    for layer, sublayers in enumerate(find_block_modules(model, reference.layers)):
        heads, attn_out = states[layer, "heads"], states[layer, "attn_out"]
        by_head, bias = written_by_heads(
            sublayers.attention.last_projection, heads, attn_out, config.num_attention_heads
        )
        parts += [*by_head, states[layer, "mlp_out"]]
        biases += bias
    parts = torch.cat([*parts, biases])
    final = states[len(reference.layers) - 1, "resid_post"]

    norm = _final_norm(reference)
    if "RMS" not in type(norm).__name__:
        parts = parts - parts.mean(1, keepdim=True)
        final = final - final.mean()
    shift = norm(torch.zeros_like(final))
    normed = torch.cat([shift, norm(final), shift + parts * (norm(final) - shift) / final])

    # The model's own head then reads each of those as if it were a token's normed state.
    cap = getattr(config, "final_logit_softcapping", None)
    with on_output(norm, lambda _: normed[None]):
        logits = model(torch.zeros(1, len(normed), dtype=torch.long), use_cache=False).logits[0, :, list(choices)]
    if cap:
        logits = (logits.double() / cap).atanh() * cap
    constant, whole, *with_constant = (logits[:, 0] - logits[:, 1:].mean(1)).tolist()
    effects = np.array(with_constant) - constant
    effects[-1] += constant
    return effects, whole


def _final_norm(reference):
    """Returns the last norm that runs."""
    ran = []
    with ExitStack() as hooks:
        for module in reference.model.get_decoder().modules():
            if "Norm" in type(module).__name__:
                hooks.enter_context(on_input(module, lambda states, module=module: ran.append(module) or states))
        reference.logits([5])
    return ran[-1]
