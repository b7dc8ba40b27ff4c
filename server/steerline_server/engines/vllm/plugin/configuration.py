"""Switching the plugin on: what it refuses, and what it changes in vLLM's configuration."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform

import vllm
from steerline_data.errors import SteerlineError
from steerline_server.engines.vllm.options import KEY, PluginOptions, model_info
from steerline_server.engines.vllm.plugin import validation
from steerline_server.engines.vllm.plugin.subclasses import subclass_name

_VERSIONS = ("0.32", "0.33", "0.34", "0.35", "0.36")
_OPTION_NAMES = {"vectors", "max_steers", "max_effects", "max_read_tokens", "_reads"}  # only our server sets the last
_DEFAULT_MAX_STEERS = 4
_TABLE_BYTES = 256 << 20  # the most that the table of effects takes by default
_STATE_BYTES = 512 << 20  # and the states that the hooks keep in one step
_EFFECT_BYTES_PER_DIMENSION = 8  # an effect has two directions in float32


def check_version() -> None:
    major_and_minor = ".".join(vllm.__version__.split(".")[:2])
    if major_and_minor not in _VERSIONS:
        raise SteerlineError(
            f"Steerline supports vLLM {_VERSIONS[0]} to {_VERSIONS[-1]}, and this is {vllm.__version__}; "
            f'run: pip install "vllm=={_VERSIONS[-1]}.*"'
        )


def choose_dtype(args: EngineArgs) -> None:
    """On a CPU, replaces vLLM's "auto", which is half precision, where a small steer's effect is mostly rounding."""
    if args.dtype == "auto" and current_platform.is_cpu():
        args.dtype = "float32"


def switch_on(config: VllmConfig) -> VllmConfig:
    """Returns the configuration, changed so that vLLM runs our scheduler and worker with checked options."""
    _check_modes(config)
    options = _options(config.additional_config[KEY], config)
    # All of additional_config goes into the compile cache's key. So a graph without our code, or with an older
    # version of it, is never loaded.
    config.additional_config = config.additional_config | {KEY: {"options": asdict(options), "code": _code_hash()}}
    # Named in the configuration, our classes reach processes on other machines, and fail loudly where they are missing.
    scheduler = config.scheduler_config.get_scheduler_cls()
    config.scheduler_config.scheduler_cls = subclass_name("scheduler", f"{scheduler.__module__}.{scheduler.__name__}")
    config.parallel_config.worker_cls = subclass_name("worker", config.parallel_config.worker_cls)
    validation.install()
    return config


def _check_modes(config: VllmConfig) -> None:
    """Refuses the modes that get round us, or break "one row for each token, in order, through every layer"."""
    model = config.model_config
    parallel = config.parallel_config
    offload = config.offload_config
    modes = {
        "speculative decoding": config.speculative_config,
        "data parallelism": parallel.data_parallel_size > 1,
        "prefill context parallelism": parallel.prefill_context_parallel_size > 1,
        "microbatching (dual-batch overlap)": parallel.use_ubatching,
        "batch-sharded sampling": parallel.enable_batch_sharded_sampling,
        "a KV connector": config.kv_transfer_config,
        "KV-sharing fast prefill": config.cache_config.kv_sharing_fast_prefill,
        "weight offloading": offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
        "a pooling model": model.runner_type != "generate",
        "an encoder-decoder model": model.is_encoder_decoder,
        "a diffusion model": model.is_diffusion,
        "the Rust front end": vllm.envs.VLLM_USE_RUST_FRONTEND,
    }
    if used := [name for name, on in modes.items() if on]:
        raise SteerlineError(f"Steerline cannot steer with {' or '.join(used)}; start vLLM without it")


def _options(given: object, config: VllmConfig) -> PluginOptions:
    """Returns the user's options, checked, with the defaults that suit this model and scheduler."""
    if not isinstance(given, dict) or not given.keys() <= _OPTION_NAMES:
        raise SteerlineError(
            f'additional_config["{KEY}"] is an object that may have vectors, max_steers, max_effects and '
            f"max_read_tokens; not {given!r:.200}"
        )
    files = given.get("vectors", [])
    if not isinstance(files, list) or not all(isinstance(file, str | os.PathLike) for file in files):
        raise SteerlineError(f"vectors must be a list of files, not {files!r:.200}")
    max_steers = _count(given, "max_steers", default=_DEFAULT_MAX_STEERS, least=1)
    max_effects = _max_effects(given, config, max_steers)
    max_read_tokens = _max_read_tokens(given, config)
    reads = bool(given.get("_reads"))
    return PluginOptions(
        vectors=[os.fspath(file) for file in files],
        max_steers=max_steers,
        max_effects=max_effects,
        reads=reads,
        max_read_tokens=max_read_tokens if reads else 0,
    )


def _max_effects(given: Mapping[str, object], config: VllmConfig, max_steers: int) -> int:
    model = model_info(config)
    of_one_request = model.layers * max_steers
    of_a_full_batch = of_one_request * config.scheduler_config.max_num_seqs
    within_budget = _TABLE_BYTES // (_EFFECT_BYTES_PER_DIMENSION * model.hidden)
    default = max(min(of_a_full_batch, within_budget), of_one_request)
    return _count(given, "max_effects", default=default, least=of_one_request)


def _max_read_tokens(given: Mapping[str, object], config: VllmConfig) -> int:
    model = model_info(config)
    scheduler = config.scheduler_config
    step_tokens: int = scheduler.max_num_batched_tokens
    # A step can be shortened to one token of each request, unless vLLM may not cut a prompt.
    least = min(scheduler.max_num_seqs, step_tokens) if scheduler.enable_chunked_prefill else step_tokens
    within_budget = _STATE_BYTES // (model.layers * model.hidden * config.model_config.dtype.itemsize)
    asked = _count(given, "max_read_tokens", default=max(within_budget, least), least=least)
    return min(asked, step_tokens)


def _count(given: Mapping[str, object], name: str, default: int, least: int) -> int:
    value = given.get(name, default)
    if type(value) is not int or value < least:
        raise SteerlineError(f"{name} must be a whole number of at least {least}, not {value!r:.40}")
    return value


def _code_hash() -> str:
    """Returns a hash of the source files that torch.compile traces."""
    plugin = Path(__file__).parent
    engines = plugin.parent.parent
    traced = [plugin / "hooks.py", engines / "edits" / "arithmetic.py"]
    return hashlib.sha256(b"".join(path.read_bytes() for path in traced)).hexdigest()
