"""Puts a model, its scheduler and its vectors together."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from steerline_data.errors import SteerlineError
from steerline_data.extras import require_extra
from steerline_server.calls.common import Backend
from steerline_server.calls.tokens import Tokenizer
from steerline_server.calls.vector_sets import VectorSets
from steerline_server.engines.base import Engine
from steerline_server.scheduler import Scheduler
from steerline_server.settings import Settings

if TYPE_CHECKING:
    from steerline_server.engines.checkpoint import Checkpoint


@contextmanager
def _for_good() -> Iterator[None]:
    """Loading makes a million objects that never die. Each full collection would walk them, and stall every call."""
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
    gc.collect()
    gc.freeze()


@_for_good()
def load_backend(settings: Settings) -> Backend:
    if settings.engine not in _ENGINES:
        raise SteerlineError(f"engine {settings.engine!r} is not available; use torch or vllm")
    if settings.engine == "vllm":
        require_extra("vllm")
        if settings.device:
            raise SteerlineError("vLLM chooses its own devices; leave the device out, and set CUDA_VISIBLE_DEVICES")
    elif settings.vllm_flags:
        raise SteerlineError(f"{settings.vllm_flags[0]!r} is unexpected; options after -- go with --engine vllm")
    # This takes seconds to import, which should not delay the errors above.
    from steerline_server.engines.checkpoint import find_checkpoint

    checkpoint = find_checkpoint(settings.model, settings.trust_remote_code)
    engine = _ENGINES[settings.engine](checkpoint, settings)
    limits = replace(settings.limits, prompt_tokens=min(settings.limits.prompt_tokens, engine.info.max_tokens))
    # An engine either generates in a loop of its own, or has a decoder for the scheduler to step.
    scheduler = Scheduler(engine, settings.batch_tokens, getattr(engine, "decoder", None))
    return Backend(
        model=engine.info,
        tokenizer=Tokenizer(checkpoint.tokenizer, engine.info.vocabulary, limits.prompt_tokens, checkpoint.stop_tokens),
        vector_sets=VectorSets(engine.info, settings.vectors, limits.vector_bytes),
        scheduler=scheduler,
        generate=getattr(engine, "generate", scheduler.generate),
        limits=limits,
        data_dir=settings.data_dir,
    )


def _torch_engine(checkpoint: "Checkpoint", settings: Settings) -> Engine:
    from steerline_server.engines.torch.engine import TorchEngine

    return TorchEngine(checkpoint, settings.dtype, settings.device)


def _vllm_engine(checkpoint: "Checkpoint", settings: Settings) -> Engine:
    # vLLM reads these when it is first imported.
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"  # gRPC's threads do not survive a fork
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    from steerline_server.engines.vllm.engine import VllmEngine

    return VllmEngine(checkpoint, settings.dtype, settings.limits.steers_per_layer, settings.vllm_flags)


_ENGINES = {"torch": _torch_engine, "vllm": _vllm_engine}
