"""The obvious thing: one prompt, transformers, a forward hook. It shares no code with the engines.

In the arithmetic, `h` is one token's state at a site, `v` is a steer's vector, and `u` is that vector at length 1.
"""

from contextlib import ExitStack
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
import transformers

from support.reference_sites import find_block_modules, hook_inside, on_output


class ReferencePass(NamedTuple):
    states: np.ndarray  # [layers, tokens, width], at the site that was asked for and after its steers
    logprobs: np.ndarray  # [tokens, vocabulary], of the token that follows each


class Reference:
    def __init__(self, name, dtype=torch.float32, **config_changes):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, attn_implementation="eager", **config_changes
        )
        self.layers = _blocks(self.model)
        self.acted = set()  # (position, the steer's number) for each time that a steer acted in the latest pass

    def encode(self, text, special=True):
        return self.tokenizer(text, add_special_tokens=special)["input_ids"]

    def run(self, ids, prompt_length, steers=(), vectors=None, site="resid_post", patch=None, layers=None):
        """Runs the model once on `ids`, of which the first `prompt_length` are the prompt, and returns the pass.

        `patch(layer, states)` may change the site's states [tokens, width] in place, after any steers.
        The states are those of `layers`, or else of every layer that has the site.
        """
        self.acted = set()
        states_by_layer = {}

        def edit(layer, hooked_site, tensor):
            edited = tensor.clone()
            states = edited.view(len(ids), -1)  # [tokens, width]
            for number, steer in enumerate(steers):
                if acts_at(steer, hooked_site, layer):
                    for position in chosen(steer, prompt_length, len(ids)):
                        if self._steer_in_place(states[position], steer, vectors, layer):
                            self.acted.add((position, number))
            if hooked_site == site:
                if patch:
                    patch(layer, states)
                states_by_layer[layer] = states.float().clone().numpy()
            return edited

        sites_in_use = {site, *map(site_of, steers)}
        multiplier = getattr(self.model.config, "residual_multiplier", 1)
        with ExitStack() as hooks, torch.no_grad():
            for layer, block in enumerate(self.layers):
                if sites_in_use != {"resid_post"}:
                    hook_inside(hooks, block, self._block_modules[layer], multiplier, partial(edit, layer))
                hooks.enter_context(on_output(block, partial(edit, layer, "resid_post")))
            logits = self.model(torch.tensor([ids]), use_cache=False).logits[0]
        states = np.stack([states_by_layer[layer] for layer in layers or states_by_layer])
        return ReferencePass(states, logits.float().log_softmax(-1).numpy())

    def logits(self, ids):
        """Returns the unsteered logits [tokens, vocabulary]."""
        with torch.no_grad():
            return self.model(torch.tensor([ids]), use_cache=False).logits[0].numpy()

    def states(self, prompt, steers=(), vectors=None, site="resid_post", layers=None):
        """Returns the site's states [layers, tokens, width], for a text or a list of ids."""
        ids = self.encode(prompt) if isinstance(prompt, str) else list(prompt)
        return self.run(ids, len(ids), steers, vectors, site, layers=layers).states

    def attention(self, prompt, steers=(), vectors=None):
        """Returns transformers' own weights [the layers that give any, heads, queries, keys]."""
        returned = []

        def ask(model, args, named):
            return args, named | {"output_attentions": True}

        def keep(model, args, output):
            tokens = output.logits.shape[1]  # MiniMax also returns the states of its recurrent layers
            returned[:] = [weights for weights in output.attentions if weights.shape[2:] == (tokens, tokens)]

        with self.model.register_forward_pre_hook(ask, with_kwargs=True), self.model.register_forward_hook(keep):
            self.states(prompt, steers, vectors)
        return torch.cat(returned).float().numpy()

    def split(self, prompt, choices):
        """Returns the ids that all choices follow, and each choice's ids. The prompt is a text or a list of ids."""
        if not isinstance(prompt, str):
            return list(prompt), [self.encode(choice, special=False) for choice in choices]
        context = self.encode(prompt)
        whole_texts = [self.encode(prompt + choice) for choice in choices]
        while any(ids[: len(context)] != context for ids in whole_texts):
            context.pop()  # a choice has merged with the prompt's last token
        return context, [ids[len(context) :] for ids in whole_texts]

    def logprobs(self, prompt, choices, steers=(), vectors=None):
        """Returns each choice's logprob [choices], which is the sum over its tokens."""
        context, endings = self.split(prompt, choices)
        passes = {}  # by their input, which choices that differ only in their last token share
        totals = []
        for ending in endings:
            ids = (*context, *ending[:-1])
            if ids not in passes:
                passes[ids] = self.run(list(ids), len(context), steers, vectors)
            predictions = passes[ids].logprobs[len(context) - 1 :]  # [the ending's tokens, vocabulary]
            totals.append(sum(predictions[index, token] for index, token in enumerate(ending)))
        return np.array(totals)

    def _steer_in_place(self, state, steer, vectors, layer):
        """Steers one token's state [width], or each head of it that the steer names. Returns whether any was."""
        acted = False
        for columns in self._columns(steer, layer, len(state)):
            h = state[columns].float()
            if is_open(steer.when, h, vectors, layer, columns):
                state[columns] = steered(h, steer, vectors, layer, columns)
                acted = True
        return acted

    def _columns(self, steer, layer, width):
        """Returns a slice for each head that the steer names, or else one for the whole state."""
        if not steer.heads:
            return [slice(None)]
        query_width = len(self._block_modules[layer].qkv["q"].columns) if steer.site in ("k", "v") else width
        head_width = query_width // self.model.config.get_text_config().num_attention_heads
        return [slice(head * head_width, (head + 1) * head_width) for head in steer.heads]

    @cached_property
    def _block_modules(self):
        return find_block_modules(self.model, self.layers)


