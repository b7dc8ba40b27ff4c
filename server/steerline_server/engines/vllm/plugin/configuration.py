"""Switching the plugin on: what it refuses, and what it changes in vLLM's configuration."""

import hashlib
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from vllm.platforms import current_platform

import vllm
from steerline_data.errors import SteerlineError
from steerline_server.engines.vllm.options import KEY, Options, model_info
from steerline_server.engines.vllm.plugin import validation
from steerline_server.engines.vllm.plugin.subclasses import subclass_name

_VERSIONS = ("0.32", "0.33", "0.34", "0.35", "0.36")
_TABLE_BYTES = 256 << 20
_STATE_BYTES = 512 << 20


def check_version() -> None:
    if ".".join(vllm.__version__.split(".")[:2]) not in _VERSIONS:
        raise SteerlineError(
            f"Steerline supports vLLM {_VERSIONS[0]} to {_VERSIONS[-1]}, and this is {vllm.__version__}; "
            f'run: pip install "vllm=={_VERSIONS[-1]}.*"'
        )


def choose_dtype(args: Any) -> None:
    """On a CPU, replaces vLLM's "auto", which is half precision, where a small steer's effect is mostly rounding."""
    if args.dtype == "auto" and current_platform.is_cpu():
        args.dtype = "float32"


def switch_on(config: Any) -> Any:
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


def _check_modes(config: Any) -> None:
    """Each of these breaks "one row for each scheduled token, in order, through every layer", or gets round us."""
    model, parallel, offload = config.model_config, config.parallel_config, config.offload_config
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


def _options(given: object, config: Any) -> Options:
    if not isinstance(given, dict) or given.keys() - {
        "vectors",
        "max_steers",
        "max_effects",
        "max_read_tokens",
        "_reads",
    }:
        raise SteerlineError(
            f'additional_config["{KEY}"] is an object that may have vectors, max_steers, max_effects and '
            f"max_read_tokens; not {given!r:.200}"
        )
    files = given.get("vectors", [])
    if not isinstance(files, list) or not all(isinstance(file, str | os.PathLike) for file in files):
        raise SteerlineError(f"vectors must be a list of files, not {files!r:.200}")
    model, max_steers = model_info(config), _count(given, "max_steers", default=4, least=1)
    per_request = model.layers * max_steers
    default = min(per_request * config.scheduler_config.max_num_seqs, _TABLE_BYTES // (8 * model.hidden))
    max_effects = _count(given, "max_effects", default=max(default, per_request), least=per_request)
    reads = bool(given.get("_reads"))
    return Options(list(map(os.fspath, files)), max_steers, max_effects, reads, _read_tokens(given, config) * reads)


def _read_tokens(given: dict[str, Any], config: Any) -> int:
    model, scheduler = model_info(config), config.scheduler_config
    step = scheduler.max_num_batched_tokens
    least = min(scheduler.max_num_seqs, step) if scheduler.enable_chunked_prefill else step
    default = _STATE_BYTES // (model.layers * model.hidden * config.model_config.dtype.itemsize)
    return min(_count(given, "max_read_tokens", default=max(default, least), least=least), step)


def _count(given: dict[str, Any], name: str, default: int, least: int) -> int:
    value = given.get(name, default)
    if type(value) is not int or value < least:
        raise SteerlineError(f"{name} must be a whole number of at least {least}, not {value!r:.40}")
    return value


def _code_hash() -> str:
    traced = [Path(__file__).with_name("hooks.py"), Path(__file__).parents[2] / "edits" / "arithmetic.py"]
    return hashlib.sha256(b"".join(path.read_bytes() for path in traced)).hexdigest()
