"""Finds a model's layout of `q`, `k` and `v`, and proves it by what negating each head does to the site `heads`.

| Negated | Must change |
|---|---|
| a query head, at one token | only that head, at that token |
| a key head, at one token | only the heads of its group, from that token on |
| a value head, at every token | the sign of the heads of its group, and nothing else |

Negating leaves every root mean square as it was. So this holds too where a norm takes all heads together, as in OLMo 2.

Layers whose projections are alike are of one *kind*, and the first of each kind is tried. A layer has only `q` if it
uses another's keys and values, or if one projection makes both, as some of Gemma 4's do.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from steerline_data.sites import Component
from steerline_server.engines.torch.models.architectures import decoder_blocks
from steerline_server.engines.torch.models.early_exit import states_at
from steerline_server.engines.torch.models.own_pass import TOKENS, BlockCall, own_pass
from steerline_server.engines.torch.models.qkv import Order, QkvLayout

_SEPARATE_NAMES = ("q_proj", "k_proj", "v_proj")
_FUSED_NAMES = ("qkv_proj", "c_attn", "query_key_value", "Wqkv")
_FUSED_ORDERS: tuple[Order, ...] = ("in turn", "by group")
_NEGATED_TOKEN = 2  # which has earlier tokens to attend to, and later ones that attend to it
_SIGN_TOLERANCE = 0.02  # as a share of the norm of a token's heads


class FoundQkv(NamedTuple):
    layout: QkvLayout
    widths: dict[int, dict[Component, int]]  # by layer, of those of the three sites that it has


class _Kind(NamedTuple):
    heads_width: int  # of the site `heads`
    outputs: tuple[tuple[str, int], ...]  # each projection's name and width


def find_qkv(
    model: PreTrainedModel, heads_module: str, query_heads: int, heads_widths: Mapping[int, int]
) -> FoundQkv | None:
    """Returns the layout that passes the trial, with the layers in which it does, or None.

    heads_module:  the path of the module that reads `heads`
    heads_widths:  the width of that site, for each layer that has it
    """
    attention, _, _ = heads_module.rpartition(".")
    blocks = decoder_blocks(model)
    runs: dict[int, list[tuple[str, torch.Size]]] = {layer: [] for layer in heads_widths}

    def record(layer: int, name: str, module: object, args: object, output: object) -> None:
        if isinstance(output, torch.Tensor):
            runs[layer].append((name, output.shape))

    with ExitStack() as hooks:
        for layer in heads_widths:
            for name, module in blocks[layer].get_submodule(attention).named_children():
                if name in (*_SEPARATE_NAMES, *_FUSED_NAMES):
                    hooks.enter_context(module.register_forward_hook(partial(record, layer, name)))
        calls = own_pass(model).calls

    layers_by_kind: dict[_Kind, list[int]] = {}
    for layer, width in heads_widths.items():
        layers_by_kind.setdefault(_Kind(width, _run_once_on_all_tokens(runs[layer])), []).append(layer)

    proven: list[QkvLayout] = []  # at most one for each kind. They all attach alike.
    widths: dict[int, dict[Component, int]] = {}
    for kind, layers in layers_by_kind.items():
        first = layers[0]
        for layout in _layouts_that_fit(attention, kind, query_heads):
            suits_the_others = all(_attach_alike(other, layout) for other in proven)
            if suits_the_others and _Trial(blocks[first], calls[first], heads_module, layout).passes():
                proven.append(layout)
                widths |= dict.fromkeys(layers, _site_widths(layout, kind))
                break
    if not proven:
        return None
    # One layout serves all layers, so it must know of keys and values if any layer has them.
    with_keys = [layout for layout in proven if layout.kv_heads]
    return FoundQkv((with_keys or proven)[0], widths)


def _run_once_on_all_tokens(runs: list[tuple[str, torch.Size]]) -> tuple[tuple[str, int], ...]:
    """Returns the name and the width of each such projection, from the names and shapes of a block's outputs."""
    names = [name for name, _ in runs]
    return tuple((name, shape[-1]) for name, shape in runs if names.count(name) == 1 and shape[:-1].numel() == TOKENS)


