"""Lets vLLM's second model runner, whose bookkeeping is Triton kernels, run on a CPU under Triton's interpreter."""

from types import SimpleNamespace

import triton.language as tl
from triton.backends import backends
from triton.runtime import interpreter

# vLLM's CPU build turns Triton off unless it lists a CPU backend. The interpreter needs none, so a name is enough.
backends["cpu"] = SimpleNamespace(driver=SimpleNamespace(is_active=lambda: False), compiler=None)
_patch_language = interpreter._patch_lang_core


def _with_tensor_ranges(language, scope):
    """Compiled, `tl.range` yields tensors, as vLLM's top-k kernel expects. The interpreter's yields Python's ints."""
    _patch_language(language, scope)

    def tensors(*args, **hints):
        return (tl.to_tensor(number, _semantic=interpreter.interpreter_semantic) for number in range(*args))

    scope.set_attr(language, "range", tensors)


interpreter._patch_lang_core = _with_tensor_ranges
