"""Our additions to vLLM's worker and scheduler, on top of whichever classes the platform or the user chose.

vLLM looks such a class up by its dotted name, in another process. So the name says how to make it.
"""

from importlib import import_module

_MIXINS = {"scheduler": "SchedulerMixin", "worker": "WorkerMixin"}  # by the module of this package that has each


def subclass_name(module: str, base: str) -> str:
    """Returns the name of the class that has our `module`'s mixin in front of the class with the dotted name `base`.

    For "worker" and "vllm.v1.Worker", that is this module's attribute "worker:vllm/v1/Worker".
    """
    return f"{__name__}.{module}:{base.replace('.', '/')}"


def __getattr__(name: str) -> type:
    """Makes the class that `subclass_name` named."""
    module, colon, base_path = name.partition(":")
    if not colon:
        raise AttributeError(name)
    base_module, _, base_name = base_path.replace("/", ".").rpartition(".")
    mixin = getattr(import_module(f"{__package__}.{module}"), _MIXINS[module])
    base = getattr(import_module(base_module), base_name)
    return type(base_name, (mixin, base), {})
