"""Switching the plugin on: what it refuses, and what it changes in vLLM's configuration."""

import hashlib
from dataclasses import asdict
from pathlib import Path

import torch
from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform

import vllm
from steerline_data.errors import SteerlineError
from steerline_server.engines.vllm.options import KEY
from steerline_server.engines.vllm.plugin import validation
from steerline_server.engines.vllm.plugin.subclasses import subclass_name
from steerline_server.engines.vllm.plugin.user_options import checked_options

_VERSIONS = ("0.32", "0.33", "0.34", "0.35", "0.36")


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
    _check_dtype(config)
    options = checked_options(config.additional_config[KEY], config)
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


def _check_dtype(config: VllmConfig) -> None:
    """Refuses what would end the engine at its first request. Our default for a CPU is float32."""
    model = config.model_config
    layer_types = getattr(model.hf_text_config, "layer_types", None) or ()
    if current_platform.is_cpu() and "linear_attention" in layer_types and model.dtype != torch.bfloat16:
        raise SteerlineError(
            "on a CPU, vLLM runs linear attention only in bfloat16; give that dtype, or use Steerline's torch engine"
        )


def _code_hash() -> str:
    """Returns a hash of the plugin's source, which decides where a compiled graph calls our hooks."""
    traced = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in traced)).hexdigest()
