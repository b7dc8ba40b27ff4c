"""What every call is given beside its spec, and what one that streams tables gives back."""

import asyncio
import hashlib
import json
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa

from steerline_data.prompt import Prompt
from steerline_data.store.manifest import FORMAT
from steerline_server.calls.vector_sets import VectorSets
from steerline_server.engines.base import ModelInfo
from steerline_server.engines.edits.vector_resolver import VectorResolver
from steerline_server.entailment.entailer import Entailer
from steerline_server.errors import Cancelled
from steerline_server.limits import Limits
from steerline_server.scheduling.scheduler import Scheduler
from steerline_server.tokenization.encoding import EncodedPrompt
from steerline_server.tokenization.tokens import Tokenizer

AnyPrompt = Prompt | EncodedPrompt
_PATCHES_AT_ONCE = 2  # that hold their sources' states
_FINGERPRINT_DIGITS = 16


@dataclass(frozen=True)
class Backend:
    """The served model, and all that goes with it."""

    model: ModelInfo
    tokenizer: Tokenizer
    scheduler: Scheduler
    vector_sets: VectorSets
    limits: Limits
    data_dir: Path | None
    generation_config: Mapping[str, Any]  # the checkpoint's own defaults for sampling, as its JSON has them
    patching: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_PATCHES_AT_ONCE))
    entailer: Entailer = field(default_factory=Entailer)

    @property
    def longest_generation(self) -> int:
        """The most tokens that a generation can have, with its prompt."""
        return min(self.tokenizer.max_tokens, self.scheduler.engine.longest_generation)

    @property
    def fingerprint(self) -> str:
        """A hash of all that decides a result, beside the request."""
        model = self.model
        vectors = self.vector_sets.preloaded_hash
        described = json.dumps([FORMAT, model.model, model.revision, model.dtype, model.engine, vectors])
        return hashlib.sha256(described.encode()).hexdigest()[:_FINGERPRINT_DIGITS]


@dataclass(frozen=True)
class Request:
    """The prompts that a call runs its spec on."""

    prompts: Sequence[AnyPrompt]
    rows: Sequence[int]  # each prompt's number in the caller's input
    resolver: VectorResolver  # finds the vectors and SAEs that the spec and the prompts name
    ended: threading.Event  # is set when the call is over, for whatever reason

    def check_cancelled(self) -> None:
        """Raises if the call is over. Work in a thread, which asyncio cannot cancel, calls this between its steps."""
        if self.ended.is_set():
            raise Cancelled


@dataclass(frozen=True)
class NextRows:
    """What a call that streams a table yields."""

    table: pa.Table | None
    prompts_done: int  # since the call began
    warning: str = ""
    scores: pa.Table | None = None  # of a capture that has choices


def prompt_name(row: int, identifier: str | None) -> str:
    """Returns what a message calls a prompt."""
    return f"prompt {row}" if identifier in (None, str(row)) else f"prompt {row} (id {identifier!r})"
