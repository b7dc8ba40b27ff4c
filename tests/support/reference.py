"""The obvious thing: one prompt, transformers, a forward hook. It shares no code with the engines."""

from contextlib import ExitStack
from functools import cached_property, partial

import numpy as np
import torch
import transformers

from support.reference_sites import hook_inside, on_output, trace


class Reference:
    def __init__(self, name, dtype=torch.float32, **changes):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, attn_implementation="eager", **changes
        )
        depth = self.model.config.get_text_config().num_hidden_layers
        lists = (one for one in self.model.get_decoder().modules() if isinstance(one, torch.nn.ModuleList))
        self.layers = next(one for one in lists if len(one) == depth)

    def encode(self, text, special=True):
        return self.tokenizer(text, add_special_tokens=special)["input_ids"]

    def run(self, ids, prompt_length, steers=(), vectors=None, site="resid_post", patch=None):
        """The site's states [layers, tokens, width] and logprobs [tokens, vocabulary].

        Notes (position, steer) in `acted`. `patch(layer, states)` may change the site's states, after any steers.
        """
        states, self.acted = [], set()

        def edit(at, layer, given):
            h = given.clone()
            rows = h.view(len(ids), -1)
            for number, steer in enumerate(steers):
                own_site, layers = (steer.sae.site, [steer.sae.layer]) if steer.sae else (steer.site, steer.layers)
                if own_site == at and (layers == "all" or layer in layers):
                    for position in chosen(steer, prompt_length, len(ids)):
                        for part in self._parts(steer, rows.shape[1]):
                            if is_open(steer.when, rows[position, part].float(), vectors, layer, part):
                                rows[position, part] = steered(
                                    rows[position, part].float(), steer, vectors, layer, part
                                )
                                self.acted.add((position, number))
            if at == site:
                if patch:
                    patch(layer, rows)
                states.append(rows.float().clone())
            return h

        inner = {site, *(steer.sae.site if steer.sae else steer.site for steer in steers)} - {"resid_post"}
        with ExitStack() as hooks, torch.no_grad():
            for layer, block in enumerate(self.layers):
                if inner:
                    hook_inside(hooks, block, self._inside[layer], self._multiplier, partial(edit, layer=layer))
                hooks.enter_context(on_output(block, partial(edit, "resid_post", layer)))
            logits = self.model(torch.tensor([ids]), use_cache=False).logits[0]
        return torch.stack(states).numpy(), logits.float().log_softmax(-1).numpy()

    def logits(self, ids):
        with torch.no_grad():
            return self.model(torch.tensor([ids]), use_cache=False).logits[0].numpy()

    def _parts(self, steer, width):
        size = width // self.model.config.get_text_config().num_attention_heads if steer.heads else 0
        return [slice(head * size, (head + 1) * size) for head in steer.heads] or [slice(None)]

    @cached_property
    def _inside(self):
        return trace(self.model, self.layers)

    @property
    def _multiplier(self):
        return getattr(self.model.config, "residual_multiplier", 1)

    def split(self, prompt, choices):
        """The context and the choices' tokens, for a text or a list of ids."""
        if not isinstance(prompt, str):
            return list(prompt), [self.encode(choice, special=False) for choice in choices]
        context, joined = self.encode(prompt), [self.encode(prompt + choice) for choice in choices]
        while any(ids[: len(context)] != context for ids in joined):
            context.pop()
        return context, [ids[len(context) :] for ids in joined]

    def logprobs(self, prompt, choices, steers=(), vectors=None):
        context, endings = self.split(prompt, choices)
        runs = {tuple(e[:-1]): None for e in endings}
        runs = {start: self.run([*context, *start], len(context), steers, vectors)[1] for start in runs}
        return np.array(
            [sum(runs[tuple(e[:-1])][len(context) - 1 + i, token] for i, token in enumerate(e)) for e in endings]
        )

    def states(self, prompt, steers=(), vectors=None, site="resid_post"):
        ids = self.encode(prompt) if isinstance(prompt, str) else list(prompt)
        return self.run(ids, len(ids), steers, vectors, site)[0]


def projection(h, v):
    return float(np.asarray(h) @ v / np.linalg.norm(v))


