"""The obvious thing: one prompt, transformers, a forward hook. It shares no code with the engines."""

from contextlib import ExitStack

import numpy as np
import torch
import transformers


class Reference:
    def __init__(self, name, dtype=torch.float32):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, attn_implementation="eager")
        body = self.model.base_model
        self.body = getattr(body, "language_model", body)
        self.layers = self.body.h if hasattr(self.body, "h") else self.body.layers

    def encode(self, text, special=True):
        return self.tokenizer(text, add_special_tokens=special)["input_ids"]

    def run(self, ids, prompt_length, steers=(), vectors=None):
        """The states [layers, tokens, hidden] and logprobs [tokens, vocabulary]. Notes (position, steer) in `acted`."""
        states, self.acted = [], set()

        def hook(module, args, output):
            h = (output[0] if isinstance(output, tuple) else output).clone()
            layer = len(states)
            for steer in steers:
                if steer.layers == "all" or layer in steer.layers:
                    v = torch.tensor(vectors[steer.vector][layer if steer.from_layer is None else steer.from_layer])
                    for position in chosen(steer.positions, prompt_length, len(ids)):
                        if is_open(steer.when, h[0, position].float(), vectors, layer):
                            h[0, position] = steered(h[0, position].float(), v, steer)
                            self.acted.add((position, steers.index(steer)))
            states.append(h[0].float())
            return (h, *output[1:]) if isinstance(output, tuple) else h

        with ExitStack() as hooks, torch.no_grad():
            for layer in self.layers:
                hooks.enter_context(layer.register_forward_hook(hook))
            logits = self.model(torch.tensor([ids]), use_cache=False).logits[0]
        return torch.stack(states).numpy(), logits.float().log_softmax(-1).numpy()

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

    def states(self, prompt, steers=(), vectors=None):
        ids = self.encode(prompt) if isinstance(prompt, str) else list(prompt)
        return self.run(ids, len(ids), steers, vectors)[0]


def projection(h, v):
    return float(np.asarray(h) @ v / np.linalg.norm(v))


def is_open(when, h, vectors, layer):
    if when is None:
        return True
    reading = projection(h, vectors[when["vector"]][layer])
    return reading > when["above"] if "above" in when else reading < when["below"]


def chosen(positions, prompt_length, length):
    prompt, everything = list(range(prompt_length)), list(range(length))
    named = {"all": everything, "prompt": prompt, "last": prompt[-1:], "answer": everything[prompt_length - 1 :]}
    if positions in named:
        return named[positions]
    picked = set()
    for part in positions.split(","):
        bounds = [int(bound) if bound else None for bound in part.split(":")]
        picked.update(prompt[slice(*bounds)] if ":" in part else [prompt[bounds[0]]])
    return sorted(picked)


def steered(h, v, steer):
    u = v / v.norm()
    amount = steer.alpha * h.norm() if steer.scale == "relative" else steer.alpha
    if steer.op == "add":
        new = h + amount * (u if steer.scale == "relative" else v)
    elif steer.op == "project_out":
        new = h - steer.alpha * (h @ u) * u
    else:
        new = h - (h @ u) * u + amount * u
    return new * h.norm() / new.norm() if steer.keep_norm else new


def assert_scores_equal(row, logprobs):
    """`row` is one row of a score or sweep table, as a dict."""
    np.testing.assert_allclose(row["probs"], torch.tensor(logprobs).softmax(0), atol=1e-3, rtol=0)
    if row["logprobs"] is not None:
        np.testing.assert_allclose(row["logprobs"], logprobs, atol=1e-3, rtol=0)
        np.testing.assert_allclose(np.log(row["mass"]), np.logaddexp.reduce(logprobs), atol=1e-3, rtol=0)


def assert_states_equal(ours, expected):
    assert ours.shape == expected.shape
    assert (np.linalg.norm(ours - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max() <= 1e-4
