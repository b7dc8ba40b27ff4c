"""Compiles each form of the attention kernel for an H100, which takes no GPU, and prints its shared memory in bytes."""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from steerline_server.engines.torch.attention import triton_kernel
from steerline_server.engines.torch.attention.in_triton import FEW_LANES, MANY_LANES
from steerline_server.engines.torch.attention.links import Links

TYPE_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
FORMS = [
    (torch.bfloat16, 128, FEW_LANES),
    (torch.bfloat16, 128, MANY_LANES),
    (torch.bfloat16, 256, MANY_LANES),
    (torch.float16, 80, FEW_LANES),
    (torch.float32, 64, FEW_LANES),
    (torch.float32, 256, MANY_LANES),
]

for dtype, dim, lanes in FORMS:
    constants = triton_kernel.constants(kv_heads=8, groups=4, dim=dim, dtype=dtype, lanes=lanes)
    signature = dict.fromkeys(["out", "q", "buffer", "pool", "sinks"], f"*{TYPE_NAMES[dtype]}")
    signature |= {"tiles": "*i32", "rows": "*i64"} | dict.fromkeys(Links._fields, "*i32")
    signature |= {"window": "i32", "has_sinks": "i32", "scale": "fp32", "cap": "fp32"} | dict.fromkeys(
        constants, "constexpr"
    )
    aligned = {(argument,): [["tt.divisibility", 16]] for argument in range(4)}  # as tensors of their own are
    signature = {name: signature[name] for name in triton_kernel.attend.arg_names}
    source = ASTSource(triton_kernel.attend, signature, constants, aligned)
    kernel = triton.compile(source, GPUTarget("cuda", 90, warp_size=32), triton_kernel.OPTIONS)
    assert kernel.asm["cubin"]
    print(kernel.metadata.shared)
