"""vLLM's entry point. An engine whose `additional_config` has no "steerline" only gains a refusal of steers."""

import functools
from typing import TYPE_CHECKING

from steerline_server.engines.vllm.plugin import switched_off

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def register() -> None:
    """Wraps the step in which vLLM makes an engine's configuration. Every process of vLLM calls this."""
    from vllm.engine.arg_utils import EngineArgs

    create = EngineArgs.create_engine_config

    @functools.wraps(create)
    def create_engine_config(args: EngineArgs, *rest: object, **named: object) -> "VllmConfig":
        if not switched_off.is_asked_for(getattr(args, "additional_config", None)):
            config = create(args, *rest, **named)
            switched_off.guard_engines()
            switched_off.guard_http()
            return config
        from steerline_server.engines.vllm.plugin import configuration

        configuration.check_version()
        configuration.choose_dtype(args)
        return configuration.switch_on(create(args, *rest, **named))

    EngineArgs.create_engine_config = create_engine_config
