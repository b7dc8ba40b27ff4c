"""Attribution by gradients as people do it without Steerline, on GPT-2. Each takes a list of `indirect_objects.Pair`.

The measure is the first choice's logit less the second's. The weights are frozen, and only those two logits of the
last token are computed.
"""

from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

_STEPS = 5  # between the two texts' embeddings
_PAIRS_AT_ONCE = 25


class Batch(NamedTuple):
    """Pairs of one length, as token ids."""

    prompts: torch.Tensor  # [pairs, tokens]
    sources: torch.Tensor
    choices: torch.Tensor  # [pairs, 2]

    @classmethod
    def of(cls, pairs, tokenizer, device):
        def ids(texts):
            return torch.tensor(tokenizer(texts, add_special_tokens=False)["input_ids"], device=device)

        choices = ids([choice for pair in pairs for choice in pair.choices]).view(len(pairs), 2)
        return cls(ids([pair.prompt for pair in pairs]), ids([pair.source for pair in pairs]), choices)


def _logit_difference(normed_states, unembedding, choices):
    """Takes the last token's states [pairs, hidden] and the weights [vocabulary, hidden]. Returns [pairs]."""
    logits = torch.einsum("bd,bcd->bc", normed_states, unembedding[choices]).float()
    return logits[:, 0] - logits[:, 1]


def estimate_by_hooks(hooks, pairs):
    """Returns what patching each head at each position would change, as [pairs, layers, heads, positions]."""
    model = hooks.model.requires_grad_(False)
    batch = Batch.of(pairs, hooks.tokenizer, model.device)

    def run(ids):
        """Returns the final states, and each layer's heads as [pairs, tokens, heads x head size]."""
        heads = []

        def keep(module, args):
            [joined_heads] = args
            if torch.is_grad_enabled() and not heads:  # the graph starts at the first layer's heads
                joined_heads.requires_grad_()
            heads.append(joined_heads)

        with ExitStack() as stack:
            for block in hooks.blocks:
                stack.enter_context(block.attn.c_proj.register_forward_pre_hook(keep))
            return hooks.decoder(ids, use_cache=False).last_hidden_state, heads

    with torch.no_grad():
        _, source_heads = run(batch.sources)
    states, prompt_heads = run(batch.prompts)
    measure = _logit_difference(states[:, -1], model.lm_head.weight, batch.choices)
    gradients = torch.autograd.grad(measure.sum(), prompt_heads)
    with torch.no_grad():
        changes = (torch.stack(source_heads) - torch.stack(prompt_heads)).float() * torch.stack(gradients)
        by_head = changes.unflatten(-1, (model.config.num_attention_heads, -1)).sum(
            -1
        )  # [layers, pairs, tokens, heads]
    return by_head.permute(1, 0, 3, 2).cpu().numpy()


class _Output(NamedTuple):
    """A hook at which nodes write to the stream."""

    hook: str
    nodes: slice  # their places among all that write


class _Input(NamedTuple):
    """A hook at which nodes read the stream."""

    hook: str
    nodes: slice  # their places among all that read
    writers: int  # how many nodes have written before it


