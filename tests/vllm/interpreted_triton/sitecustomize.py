"""Lets vLLM's second model runner, whose bookkeeping is Triton kernels, run on a CPU under Triton's interpreter.

vLLM's CPU build turns Triton off unless it lists a CPU backend. The interpreter needs none, so a name is enough.
"""

from types import SimpleNamespace

from triton.backends import backends

backends["cpu"] = SimpleNamespace(driver=SimpleNamespace(is_active=lambda: False), compiler=None)
