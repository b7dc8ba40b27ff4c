"""The reference for gradients: one text, transformers, a forward hook and autograd, in float32."""

from contextlib import ExitStack
from functools import partial

import torch


def reply_logprob(reference, tokens, reply, steered, vectors):
    """Returns the mean logprob of the tokens at the positions `reply`, as a tensor with a graph.

    `vectors` maps each layer to a tensor, which is added to that block's output at the positions `steered`.
    """
    is_steered = torch.zeros(len(tokens), 1)
    is_steered[list(steered)] = 1

    def add(vector, module, args, output):
        if isinstance(output, torch.Tensor):
            return output + is_steered * vector
        return (output[0] + is_steered * vector, *output[1:])

    with ExitStack() as hooks, torch.enable_grad():
        for layer, vector in vectors.items():
            hooks.enter_context(reference.layers[layer].register_forward_hook(partial(add, vector)))
        logprobs = reference.model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(-1)
        return torch.stack([logprobs[position - 1, tokens[position]] for position in reply]).mean()


def logprob_and_gradient(reference, text, rows):
    """Returns what a `SteeredText` should give under `rows`, [its layers, hidden]."""
    vectors = torch.tensor(rows, requires_grad=True)
    by_layer = dict(zip(text.layers, vectors, strict=True))
    logprob = reply_logprob(reference, text.tokens, text.reply, text.steered, by_layer)
    [gradient] = torch.autograd.grad(logprob, vectors)
    return logprob.item(), gradient.numpy()