class EdgeAttribution:
    """EAP-IG (Hanna et al. 2024) on TransformerLens's hooks. That needs an older transformers, so it is a `Remote`.

    One tensor holds a difference in every node's output, as [pairs, tokens, nodes, hidden]. A hook at each input
    multiplies it by the gradient there to score the edges, or by a circuit's mask to patch them.
    """

    def __init__(self, model, dtype, device, warm_up_pairs):
        from transformer_lens.model_bridge import TransformerBridge

        from steerline_server.engines.torch.allocator import reuse_freed_memory

        reuse_freed_memory()
        self.model = TransformerBridge.boot_transformers(model, device=device, dtype=getattr(torch, dtype))
        self.model.requires_grad_(False)
        self.model.set_use_attn_result(True)
        self.model.set_use_split_qkv_input(True)
        self.model.set_use_hook_mlp_in(True)
        self.device = device
        self._name_nodes()
        self.circuit(warm_up_pairs, [1])

    def _name_nodes(self):
        self.writers = []  # each node's name
        self.readers = []  # each node's name, with its input
        self.outputs = []
        self.inputs = []

        def add_output(hook, names):
            self.outputs.append(_Output(hook, slice(len(self.writers), len(self.writers) + len(names))))
            self.writers += names

        def add_input(hook, names, letter=None):
            nodes = slice(len(self.readers), len(self.readers) + len(names))
            self.inputs.append(_Input(hook, nodes, len(self.writers)))
            self.readers += [(name, letter) for name in names]

        add_output("blocks.0.hook_in", ["input"])
        for layer in range(self.model.cfg.n_layers):
            heads = [f"a{layer}.h{head}" for head in range(self.model.cfg.n_heads)]
            for letter in "qkv":
                add_input(f"blocks.{layer}.attn.hook_{letter}_input", heads, letter)
            add_output(f"blocks.{layer}.attn.hook_result", heads)
            add_input(f"blocks.{layer}.hook_mlp_in", [f"m{layer}"])
            add_output(f"blocks.{layer}.mlp.hook_out", [f"m{layer}"])
        add_input(f"blocks.{layer}.hook_out", ["logits"])

        self.is_edge = torch.zeros(len(self.writers), len(self.readers), dtype=torch.bool, device=self.device)
        for read in self.inputs:
            self.is_edge[: read.writers, read.nodes] = True

    def circuit(self, pairs, sizes):
        """Returns each edge's score by (source, target, input), and the faithfulness at each size."""
        batches = self._batches(pairs)
        scores = sum(self._scores(batch) for batch in batches) / len(pairs)  # [writers, readers]

        order = scores.abs().masked_fill(~self.is_edge, -1).flatten().argsort(descending=True)
        ranks = order.argsort().view(scores.shape)
        circuits = [ranks < size for size in sizes]
        measures = torch.cat([self._measures(batch, circuits) for batch in batches], 1)
        prompt, source, *in_circuits = measures
        gap = source - prompt
        faithfulness = [((measure - prompt) * gap.sign()).sum() / gap.abs().sum() for measure in in_circuits]

        edges = [(self.writers[writer], *self.readers[reader]) for writer, reader in self.is_edge.nonzero().tolist()]
        by_edge = dict(zip(edges, scores[self.is_edge].tolist(), strict=True))
        return by_edge, np.array([share.item() for share in faithfulness])

    def _batches(self, pairs):
        """Groups the pairs by length, so that none is padded."""
        by_length = defaultdict(list)
        for pair in pairs:
            by_length[len(self.model.tokenizer(pair.prompt)["input_ids"])].append(pair)
        return [
            Batch.of(group[start : start + _PAIRS_AT_ONCE], self.model.tokenizer, self.device)
            for group in by_length.values()
            for start in range(0, len(group), _PAIRS_AT_ONCE)
        ]

    def _run(self, ids, choices, hooks):
        """Returns each pair's measure."""
        with self.model.hooks(fwd_hooks=hooks):
            stream = self.model(ids, stop_at_layer=self.model.cfg.n_layers)
        return _logit_difference(self.model.ln_final(stream[:, -1:])[:, 0], self.model.W_U.T, choices)

    def _adding_outputs(self, total, sign):
        """Returns hooks that add each node's output, times `sign`, to its place in `total`."""

        def add(nodes, states, hook):
            total[:, :, nodes].add_(_by_node(states.detach()), alpha=sign)

        return [(written.hook, partial(add, written.nodes)) for written in self.outputs]

    def _zeros_for_outputs(self, batch):
        shape = (*batch.prompts.shape, len(self.writers), self.model.cfg.d_model)
        return torch.zeros(shape, dtype=self.model.W_U.dtype, device=self.device)

    def _scores(self, batch):
        """Returns the sum of the batch's scores, as [writers, readers]."""
        differences = self._zeros_for_outputs(batch)
        with torch.no_grad():
            prompt = self._run(batch.prompts, batch.choices, self._adding_outputs(differences, -1))
            prompt_embeddings = -differences[:, :, 0]
            source = self._run(batch.sources, batch.choices, self._adding_outputs(differences, 1))
        scores = torch.zeros(self.is_edge.shape, device=self.device)

        def score(read, gradient):
            written = differences[:, :, : read.writers]
            scores[: read.writers, read.nodes] += torch.einsum("btwd,btrd->wr", written, _by_node(gradient))

        def watch(read, states, hook):
            own_view = states.view_as(states)  # whose gradient is that through this input alone
            own_view.register_hook(partial(score, read))
            return own_view

        def replace(embeddings, states, hook):
            return embeddings

        watching = [(read.hook, partial(watch, read)) for read in self.inputs]
        for step in range(_STEPS):
            embeddings = prompt_embeddings + (step + 0.5) / _STEPS * differences[:, :, 0]
            replacing = (self.outputs[0].hook, partial(replace, embeddings.requires_grad_()))
            measure = self._run(batch.prompts, batch.choices, [replacing, *watching])
            measure.backward((source - prompt).sign())
        return scores / _STEPS

    @torch.no_grad()
    def _measures(self, batch, circuits):
        """Returns the measure of the prompts, of the sources, and under each circuit's mask, as [runs, pairs]."""
        prompt_outputs = self._zeros_for_outputs(batch)
        measures = [
            self._run(batch.prompts, batch.choices, self._adding_outputs(prompt_outputs, 1)),
            self._run(batch.sources, batch.choices, []),
        ]

        def patch(differences, read, is_outside, states, hook):
            """Gives the edges outside the circuit the prompt's states, in place of this run's."""
            mask = is_outside[: read.writers, read.nodes].to(states.dtype)
            return states + torch.einsum("btwd,wr->btrd", differences[:, :, : read.writers], mask).view_as(states)

        for in_circuit in circuits:
            differences = prompt_outputs.clone()
            patching = [(read.hook, partial(patch, differences, read, ~in_circuit)) for read in self.inputs]
            measures.append(self._run(batch.sources, batch.choices, self._adding_outputs(differences, -1) + patching))
        return torch.stack(measures)


def _by_node(states):
    """Returns states as [pairs, tokens, nodes, hidden]. Only the heads' have that axis already."""
    return states if states.ndim == 4 else states[:, :, None]
