"""Our addition to vLLM's worker: follows its requests, and steers and reads each step."""

from typing import TYPE_CHECKING

import msgspec
import torch
from vllm.distributed import get_tp_group, get_world_group
from vllm.model_executor.layers.logits_processor import LogitsProcessor

from steerline_data.errors import SteerlineError
from steerline_server.engines.vllm.options import PluginOptions, is_eager, model_info
from steerline_server.engines.vllm.payloads import Instructions
from steerline_server.engines.vllm.plugin import runner_v1, runner_v2
from steerline_server.engines.vllm.plugin.blocks import clear_new_blocks
from steerline_server.engines.vllm.plugin.hooks import LayerHook, attach, decoder_layers
from steerline_server.engines.vllm.plugin.reader import RequestReads, StepReader
from steerline_server.engines.vllm.plugin.steering import RequestEdits, SteeringTables, StepBatch

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.model_executor.models import VllmModelForTextGeneration
    from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner as SecondRunner
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner as FirstRunner
    from vllm.v1.worker.gpu_worker import Worker as Base
else:
    Base = object


class WorkerMixin(Base):  # type: ignore[misc]
    def load_model(self, *args: object, **named: object) -> None:
        super().load_model(*args, **named)
        _check_all_workers_steer()
        self.steerline = SteeredRunner(self.model_runner, self.vllm_config)  # before the warm-up traces the model

    def initialize_from_config(self, kv_cache_config: "KVCacheConfig") -> None:
        clear_new_blocks(kv_cache_config)
        super().initialize_from_config(kv_cache_config)

    def take_steerline_reports(self) -> bytes:
        """Returns what this worker has read since the last call. Our server calls it through `collective_rpc`."""
        return bytes(msgspec.msgpack.encode(self.steerline.reader.take()))


class SteeredRunner:
    """Hooks the model of one of vLLM's model runners, and wraps the runner's steps to feed and read those hooks."""

    def __init__(self, runner: "FirstRunner | SecondRunner", config: "VllmConfig") -> None:
        options = PluginOptions.of(config)
        info = model_info(config)
        model = runner.get_model()
        layers = decoder_layers(model, info.layers)
        tokens = config.scheduler_config.max_num_batched_tokens
        self._layers = range(min(layers), max(layers) + 1)
        self._max_steers = options.max_steers
        self._device = runner.device
        self._eager = is_eager(config)

        tables = SteeringTables(len(layers), self._max_steers, tokens, options.max_effects, info.hidden, self._device)
        kept_at = torch.zeros(tokens, dtype=torch.int64, device=self._device)
        self._tables = tables
        self._hooks: dict[int, LayerHook] = {}
        for index, (number, layer) in enumerate(layers.items()):
            states = kept_at.new_zeros(1 + options.max_read_tokens, info.hidden, dtype=config.model_config.dtype)
            self._hooks[number] = LayerHook(tables.effects[:, index], tables.directions, tables.terms, kept_at, states)
            attach(layer, self._hooks[number])
        if self._device.type != "cpu":  # so that the KV cache is sized around our tensors
            held = [tables.effects, tables.directions, *(hook.states for hook in self._hooks.values())]
            runner.model_memory_usage += sum(tensor.nbytes for tensor in held)

        # These two are by vLLM's id of a request, and lack those that have no edits here, or nothing to read.
        self.edits: dict[str, RequestEdits] = {}
        self.reads: dict[str, RequestReads] = {}
        self.reader = StepReader(self._hooks, kept_at)
        # Every rank of a tensor-parallel group holds the whole stream. One reports it.
        self._is_reporter = get_tp_group().rank_in_group == 0
        self._in_real_step = False  # and not in a warm-up, or a step without tokens

        self._wrap_runner(runner)
        if options.reads:
            self._wrap_head(model)

    def _wrap_runner(self, runner: "FirstRunner | SecondRunner") -> None:
        self._original_execute_model = runner.execute_model
        runner.execute_model = self._execute_model
        if hasattr(runner, "prepare_inputs"):
            runner_v2.on_batch(runner, self._prepare)
        else:
            runner_v1.on_batch(runner, self._prepare)

    def _wrap_head(self, model: "VllmModelForTextGeneration") -> None:
        _check_head(model)
        self._head_dtypes = {head: head.head_dtype for head in model.modules() if isinstance(head, LogitsProcessor)}
        self._original_compute_logits = model.compute_logits
        model.compute_logits = self._compute_logits

    def _execute_model(self, scheduler_output: "SchedulerOutput", *args: object, **named: object) -> object:
        for finished in scheduler_output.finished_req_ids:
            self.edits.pop(finished, None)
            self.reads.pop(finished, None)
        for request in scheduler_output.scheduled_new_reqs:
            self._add(request)
        self._in_real_step = False
        output = self._original_execute_model(scheduler_output, *args, **named)
        if self._in_real_step and self._is_reporter:
            self.reader.read_hooks()
        return output

    def _add(self, request: "NewRequestData") -> None:
        if request.req_id in self.edits or request.req_id in self.reads:
            return  # the second runner gets a preempted request as a new one
        instructions = Instructions.of(request.sampling_params) if request.sampling_params else None
        if instructions is None:
            return
        edits = RequestEdits(instructions, self._layers, self._max_steers)
        if edits.edits:
            self.edits[request.req_id] = edits
        if instructions.ticket:
            length = len(request.prompt_token_ids)
            self.reads[request.req_id] = RequestReads(
                instructions, length, edits.column_of_edit, self._layers, self._device
            )

    def _prepare(self, batch: StepBatch) -> None:
        self._in_real_step = True
        steer_counts = self._tables.fill(batch, [self.edits.get(id) for id in batch.request_ids])
        layers_read = self.reader.plan(batch, [self.reads.get(id) for id in batch.request_ids])
        if self._eager:  # the hooks may then skip what this step does not need
            for (layer, hook), steer_count in zip(self._hooks.items(), steer_counts, strict=True):
                hook.steer_count = steer_count
                hook.keeps_states = layer in layers_read

    def _compute_logits(self, *args: object, **named: object) -> torch.Tensor:
        scoring = self._in_real_step and self.reader.wants_logits
        for head, dtype in self._head_dtypes.items():
            head.head_dtype = torch.float32 if scoring else dtype  # in bfloat16, a logit near 20 is a multiple of 1/8
        logits: torch.Tensor = self._original_compute_logits(*args, **named)
        if scoring and self._is_reporter:
            self.reader.read_logits(logits)
        return logits


def _check_all_workers_steer() -> None:
    """Meets the other workers. One that was started without the plugin fails here, and cannot run unsteered."""
    world = get_world_group()
    if world.world_size > 1:
        torch.distributed.all_gather_object([None] * world.world_size, "steerline", group=world.cpu_group)


def _check_head(model: torch.nn.Module) -> None:
    for name, module in model.named_modules():
        method = getattr(module, "quant_method", None)
        if name.endswith("lm_head") and method and not type(method).__name__.startswith("Unquantized"):
            raise SteerlineError("scores need float32 logits, which vLLM cannot compute from a quantised lm_head")