def _layouts_that_fit(attention: str, kind: _Kind, query_heads: int) -> Iterator[QkvLayout]:
    """Yields the layouts whose widths agree with the modules'. One with no key-value heads has only `q`."""
    outputs = dict(kind.outputs)
    query_width = kind.heads_width
    separate_orders: dict[int, Order] = {query_width: "separate", 2 * query_width: "gated"}  # by `q_proj`'s width
    order = separate_orders.get(outputs.get("q_proj", 0))
    if order == "separate" and "v_proj" not in outputs:
        yield QkvLayout(attention, "", order, query_heads, kv_heads=0)
    possible_kv_heads = [count for count in range(1, query_heads + 1) if query_heads % count == 0]
    for kv_heads in possible_kv_heads:
        kv_width = query_width // query_heads * kv_heads
        if order and outputs.get("k_proj") == outputs.get("v_proj") == kv_width:
            yield QkvLayout(attention, "", order, query_heads, kv_heads)
        for name in _FUSED_NAMES:
            if outputs.get(name) == query_width + 2 * kv_width:
                for fused_order in _FUSED_ORDERS:
                    yield QkvLayout(attention, name, fused_order, query_heads, kv_heads)


def _attach_alike(one: QkvLayout, other: QkvLayout) -> bool:
    """Says whether one layout's hooks serve the other. Where each site has a module, they need no count of heads."""
    return one == other or (not one.fused_name and one.order == other.order)


def _site_widths(layout: QkvLayout, kind: _Kind) -> dict[Component, int]:
    kv_width = kind.heads_width // layout.query_heads * layout.kv_heads
    return {"q": kind.heads_width, "k": kv_width, "v": kv_width}


class _Trial:
    """Runs one block as the model called it, only as far as its attention, once for each head."""

    def __init__(self, block: torch.nn.Module, call: BlockCall, heads_module: str, layout: QkvLayout) -> None:
        self._block = block
        self._call = call
        self._reads_heads = block.get_submodule(heads_module)
        self._layout = layout
        self._unedited = self._heads()

    def passes(self) -> bool:
        if self._layout.order == "gated" and not self._queries_are_no_gates():
            return False
        if not self._layout.kv_heads:
            return self._scores_pass("q")
        return self._values_pass() and self._scores_pass("q") and self._scores_pass("k")

    def _queries_are_no_gates(self) -> bool:
        """The first token attends to itself alone. So its query changes nothing, and its gate does."""
        return torch.equal(self._heads_with_negated("q", head=0, tokens=slice(1)), self._unedited)

    def _values_pass(self) -> bool:
        allowed = _SIGN_TOLERANCE * self._unedited.flatten(1).norm(dim=1)  # [tokens]
        for head in range(self._layout.kv_heads):
            expected = self._unedited.clone()
            expected[:, self._heads_served("v", head)] *= -1
            error = self._heads_with_negated("v", head, tokens=slice(None)) - expected
            if not (error.flatten(1).norm(dim=1) <= allowed).all():
                return False
        return True

    def _scores_pass(self, component: Component) -> bool:
        """Tries `q` or `k`. A head that attends to one token alone may not change at all, but some head must."""
        negated = slice(_NEGATED_TOKEN, _NEGATED_TOKEN + 1)
        reached = negated if component == "q" else slice(_NEGATED_TOKEN, None)
        has_changed_any = False
        for head in range(self._layout.heads_at(component)):
            edited = self._heads_with_negated(component, head, negated)
            changed = (edited != self._unedited).any(-1)  # [tokens, query heads]
            has_changed_any |= bool(changed.any())
            changed[reached, self._heads_served(component, head)] = False
            if changed.any():
                return False
        return has_changed_any

    def _heads_served(self, component: Component, head: int) -> slice:
        """Returns the query heads that use this head of the site."""
        group_size = self._layout.query_heads // self._layout.heads_at(component)
        return slice(head * group_size, (head + 1) * group_size)

    def _heads_with_negated(self, component: Component, head: int, tokens: slice) -> torch.Tensor:
        def negate(states: torch.Tensor) -> None:
            states.view(TOKENS, self._layout.heads_at(component), -1)[tokens, head].neg_()

        with self._layout.attach(self._block, component, negate):
            return self._heads()

    def _heads(self) -> torch.Tensor:
        """Returns the block's site `heads`, [tokens, query heads, head width] in float32."""
        forward = partial(self._block, self._call.stream.clone(), *self._call.other_args, **self._call.named)
        heads = states_at(self._reads_heads, forward, its_input=True)
        return heads.float().reshape(TOKENS, self._layout.query_heads, -1)
