"""Puts a model, its scheduler and its vectors together."""

import functools
import operator

from steerline_data.errors import SteerlineError
from steerline_data.vectors import Vectors
from steerline_server.calls.common import Backend, Limits
from steerline_server.calls.tokens import Tokenizer
from steerline_server.calls.vector_sets import VectorSets
from steerline_server.scheduler import Scheduler
from steerline_server.settings import Settings


def load_backend(settings: Settings) -> Backend:
    if settings.engine != "torch":
        raise SteerlineError(f"engine {settings.engine!r} is not available; use torch")
    preloaded = functools.reduce(operator.or_, map(Vectors.load, settings.vectors)) if settings.vectors else None
    # These take seconds to import, which should not delay the errors above.
    from steerline_server.engines.checkpoint import find_checkpoint
    from steerline_server.engines.torch.engine import TorchEngine

    checkpoint = find_checkpoint(settings.model)
    engine = TorchEngine(checkpoint, settings.dtype, settings.device)
    limits = Limits(steers_per_layer=settings.max_steers)
    return Backend(
        model=engine.info,
        tokenizer=Tokenizer(checkpoint.tokenizer, engine.info.vocabulary, engine.info.max_tokens),
        vector_sets=VectorSets(engine.info, preloaded, limits.vector_bytes),
        scheduler=Scheduler(engine, settings.batch_tokens),
        limits=limits,
        data_dir=settings.data_dir,
    )
