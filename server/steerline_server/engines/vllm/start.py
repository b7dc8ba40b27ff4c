"""Starting vLLM for `steerline serve --engine vllm`."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser

from steerline_data.errors import SteerlineError
from steerline_server.engines.checkpoint import Checkpoint
from steerline_server.engines.torch.engine import DTYPES, native_dtype
from steerline_server.engines.vllm.options import KEY

# Each would make the server's results differ from what it records or promises.
_OURS = {
    "model": "give MODEL before the --",
    "dtype": "give it before the --",
    "trust_remote_code": "give it before the --",
    "revision": "download that revision, and serve its folder",
    "tokenizer": "Steerline tokenises with the model's own",
    "logprobs_mode": "logprobs are always the model's own",
}


def engine_config(checkpoint: Checkpoint, dtype: str | None, max_steers: int, flags: Sequence[str]) -> Any:
    """vLLM's configuration, with the plugin on."""

    def refuse(message: str) -> NoReturn:
        raise SteerlineError(f"vLLM's options: {message}")

    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser(add_help=False))
    parser.error = refuse
    given = parser.parse_args(list(flags))
    for name, advice in _OURS.items():
        if getattr(given, name) != parser.get_default(name):
            refuse(f"--{name.replace('_', '-')} cannot be passed on; {advice}")
    args = AsyncEngineArgs.from_cli_args(given)
    args.model, args.dtype = checkpoint.name, dtype or _default_dtype(checkpoint.config.dtype)
    if args.dtype not in DTYPES:
        raise SteerlineError(f"dtype {dtype!r} is unknown; use one of {', '.join(DTYPES)}")
    args.trust_remote_code = checkpoint.trust_remote_code
    args.language_model_only = args.disable_log_stats = True
    args.max_logprobs = -1  # the service has a limit of its own
    ours = args.additional_config.get(KEY, {}) | {"max_steers": max_steers, "_reads": True}
    args.additional_config = args.additional_config | {KEY: ours}
    try:
        config = args.create_engine_config()
    except ValueError as error:
        refuse(str(error))
    if "options" not in config.additional_config[KEY]:
        raise SteerlineError(f"vLLM did not load our plugin; if VLLM_PLUGINS is set, add {KEY} to it")
    return config


def _default_dtype(stored: torch.dtype | None) -> str:
    """vLLM's "auto" would turn a float32 checkpoint into half precision."""
    if current_platform.is_cpu():
        return native_dtype(stored, torch.device("cpu"))
    return str(stored).removeprefix("torch.") if stored in current_platform.supported_dtypes else "float32"
