"""The shared path: runs a plan through transformers' own decoder layers, computing no token's state twice."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from steerline_server.engines.base import Item, Output, Read
from steerline_server.engines.operator import effect_tables, steer
from steerline_server.engines.torch.attention import NAME, TorchAttention
from steerline_server.engines.torch.copies import upload
from steerline_server.engines.torch.cpu.attention import DIM_STEP, CompiledAttention
from steerline_server.engines.torch.cpu.kernels import find_kernels
from steerline_server.engines.torch.cpu.modules import speed_up
from steerline_server.engines.torch.plan import Index, Plan, make_plan
from steerline_server.engines.torch.readout import StateReader, choice_logprobs, choice_tokens, exact_logits
from steerline_server.engines.torch.steps import Step, make_steps

# Each is compared with the reference in tests/server/test_engine.py. Add none without that.
_VERIFIED = {
    "LlamaForCausalLM",
    "MistralForCausalLM",
    "Qwen2ForCausalLM",
    "Qwen3ForCausalLM",
    "Gemma3ForCausalLM",
    "Gemma3ForConditionalGeneration",
}
# "dynamic" and "longrope" change with the longest prompt in the batch.
_FIXED_ROPES = {"default", "linear", "llama3", "yarn"}
_LOGITS_AT_ONCE = 1 << 24
_SLAB_ROWS_PER_THREAD = 384


def can_share(model: Any) -> bool:
    if type(model).__name__ not in _VERIFIED:
        return False
    config, rope = model.config.get_text_config(), model.get_decoder().rotary_emb.rope_type
    unusual = ("final_logit_softcapping", "attn_logit_softcapping", "use_bidirectional_attention")
    return (
        set(rope.values() if isinstance(rope, dict) else [rope]) <= _FIXED_ROPES
        and not any(getattr(config, name, None) for name in unusual)
        and getattr(config, "is_causal", True)
    )


class SharedPath:
    def __init__(self, model: Any) -> None:
        self._decoder = model.get_decoder()
        self._head = model.get_output_embeddings()
        self._device = self._head.weight.device
        config = self._decoder.config
        config._attn_implementation = NAME
        self._hidden = config.hidden_size
        # On a CPU, a slab's intermediate results stay in cache. Elsewhere a layer's rows go all at once.
        slab_rows = _SLAB_ROWS_PER_THREAD * torch.get_num_threads() if self._device.type == "cpu" else 1 << 30
        # Gemma-3 has one rotary embedding for its sliding layers and another for the rest.
        by_type = isinstance(self._decoder.rotary_emb.rope_type, dict)
        self._rope_kinds = [(config.layer_types[i],) if by_type else () for i in range(config.num_hidden_layers)]
        kernels = find_kernels(self._head.weight.dtype, self._device)
        for block in self._decoder.layers:
            speed_up(block, getattr(config, "hidden_act", None), kernels)
        modules = [block.self_attn for block in self._decoder.layers]
        self._attention: Any = TorchAttention(slab_rows, self._device)
        if kernels and modules[0].head_dim % DIM_STEP == 0:
            self._attention = CompiledAttention(kernels, modules, slab_rows)

    def run(self, items: Sequence[Item], pause: Callable[[], None]) -> tuple[list[Output], float]:
        plan = make_plan(items, len(self._rope_kinds))
        embedded, steps, effects = make_steps(plan, self._attention.slabs, self._device)
        directions, terms = effect_tables(effects, self._hidden, self._device)
        readers = []
        reads = defaultdict(list)  # layer -> (reader, slot, places among the rows at hand)
        for alike in _alike_reads(items):
            wanted = list(alike.values())
            readers.append((alike, reader := StateReader(wanted, self._hidden, self._device)))
            rows = np.concatenate([plan.read[index] for index in alike], axis=1)
            for slot, layer in enumerate(wanted[0].layers):
                reads[layer].append((reader, slot, self._on_device(steps[layer].rows.searchsorted(rows[slot]))))

        h = self._decoder.embed_tokens(self._on_device(plan.token[embedded]))  # [rows, hidden]
        positions = torch.arange(plan.position.max() + 1, device=self._device)[None]
        ropes = {
            kind: self._attention.angles(*self._decoder.rotary_emb(h, positions, *kind))
            for kind in set(self._rope_kinds)
        }
        for layer, step in enumerate(steps):
            if step.keep is not None:
                h = h.index_select(0, step.keep)
            h = _run_block(self._decoder.layers[layer], self._attention, h, ropes[self._rope_kinds[layer]], step, pause)
            if step.fork is not None:
                h = h.index_select(0, step.fork)
            for places, effect in step.edits:
                h[places] = steer(h[places], directions[effect], terms[effect])[0].to(h.dtype)
            for reader, slot, places in reads[layer]:
                reader.put(slot, h.index_select(0, places))

        found = {i: states for alike, reader in readers for i, states in zip(alike, reader.results(), strict=True)}
        outputs = [Output(states=found.get(index)) for index in range(len(items))]
        if any(item.choices for item in items):
            self._score(items, plan, h, steps[-1].rows, outputs)
        return outputs, sum(step.slabs[-1].rows.stop for step in steps) / len(self._rope_kinds)

    def _score(self, items: Sequence[Item], plan: Plan, h: torch.Tensor, at_hand: Index, outputs: list[Output]) -> None:
        scored = [(i, rows) for i, rows in enumerate(plan.scored) if rows is not None]
        rows = np.unique(np.concatenate([item_rows.ravel() for _, item_rows in scored]))
        whole = np.zeros(len(rows), bool)  # whether a row needs the whole vocabulary
        for index, item_rows in scored:
            item = items[index]
            if item.logits_suffice and item_rows.shape[1] == 1:
                item_rows = item_rows[[not variant for variant in item.variants]]
            whole[rows.searchsorted(item_rows)] = True

        tokens = choice_tokens(items)
        columns = self._on_device(tokens)
        normed = self._decoder.norm(h[self._on_device(at_hand.searchsorted(rows))].float())
        table = exact_logits(self._head, normed, columns)
        likeliest = torch.zeros(len(rows), dtype=torch.long, device=self._device)
        for part in self._on_device(np.flatnonzero(whole)).split(_LOGITS_AT_ONCE // self._head.out_features):
            logits = self._head(normed[part].to(h.dtype)).float()
            logits[:, columns] = table[part]
            table[part] -= logits.logsumexp(-1, keepdim=True)
            likeliest[part] = logits.argmax(-1)

        logprobs, best = table.cpu().numpy(), likeliest.tolist()
        for index, item_rows in scored:
            places = rows.searchsorted(item_rows)
            outputs[index].logprobs = choice_logprobs(items[index], places, logprobs, tokens)
            outputs[index].likeliest = best[places[0, 0]] if whole[places[0, 0]] else None

    def _on_device(self, index: Index) -> torch.Tensor:
        return upload(index, self._device)


def _alike_reads(items: Sequence[Item]) -> list[dict[int, Read]]:
    """The reads by item, in groups that differ only in positions."""
    groups: dict[object, dict[int, Read]] = defaultdict(dict)
    for index, item in enumerate(items):
        if read := item.read:
            groups[read.layers, read.pooled, id(read.directions)][index] = read
    return list(groups.values())


def _run_block(
    block: Any, attention: Any, h: torch.Tensor, angles: Any, step: Step, pause: Callable[[], None]
) -> torch.Tensor:
    """The block's own `forward`, in place and a slab at a time. Rows whose output nobody reads leave before the MLP."""
    gemma = hasattr(block, "post_feedforward_layernorm")  # which also normalises what each half adds
    seen = attention.memory(block.self_attn, h)
    for slab in step.slabs:
        pause()
        x = h[slab.rows]
        added = attention.attend(block.self_attn, block.input_layernorm(x), angles, slab, seen)
        x += block.post_attention_layernorm(added) if gemma else added
    if step.finish is not None:
        h = h.index_select(0, step.finish)
    for x in h.split(step.slabs[0].rows.stop):
        pause()
        if gemma:
            x += block.post_feedforward_layernorm(block.mlp(block.pre_feedforward_layernorm(x)))
        else:
            x += block.mlp(block.post_attention_layernorm(x))
    return h
