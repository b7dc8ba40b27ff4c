"""How much memory the differentiable pass may take, and an estimate of what some texts need.

With the head's logits and one layer's transposed weights, which come on top, the two budgets stay under 2 GB.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from transformers import PreTrainedConfig

from steerline_server.engines.torch.gradients.attention import SCORES_AT_ONCE
from steerline_server.engines.torch.models.architectures import attention_heads, kv_shape

PASS_BYTES = 896 << 20  # for one pass
CACHE_BYTES = 384 << 20  # for what all calls keep between their passes
FLOAT_BYTES = 4
# What a block's graph holds, at the most, as counts of arrays. tests/server/test_gradients.py holds it to this.
_STREAM_ARRAYS = 8
_HEAD_ARRAYS = 6  # as wide as the query heads together
_MLP_ARRAYS = 4  # for SiLU; an activation that is written out, such as GPT-2's, keeps each of its steps
_WRITTEN_OUT_MLP_ARRAYS = 8
_SCORE_ARRAYS = 4  # [heads, queries, keys]
_RECURRENT_ARRAYS = 6  # as large as the state of a recurrent layer, such as Mamba's
_LINEAR_ATTENTION_ARRAYS = 24


class Footprint(NamedTuple):
    """The bytes that some texts take in one pass."""

    fixed: int  # the states between the blocks, and what does not vary with the vectors
    block: int  # one block's graph
    blocks: int  # how many blocks have a graph

    @property
    def with_all_graphs(self) -> int:
        """The peak if every block keeps its graph. The block whose turn it is takes as much again for its gradients."""
        return self.fixed + (self.blocks + 1) * self.block

    @property
    def with_recomputation(self) -> int:
        """The peak if each block is run again just before its backward pass. It is never over `with_all_graphs`."""
        return self.fixed + (min(self.blocks, 1) + 1) * self.block

    @property
    def needs_recomputation(self) -> bool:
        return self.with_all_graphs > PASS_BYTES


class GraphSizes(NamedTuple):
    """The bytes that a pass holds in one block."""

    row: int  # in its graph, for each token that passes through it
    score: int  # in its graph, for each pair of a query and a key, if attention keeps its scores
    state: int  # for one token's stream
    key_and_value: int  # for one token

    @classmethod
    def of(cls, config: PreTrainedConfig) -> "GraphSizes":
        """Estimates them from a model's settings, for its widest layer."""
        layers = config.get_text_config().per_layer_config
        return cls(
            row=max(map(_row_floats, layers)) * FLOAT_BYTES,
            score=_SCORE_ARRAYS * max(map(attention_heads, layers)) * FLOAT_BYTES,
            state=config.get_text_config().hidden_size * FLOAT_BYTES,
            key_and_value=2 * max(math.prod(kv_shape(layer)) for layer in layers) * FLOAT_BYTES,
        )

    def on_shared_path(self, runs: Sequence[range], blocks: int) -> Footprint:
        """Estimates a pass in which these positions of each text have a graph in so many blocks."""
        most_score_bytes = SCORES_AT_ONCE * _SCORE_ARRAYS * FLOAT_BYTES
        fixed = 0
        block = 0
        for run in runs:
            varying = len(run)
            earlier = run.start
            fixed += varying * (2 * blocks + 4) * self.state  # each block's input and output, and a few copies
            # The earlier tokens pass through each block once, without a graph, which takes about half as much.
            fixed += earlier * (blocks * self.key_and_value + self.row // 2)
            score_bytes = min(varying * run.stop * self.score, most_score_bytes)
            block += varying * self.row + earlier * self.key_and_value + score_bytes
        return Footprint(fixed, block, blocks)

    def on_plain_path(self, lengths: Sequence[int], blocks: int) -> Footprint:
        """Estimates a pass in which whole texts, padded to the longest, have a graph in so many blocks."""
        width = max(lengths)
        rows = len(lengths) * width
        return Footprint(
            fixed=rows * (blocks + 4) * self.state,  # each block's input, and a few copies
            block=rows * (self.row + width * self.score),
            blocks=blocks,
        )


def _row_floats(config: PreTrainedConfig) -> int:
    def setting(*names: str) -> int:
        """Returns the first of these settings that the layer has, or 0."""
        values = [getattr(config, name, None) for name in names]
        return next((value for value in values if isinstance(value, int)), 0)

    hidden = setting("hidden_size")
    heads_width = max(attention_heads(config) * kv_shape(config).head_dim, hidden)
    dense_width = setting("intermediate_size", "ffn_dim", "n_inner") or 4 * hidden
    # Each expert that a token is sent to gets its own copy of the token's state.
    expert_width = (setting("moe_intermediate_size") or dense_width) + hidden
    experts_width = setting("num_experts_per_tok") * expert_width + setting("shared_expert_intermediate_size")
    is_dense_silu = getattr(config, "hidden_act", None) == "silu" and not experts_width
    mlp_arrays = _MLP_ARRAYS if is_dense_silu else _WRITTEN_OUT_MLP_ARRAYS
    mamba_state = 2 * hidden * setting("state_size", "mamba_d_state")
    linear_attention_width = setting("linear_num_value_heads") * setting("linear_value_head_dim")
    return (
        _STREAM_ARRAYS * hidden
        + _HEAD_ARRAYS * heads_width
        + mlp_arrays * max(dense_width, experts_width)
        + _RECURRENT_ARRAYS * mamba_state
        + _LINEAR_ATTENTION_ARRAYS * linear_attention_width
    )