def _blocks(model):
    """Returns the decoder's first list of modules that has one for each layer."""
    depth = model.config.get_text_config().num_hidden_layers
    modules = model.get_decoder().modules()
    return next(module for module in modules if isinstance(module, torch.nn.ModuleList) and len(module) == depth)


def site_of(steer):
    return steer.sae.site if steer.sae else steer.site


def acts_at(steer, site, layer):
    if site != site_of(steer):
        return False
    if steer.sae:
        return layer == steer.sae.layer
    return steer.layers == "all" or layer in steer.layers


def chosen(steer, prompt_length, length):
    """Returns the positions that a steer acts on, in a text of `length` tokens that starts with the prompt."""
    # A relative steer and a feature's clamp leave position 0 alone, unless their positions name it.
    spares_0 = steer.scale == "relative" or (steer.sae and steer.op == "clamp")
    picked = set()
    for part in steer.positions.split(","):
        positions = set(_positions_of(part, prompt_length, length))
        if spares_0 and not _names_its_first_position(part):
            positions.discard(0)
        picked |= positions
    return sorted(picked)


def _positions_of(part, prompt_length, length):
    prompt = range(prompt_length)
    if part == "all":
        return range(length)
    if part == "prompt":
        return prompt
    if part == "last":
        return prompt[-1:]
    if part == "answer":
        return range(prompt_length - 1, length)
    if ":" in part:
        bounds = [int(bound) if bound else None for bound in part.split(":")]
        return prompt[slice(*bounds)]
    return [prompt[int(part)]]


def _names_its_first_position(part):
    """Says whether a part that covers position 0 asks for it: `0`, `0:3` and `last` do; `all` and `:3` do not."""
    if ":" in part:
        return part.startswith("0:")
    return part not in ("all", "prompt")


def projection(h, v):
    return float(np.asarray(h) @ v / np.linalg.norm(v))


def is_open(gate, h, vectors, layer, columns):
    if gate is None:
        return True
    reading = projection(h, vectors[gate["vector"]][layer][columns])
    if "above" in gate:
        return reading > gate["above"]
    return reading < gate["below"]