def is_open(when, h, vectors, layer, part):
    if when is None:
        return True
    reading = projection(h, vectors[when["vector"]][layer][part])
    return reading > when["above"] if "above" in when else reading < when["below"]


def chosen(steer, prompt_length, length):
    prompt, everything = list(range(prompt_length)), list(range(length))
    named = {"all": everything, "prompt": prompt, "last": prompt[-1:], "answer": everything[prompt_length - 1 :]}
    picked = set()
    for part in steer.positions.split(","):
        if part in named:
            own, names_0 = named[part], part in ("last", "answer")
        else:
            bounds = [int(bound) if bound else None for bound in part.split(":")]
            own = prompt[slice(*bounds)] if ":" in part else [prompt[bounds[0]]]
            names_0 = ":" not in part or bounds[0] == 0
        spares_0 = steer.scale == "relative" or (steer.sae and steer.op == "clamp")
        picked.update(at for at in own if at or names_0 or not spares_0)
    return sorted(picked)


def steered(h, steer, vectors, layer, part):
    def row(name):
        return torch.tensor(vectors[name][layer if steer.from_layer is None else steer.from_layer][part])

    if steer.op == "zero":
        return 0 * h
    v = torch.tensor(steer.sae.weights["w_dec"][steer.feature]) if steer.sae else None
    if steer.sae and steer.op == "clamp":
        features, scale = encoded(steer.sae, h.numpy())
        new = h + float((steer.alpha - features[steer.feature]) * scale) * v
    elif isinstance(steer.vector, tuple):
        span = torch.stack([row(name) for name in steer.vector], 1).double()
        new = h - steer.alpha * (span @ torch.linalg.pinv(span, rtol=1e-6) @ h.double()).float()
    else:
        v = row(steer.vector) if v is None else v
        u = v / v.norm()
        amount = steer.alpha * h.norm() if steer.scale == "relative" else steer.alpha
        if steer.op in ("add", "replace"):
            new = h * (steer.op == "add") + amount * (u if steer.scale == "relative" else v)
        elif steer.op == "project_out":
            new = h - steer.alpha * (h @ u) * u
        else:
            new = h - (h @ u) * u + amount * u
    return new * h.norm() / new.norm() if steer.keep_norm and new.any() else new


def encoded(sae, h):
    """One state's features, and the factor that undoes its normalisation. tests/data/test_saes.py holds this to the
    libraries' own."""
    weights, settings, scale = sae.weights, sae.settings, 1.0
    x = h - h.mean() if settings.center or settings.normalize == "layer_norm" else h
    if settings.normalize == "layer_norm":
        x, scale = x / (x.std(ddof=1) + 1e-5), x.std(ddof=1)
    elif settings.normalize == "constant_norm_rescale":
        x = x / (scale := np.linalg.norm(x) / np.sqrt(len(x)))
    p = (x - weights["b_in"]) @ weights["w_enc"] + weights["b_enc"]
    features = np.where((p > 0) & (p > weights["threshold"]), p, 0)
    if settings.k:
        groups = features.reshape(settings.k if settings.groupmax else 1, -1)
        np.put_along_axis(groups, np.argsort(-groups)[:, 1 if settings.groupmax else settings.k :], 0, axis=1)
    return features, scale


def kl(baseline, steered):
    """From logprobs, over their last axis."""
    return (np.exp(baseline.astype(float)) * (baseline.astype(float) - steered)).sum(-1)


def assert_scores_equal(row, logprobs):
    """`row` is one row of a score or sweep table, as a dict."""
    np.testing.assert_allclose(row["probs"], torch.tensor(logprobs).softmax(0), atol=1e-3, rtol=0)
    if row["logprobs"] is not None:
        np.testing.assert_allclose(row["logprobs"], logprobs, atol=1e-3, rtol=0)
        np.testing.assert_allclose(np.log(row["mass"]), np.logaddexp.reduce(logprobs), atol=1e-3, rtol=0)


def assert_states_equal(ours, expected):
    assert ours.shape == expected.shape
    assert (np.linalg.norm(ours - expected, axis=-1) <= 1e-4 * np.linalg.norm(expected, axis=-1)).all()
