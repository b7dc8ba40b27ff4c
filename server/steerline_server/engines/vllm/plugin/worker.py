"""Our addition to vLLM's worker. Our server calls the methods that have "steerline" in their names."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import msgspec
import torch
from vllm.config import set_current_vllm_config

from steerline_server.engines.vllm.options import PluginOptions
from steerline_server.engines.vllm.payloads import HeadLens, HeadQuestions
from steerline_server.engines.vllm.plugin.blocks import clear_new_blocks
from steerline_server.engines.vllm.plugin.cpu_rotary import mend_rotary_embeddings
from steerline_server.engines.vllm.plugin.lifetime import leave_the_terminal
from steerline_server.engines.vllm.plugin.readouts import Readouts
from steerline_server.engines.vllm.plugin.steered_runner import SteeredRunner

if TYPE_CHECKING:
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.worker.gpu_worker import Worker as Base
else:
    Base = object


class WorkerMixin(Base):  # type: ignore[misc]
    def load_model(self, *args: object, **named: object) -> None:
        super().load_model(*args, **named)
        if self.device.type == "cpu":
            mend_rotary_embeddings(self.get_model())
        with set_current_vllm_config(self.vllm_config), self._counted_with_the_weights():
            self.steerline = SteeredRunner(self.model_runner, self.vllm_config)  # before the warm-up traces the model

    def initialize_from_config(self, kv_cache_config: "KVCacheConfig") -> None:
        clear_new_blocks(kv_cache_config)
        super().initialize_from_config(kv_cache_config)
        if PluginOptions.of(self.vllm_config).reads:
            leave_the_terminal()

    def steerline_parts(self) -> bytes:
        return bytes(msgspec.msgpack.encode(self.steerline.parts))

    def take_steerline_reports(self) -> bytes:
        """Returns what this worker has read since the last call."""
        return bytes(msgspec.msgpack.encode(self._readouts.reader.take()))

    @torch.inference_mode()
    def answer_for_steerline(self, packed: bytes) -> bytes | None:
        """Takes `HeadQuestions`. One worker returns the `HeadAnswers`, and the others None."""
        if self._readouts.head is None:
            return None
        answers = self._readouts.head.answer(msgspec.msgpack.decode(packed, type=HeadQuestions))
        return bytes(msgspec.msgpack.encode(answers)) if self._readouts.is_reporter else None

    @torch.inference_mode()
    def lens_for_steerline(self, packed: bytes) -> bytes | None:
        """Takes a `HeadLens`. One worker returns its result, and the others None."""
        if self._readouts.head is None:
            return None
        columns = self._readouts.head.lens(msgspec.msgpack.decode(packed, type=HeadLens))
        return columns if self._readouts.is_reporter else None

    @property
    def _readouts(self) -> Readouts:
        assert self.steerline.readouts is not None  # since it is our own server that calls
        return self.steerline.readouts

    @contextmanager
    def _counted_with_the_weights(self) -> Iterator[None]:
        """Has vLLM size its KV cache around what is allocated here. On a CPU it measures the whole process."""
        if self.device.type == "cpu":
            yield
            return
        before = torch.accelerator.memory_allocated()
        yield
        self.model_runner.model_memory_usage += torch.accelerator.memory_allocated() - before