def steered(h, steer, vectors, layer, columns):
    """Returns what a steer makes of `h`, which is those columns of one token's state."""
    vector_layer = layer if steer.from_layer is None else steer.from_layer

    def vector(name):
        return torch.tensor(vectors[name][vector_layer][columns])

    if steer.op == "zero":
        new = 0 * h
    elif steer.sae:
        new = _along_feature(h, steer)
    elif isinstance(steer.vector, tuple):
        span = torch.stack([vector(name) for name in steer.vector], 1).double()  # [width, vectors]
        within_span = span @ torch.linalg.pinv(span, rtol=1e-6) @ h.double()
        new = h - steer.alpha * within_span.float()
    else:
        new = _along_vector(h, steer, vector(steer.vector))

    if steer.keep_norm and new.any():
        return new * h.norm() / new.norm()
    return new


def _along_feature(h, steer):
    v = torch.tensor(steer.sae.weights["w_dec"][steer.feature])
    if steer.op != "clamp":
        return _along_vector(h, steer, v)
    features, scale = encoded(steer.sae, h.numpy())
    return h + float((steer.alpha - features[steer.feature]) * scale) * v


def _along_vector(h, steer, v):
    u = v / v.norm()
    if steer.scale == "relative":
        amount = steer.alpha * h.norm()
        addition = amount * u
    else:
        amount = steer.alpha
        addition = amount * v

    if steer.op == "add":
        return h + addition
    if steer.op == "replace":
        return addition
    if steer.op == "project_out":
        return h - steer.alpha * (h @ u) * u
    assert steer.op == "clamp"
    return h - (h @ u) * u + amount * u


def encoded(sae, h):
    """Returns one state's features, and the factor that undoes the SAE's normalisation of that state.

    tests/data/test_saes.py compares this with the libraries that write such SAEs.
    """
    weights = sae.weights
    x, scale = _normalised(h, sae.settings)
    before_threshold = (x - weights["b_in"]) @ weights["w_enc"] + weights["b_enc"]
    is_active = (before_threshold > 0) & (before_threshold > weights["threshold"])
    features = np.where(is_active, before_threshold, 0)

    k = sae.settings.k
    if k and sae.settings.groupmax:
        features = np.concatenate([_only_largest(group, 1) for group in np.split(features, k)])
    elif k:
        features = _only_largest(features, k)
    return features, scale


def _normalised(h, settings):
    """Returns the SAE's input, and the scale that was divided out of it."""
    if settings.center or settings.normalize == "layer_norm":
        h = h - h.mean()
    if settings.normalize == "layer_norm":
        scale = h.std(ddof=1)
        return h / (scale + 1e-5), scale
    if settings.normalize == "constant_norm_rescale":
        scale = np.linalg.norm(h) / np.sqrt(len(h))
        return h / scale, scale
    return h, 1.0


def _only_largest(values, count):
    """Returns the values with all but the `count` largest set to zero."""
    kept = values.copy()
    kept[np.argsort(-values)[count:]] = 0
    return kept


def kl(baseline, steered):
    """Returns KL(baseline || steered) from their logprobs, over the last axis."""
    baseline = baseline.astype(float)
    return (np.exp(baseline) * (baseline - steered)).sum(-1)


def assert_scores_equal(row, logprobs):
    """Compares one row of a score or sweep table, as a dict, with the choices' logprobs."""
    np.testing.assert_allclose(row["probs"], torch.tensor(logprobs).softmax(0), atol=1e-3, rtol=0)
    if row["logprobs"] is not None:
        np.testing.assert_allclose(row["logprobs"], logprobs, atol=1e-3, rtol=0)
        np.testing.assert_allclose(np.log(row["mass"]), np.logaddexp.reduce(logprobs), atol=1e-3, rtol=0)


def assert_states_equal(ours, expected):
    """Allows each state, along the last axis, an error of 0.0001 of its norm."""
    assert ours.shape == expected.shape
    errors = np.linalg.norm(ours - expected, axis=-1)
    assert (errors <= 1e-4 * np.linalg.norm(expected, axis=-1)).all()
