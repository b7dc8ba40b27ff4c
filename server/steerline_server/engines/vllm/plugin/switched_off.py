"""Refuses a request's steers on an engine where the plugin is off, which would answer it unsteered.

This runs in any vLLM that has Steerline installed beside it, of whatever version. So it imports nothing that such an
engine would not, assumes nothing of a method's arguments, and passes over whatever it does not find.
"""

import functools
import sys
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from importlib import import_module

KEY = "steerline"  # as in ../options.py, which takes too long to import
_MESSAGE = (
    "this request has steers, and vLLM was started without Steerline's plugin, so it would run unsteered; "
    """add --additional-config '{"steerline": {}}' to vllm serve, or additional_config={"steerline": {}} to LLM"""
)


@functools.cache
def guard_engines() -> None:
    """Guards the step that every request takes into an engine, offline or not."""
    with suppress(ImportError, AttributeError):
        processor = import_module("vllm.v1.engine.input_processor").InputProcessor
        processor.process_inputs = _guard_inputs(processor.process_inputs)


def guard_http() -> None:
    """Guards the first step of each of `vllm serve`'s routes, if this process is such a server.

    The engine's guard is too late for a streamed reply, which has gone out with status 200 by then. And it never sees
    the steers of a beam search, which vLLM drops.
    """
    if "vllm.entrypoints.serve.engine.serving" in sys.modules:
        _guard_routes()


def is_asked_for(additional_config: object) -> bool:
    return isinstance(additional_config, dict) and KEY in additional_config


@functools.cache
def _guard_routes() -> None:
    with suppress(AttributeError):
        route = import_module("vllm.entrypoints.serve.engine.serving").BaseServing
        route._check_model = _guard_body(route._check_model)


def _guard_inputs(process_inputs: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(process_inputs)
    def guarded(processor: object, *args: object, **named: object) -> object:
        _check(processor, [*args, *named.values()])
        return process_inputs(processor, *args, **named)

    return guarded


def _guard_body(check_model: Callable[..., Awaitable[object]]) -> Callable[..., Awaitable[object]]:
    @functools.wraps(check_model)
    async def guarded(route: object, *args: object, **named: object) -> object:
        if engine := getattr(route, "engine_client", None):  # a route that only tokenises has none
            _check(engine, [*args, *named.values()])
        return await check_model(route, *args, **named)

    return guarded


def _check(owner: object, arguments: Iterable[object]) -> None:
    """Raises if an argument has steers that `owner`'s engine would ignore. Another in this process may have us on."""
    if not any(map(_has_steers, arguments)):
        return
    config = getattr(owner, "vllm_config", None)
    if is_asked_for(getattr(config, "additional_config", None)):
        return
    try:
        from vllm.exceptions import VLLMValidationError
    except ImportError:  # an older vLLM, which answers a ValueError with status 400
        raise ValueError(_MESSAGE) from None
    raise VLLMValidationError(_MESSAGE, parameter=KEY)


def _has_steers(argument: object) -> bool:
    """Returns whether it has steers, as sampling parameters, a body that holds some, or an OpenAI-style body may."""
    sampling = getattr(argument, "sampling_params", argument)
    extras = (getattr(sampling, "extra_args", None), getattr(argument, "vllm_xargs", None))
    return any(isinstance(extra, Mapping) and KEY in extra for extra in extras)
