"""Finds a model's layout of `q`, `k` and `v`, and proves it by what negating each head does to the site `heads`.

| Negated | Must change |
|---|---|
| a query head, at one token | only that head, at that token |
| a key head, at one token | only the heads of its group, from that token on |
| a value head, at every token | the sign of the heads of its group, and nothing else |

Negating leaves every root mean square as it was. So this holds too where a norm takes all heads together, as in OLMo 2.
"""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial

import torch
from transformers import PreTrainedModel

from steerline_data.sites import Component
from steerline_server.engines.torch.models.architectures import decoder_blocks
from steerline_server.engines.torch.models.own_pass import StatesFirst, trial_tokens
from steerline_server.engines.torch.models.qkv import Order, QkvLayout

_SEPARATE_NAMES = ("q_proj", "k_proj", "v_proj")
_FUSED_NAMES = ("qkv_proj", "c_attn", "query_key_value", "Wqkv")
_FUSED_ORDERS: tuple[Order, ...] = ("in turn", "by group")
_TOKENS = 6
_NEGATED_TOKEN = 2  # which has earlier tokens to attend to, and later ones that attend to it
_SIGN_TOLERANCE = 0.02  # as a share of the norm of a token's heads


class _HeadsReached(Exception):
    """Leaves the forward pass at the first block's `heads`."""


def find_qkv(model: PreTrainedModel, heads_module: str, query_heads: int, head_width: int) -> QkvLayout | None:
    """Returns the layout that passes the trial, or None. `heads_module` is the path of the one that reads `heads`."""
    attention, _, _ = heads_module.rpartition(".")
    outputs = _outputs_in_every_block(model, attention)
    for layout in _layouts_that_fit(attention, outputs, query_heads, head_width):
        if _Trial(model, heads_module, layout).passes():
            return layout
    return None


def _outputs_in_every_block(model: PreTrainedModel, attention: str) -> dict[str, int]:
    """Returns, by name, the width of each projection that every block runs once on all tokens, and equally wide."""
    blocks = decoder_blocks(model)
    shapes: dict[str, list[tuple[int, int]]] = {name: [] for name in (*_SEPARATE_NAMES, *_FUSED_NAMES)}

    def record(name: str, module: object, args: object, output: object) -> None:
        if isinstance(output, torch.Tensor):
            shapes[name].append((output.shape[:-1].numel(), output.shape[-1]))

    with ExitStack() as hooks:
        for block in blocks:
            for name, module in block.get_submodule(attention).named_children():
                if name in shapes:
                    hooks.enter_context(module.register_forward_hook(partial(record, name)))
        model(input_ids=trial_tokens(model, _TOKENS)[None], use_cache=False)

    widths = {}
    for name, seen in shapes.items():
        if seen:
            _, width = seen[0]
            if seen == [(_TOKENS, width)] * len(blocks):
                widths[name] = width
    return widths


def _layouts_that_fit(
    attention: str, outputs: dict[str, int], query_heads: int, head_width: int
) -> Iterator[QkvLayout]:
    """Yields the layouts whose widths agree with the modules' `outputs`."""
    query_width = query_heads * head_width
    possible_kv_heads = [count for count in range(1, query_heads + 1) if query_heads % count == 0]
    for kv_heads in possible_kv_heads:
        kv_width = kv_heads * head_width
        if [outputs.get(name) for name in _SEPARATE_NAMES] == [query_width, kv_width, kv_width]:
            yield QkvLayout(attention, "", "separate", query_heads, kv_heads, head_width)
        for name in _FUSED_NAMES:
            if outputs.get(name) == query_width + 2 * kv_width:
                for order in _FUSED_ORDERS:
                    yield QkvLayout(attention, name, order, query_heads, kv_heads, head_width)


class _Trial:
    """Runs the model only as far as its first block's attention, once for each head."""

    def __init__(self, model: PreTrainedModel, heads_module: str, layout: QkvLayout) -> None:
        self._model = model
        self._block = decoder_blocks(model)[0]
        self._reads_heads = self._block.get_submodule(heads_module)
        self._layout = layout
        self._unedited = self._heads()

    def passes(self) -> bool:
        return self._values_pass() and self._scores_pass("q") and self._scores_pass("k")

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
            states.view(_TOKENS, -1, self._layout.head_width)[tokens, head].neg_()

        with self._layout.attach(self._block, component, negate):
            return self._heads()

    def _heads(self) -> torch.Tensor:
        """Returns the first block's site `heads`, [tokens, query heads, head width] in float32."""
        seen = []

        def stop(module: object, args: StatesFirst) -> None:
            seen.append(args[0])
            raise _HeadsReached

        with suppress(_HeadsReached), self._reads_heads.register_forward_pre_hook(stop):
            self._model(input_ids=trial_tokens(self._model, _TOKENS)[None], use_cache=False)
        return seen[0].float().reshape(_TOKENS, self._layout.query_heads, self._layout.head_width)
