"""Runs a whole block of Llama's kind on `block.c`, when no site inside it is steered or read."""

from ctypes import Structure, byref, c_double, c_int64, c_void_p

import torch

from steerline_server.engines.torch.attention.interface import AttentionContext
from steerline_server.engines.torch.kernels.attention import CompiledChunk, layer_view
from steerline_server.engines.torch.kernels.modules import CompiledFusedAttention, Linear, Norm

_NORMS = ("input_layernorm", "post_attention_layernorm")
_LINEARS = ("self_attn.qkv_proj", "self_attn.o_proj", "mlp.gate_up_proj", "mlp.down_proj")


class _Linear(Structure):
    _fields_ = (("panels", c_void_p), ("bias", c_void_p), ("inputs", c_int64), ("outputs", c_int64))


class _RMSNorm(Structure):
    _fields_ = (("weight", c_void_p), ("epsilon", c_double))


class _LlamaBlock(Structure):
    _fields_ = (
        ("attention_norm", _RMSNorm),
        ("q_norm", _RMSNorm),
        ("k_norm", _RMSNorm),
        ("mlp_norm", _RMSNorm),
        ("qkv", _Linear),
        ("out", _Linear),
        ("gate_up", _Linear),
        ("down", _Linear),
    )


def can_run_whole(block: torch.nn.Module) -> bool:
    """Says whether the block has just Llama's four parts, and all that is in them has been swapped for the C."""
    modules = dict(block.named_modules())
    parts = {name for name, _ in block.named_children()}
    if parts != {"self_attn", "mlp", *_NORMS} or not isinstance(modules["self_attn"], CompiledFusedAttention):
        return False
    linears = [modules.get(name) for name in _LINEARS]
    kernels = {linear.panels.kernels if isinstance(linear, Linear) else None for linear in linears}
    return None not in kernels and len(kernels) == 1  # so their weights are all of one dtype


class WholeBlock:
    """Takes a block that `can_run_whole`. It uses the weights of the block's modules, and keeps those alive."""

    def __init__(self, block: torch.nn.Module) -> None:
        self._block = block
        attention = block.get_submodule("self_attn")
        assert isinstance(attention, CompiledFusedAttention)
        self._attention = attention

        attention_norm, mlp_norm = (_rms_norm(block.get_submodule(name)) for name in _NORMS)
        q_norm, k_norm = map(_rms_norm, attention.head_norms) if attention.head_norms else (_RMSNorm(), _RMSNorm())
        qkv, out, gate_up, down = (_linear(block.get_submodule(name)) for name in _LINEARS)
        self._parts = _LlamaBlock(attention_norm, q_norm, k_norm, mlp_norm, qkv, out, gate_up, down)

        assert isinstance(attention.qkv_proj, Linear)
        self._kernels = attention.qkv_proj.panels.kernels
        self._hidden = qkv.inputs
        self._narrow_width = max(self._hidden, out.inputs)
        self._wide_width = max(self._hidden, qkv.outputs, gate_up.outputs)

    def run(self, states: torch.Tensor, context: AttentionContext, angles: torch.Tensor) -> None:
        """Turns the chunk's states, float32 [rows, hidden], into the block's output. KV-only rows stay as they are.

        `angles` is the rotary embedding's table, as `FusedAttention` takes it.
        """
        chunk = context.chunk
        assert isinstance(chunk, CompiledChunk)
        if states.dtype != torch.float32 or states.shape != (chunk.count, self._hidden) or not states.is_contiguous():
            raise TypeError(f"block.c would misread {states.dtype} {list(states.shape)}")
        attention = self._attention
        layer = layer_view(context, attention.query_heads, attention.scoring, angles if attention.rotates else None)
        narrow_room = torch.empty(chunk.count, self._narrow_width, dtype=self._kernels.dtype)
        wide_room = torch.empty(chunk.count, self._wide_width, dtype=self._kernels.dtype)
        self._kernels.run_block(
            states.data_ptr(),
            byref(self._parts),
            byref(layer),
            chunk.rows.data_ptr(),
            narrow_room.data_ptr(),
            wide_room.data_ptr(),
            chunk.count,
            chunk.attends,
        )


def _linear(module: torch.nn.Module) -> _Linear:
    assert isinstance(module, Linear)
    panels = module.panels
    return _Linear(panels.weights.data_ptr(), panels.bias.data_ptr(), panels.inputs, panels.outputs)


def _rms_norm(module: torch.nn.Module) -> _RMSNorm:
    assert isinstance(module, Norm)
    return _RMSNorm(module.float32_weight.data_ptr(), module.epsilon)
