"""Puts a model, its scheduler and its vectors together."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from steerline_data.errors import SteerlineError
from steerline_data.extras import require_extra
from steerline_server.calls.common import Backend
from steerline_server.calls.sae_fit import fit_to_model
from steerline_server.calls.vector_sets import VectorSets
from steerline_server.engines.base import Engine
from steerline_server.limits import Limits
from steerline_server.scheduling.scheduler import Scheduler
from steerline_server.settings import Settings
from steerline_server.tokenization.tokens import Tokenizer

if TYPE_CHECKING:
    from steerline_server.engines.checkpoint import Checkpoint

# The numbers of new objects after which Python collects garbage.
_GC_THRESHOLD_WHILE_LOADING = 100_000
_GC_THRESHOLD_WHILE_SERVING = 20_000  # the pool has an object for each token; the default would walk them every batch
_DEFAULT_SPINS = 300_000  # of an OpenMP thread that has a core to itself, before it sleeps


@contextmanager
def _sparing_the_collector() -> Iterator[None]:
    """Hides the million lasting objects that loading makes from full collections, which would stall every call."""
    gc.set_threshold(_GC_THRESHOLD_WHILE_LOADING)
    try:
        yield
    finally:
        gc.set_threshold(_GC_THRESHOLD_WHILE_SERVING)
    gc.collect()
    gc.freeze()


@_sparing_the_collector()
def load_backend(settings: Settings) -> Backend:
    _check_engine_settings(settings)
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its threads cost more than one prompt's few texts
    if settings.engine == "torch":
        _let_threads_wait_briefly()
    # This takes seconds to import, which should not delay the errors above.
    from steerline_server.engines.checkpoint import find_checkpoint

    checkpoint = find_checkpoint(settings.model, settings.trust_remote_code, settings.revision)
    engine = _ENGINES[settings.engine](checkpoint, settings)
    limits = replace(settings.limits, prompt_tokens=_longest_prompt(settings.limits, engine))
    start_token = getattr(checkpoint.config.get_text_config(), "bos_token_id", None)
    tokenizer = Tokenizer(
        checkpoint.tokenizer, engine.info.vocabulary, limits.prompt_tokens, checkpoint.stop_tokens, start_token
    )
    scheduler = Scheduler(engine, limits, settings.batch_tokens)
    fit_sae = partial(fit_to_model, scheduler=scheduler, tokenizer=tokenizer)
    return Backend(
        model=engine.info,
        tokenizer=tokenizer,
        vector_sets=VectorSets(engine.info, settings.vectors, limits.vector_bytes, fit_sae),
        scheduler=scheduler,
        limits=limits,
        data_dir=settings.data_dir,
        generation_config=checkpoint.generation_config,
    )


def _let_threads_wait_briefly() -> None:
    """Keeps OpenMP's threads awake from one product to the next. It must come before PyTorch is imported.

    Where GNU's OpenMP has more threads than cores, as it has once one thread has loaded the model and another runs it,
    they sleep after 100 spins. These settings make that 1,000, or some 20 microseconds, and change nothing elsewhere.
    """
    is_chosen = "OMP_WAIT_POLICY" in os.environ or "GOMP_SPINCOUNT" in os.environ
    if sys.platform == "linux" and not is_chosen:  # where PyTorch has GNU's
        os.environ["OMP_WAIT_POLICY"] = "ACTIVE"
        os.environ["GOMP_SPINCOUNT"] = str(_DEFAULT_SPINS)  # which "ACTIVE" alone would make all but endless


def _check_engine_settings(settings: Settings) -> None:
    if settings.engine not in _ENGINES:
        raise SteerlineError(f"engine {settings.engine!r} is not available; use torch or vllm")
    if settings.engine == "vllm":
        require_extra("vllm")
        if settings.device:
            raise SteerlineError("vLLM chooses its own devices; leave the device out, and set CUDA_VISIBLE_DEVICES")
        if (settings.kv_cache_bytes, settings.prefix_cache_bytes) != (None, None):
            raise SteerlineError("vLLM has a cache of its own; set it after --, as with --no-enable-prefix-caching")
    elif settings.vllm_flags:
        raise SteerlineError(f"{settings.vllm_flags[0]!r} is unexpected; options after -- go with --engine vllm")


def _longest_prompt(limits: Limits, engine: Engine) -> int:
    if limits.prompt_tokens == Limits.prompt_tokens:  # the user has set no limit
        return engine.default_prompt_tokens
    return min(limits.prompt_tokens, engine.info.max_tokens)


def _torch_engine(checkpoint: "Checkpoint", settings: Settings) -> Engine:
    from steerline_server.engines.torch.engine import TorchEngine

    return TorchEngine(
        checkpoint, settings.dtype, settings.device, settings.kv_cache_bytes, settings.prefix_cache_bytes
    )


def _vllm_engine(checkpoint: "Checkpoint", settings: Settings) -> Engine:
    # vLLM reads these when it is first imported.
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"  # gRPC's threads do not survive a fork
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    from steerline_server.engines.vllm.client.engine import VllmEngine

    return VllmEngine(checkpoint, settings.dtype, settings.limits.steers_per_layer, settings.vllm_flags)


_ENGINES = {"torch": _torch_engine, "vllm": _vllm_engine}
