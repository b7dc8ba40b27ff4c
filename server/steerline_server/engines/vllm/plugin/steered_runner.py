"""Hooks the model of one of vLLM's model runners, follows its requests, and feeds and reads the hooks in each step."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING

import torch
from vllm.distributed import get_world_group

from steerline_data.errors import SteerlineError
from steerline_data.sites import Site
from steerline_server.engines.vllm import options as plugin_options
from steerline_server.engines.vllm.options import PluginOptions, model_info, with_sites
from steerline_server.engines.vllm.payloads import Instructions, ModelParts
from steerline_server.engines.vllm.plugin import runner_v1, runner_v2
from steerline_server.engines.vllm.plugin.effect_table import EffectTable, RequestEdits
from steerline_server.engines.vllm.plugin.hooks import SiteHook, Tables
from steerline_server.engines.vllm.plugin.kept_states import KeptStates
from steerline_server.engines.vllm.plugin.layers import (
    OUTPUT_SITES,
    STREAM_SITES,
    Decoder,
    Wiring,
    attach_hooks,
    find_decoder,
    local_width,
)
from steerline_server.engines.vllm.plugin.readouts import Readouts
from steerline_server.engines.vllm.plugin.step_table import Entries, StepBatch, StepTable
from steerline_server.engines.vllm.plugin.trial import Trial

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner as SecondRunner
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner as FirstRunner


class SteeredRunner:
    def __init__(self, runner: "FirstRunner | SecondRunner", config: "VllmConfig") -> None:
        options = PluginOptions.of(config)
        adapter = runner_v2 if hasattr(runner, "prepare_inputs") else runner_v1
        model = runner.get_model()
        self._device = runner.device
        self.edits: dict[str, RequestEdits] = {}  # by vLLM's id of each request that has some on this worker
        self._in_real_step = False  # and not in a warm-up, or a step without tokens

        decoder = find_decoder(model, model_info(config).layers)
        trial = Trial(model, decoder, config, partial(adapter.dummy_pass, runner))
        stream = trial.find_stream()
        needs_inner_sites = not set(options.sites) <= set(STREAM_SITES)
        wiring = trial.find_inner_sites(stream) if needs_inner_sites else stream
        found = _found_by_all_workers(wiring)
        if options.sites_are_required:
            _check_has_sites(found, options, config)
        widths = {site: width for site, width in found.items() if site.component in options.sites}
        self._info = with_sites(model_info(config), widths)
        self._tables = self._make_tables(decoder, widths, options, config)
        self.readouts: Readouts | None = None
        if self._tables.kept is not None:
            self.readouts = Readouts(model, trial.find_final_norm(stream), self._tables.kept, self._info)
        has_head = self.readouts is not None and self.readouts.head is not None
        module_outputs = trial.multiplier == 1 and not wiring.naming.norms_outputs
        self.parts = ModelParts(list(widths.items()), module_outputs, has_head)

        self._attach_hooks(decoder, wiring, trial.multiplier)
        adapter.on_batch(runner, self._prepare)
        self._original_execute_model = runner.execute_model
        runner.execute_model = self._execute_model

    def _make_tables(
        self, decoder: Decoder, widths: Mapping[Site, int], options: PluginOptions, config: "VllmConfig"
    ) -> Tables:
        info = self._info
        sites = [site for site in widths if site.layer in decoder.layers]
        widest = max(widths.values())
        step = StepTable(sites, info.heads, options.max_steers, plugin_options.graph_tokens(config), self._device)
        kept = None
        if options.reads:
            # The shortest step has one token, which may be wanted at every site.
            places = max(options.max_read_tokens * len(decoder.layers), len(sites))
            kept = KeptStates(step.columns, places, widest, config.model_config.dtype, self._device)
        return Tables(step, EffectTable(options.max_effects, widest, self._device), kept)

    def _attach_hooks(self, decoder: Decoder, wiring: Wiring, output_multiplier: float) -> None:
        hooks = {}
        for site in self._tables.step.columns:
            width = local_width(site, wiring.widths[site])
            multiplier = output_multiplier if site.component in OUTPUT_SITES else 1.0
            hooks[site] = SiteHook(site, width, wiring.in_halves_at(site.component), multiplier, self._tables)
        attach_hooks(decoder, wiring.naming, hooks)

    def _execute_model(self, scheduler_output: "SchedulerOutput", *args: object, **named: object) -> object:
        for finished in scheduler_output.finished_req_ids:
            self.edits.pop(finished, None)
            if self.readouts:
                self.readouts.forget(finished)
        for request in scheduler_output.scheduled_new_reqs:
            self._add(request)
        self._in_real_step = False
        output = self._original_execute_model(scheduler_output, *args, **named)
        self._tables.step.end_step()
        if self._in_real_step and self.readouts:
            self.readouts.after_pass()
        return output

    def _add(self, request: "NewRequestData") -> None:
        instructions = Instructions.of(request.sampling_params) if request.sampling_params else None
        if instructions is None:
            return
        edits = RequestEdits(instructions, self._tables.step.columns)
        if edits.edits:
            self.edits[request.req_id] = edits
        if self.readouts:
            self.readouts.add(request.req_id, instructions, len(request.prompt_token_ids))

    def _prepare(self, batch: StepBatch) -> None:
        self._in_real_step = True
        spans = batch.spans()
        steered = {}  # each steered request's edits, and its span
        for name, span in zip(batch.request_ids, spans, strict=True):
            if name in self.edits:
                steered[self.edits[name]] = span
        self._tables.effects.load(list(steered))
        entries = [edits.entries(span) for edits, span in steered.items()]
        if self.readouts:
            entries.append(self.readouts.before_pass(batch.request_ids, spans))
        only_adds = all(edits.only_adds for edits in steered)
        self._tables.step.fill(Entries.joined(entries), int(batch.row_counts.sum()), only_adds)


def _found_by_all_workers(wiring: Wiring) -> dict[Site, int]:
    """Returns the width of each of the model's sites. Each stage of a pipeline has found those of its own layers.

    A worker that was started without the plugin fails at this meeting, and so cannot run unsteered.
    """
    world = get_world_group()
    found_by_each = [wiring.widths] * world.world_size
    if world.world_size > 1:
        torch.distributed.all_gather_object(found_by_each, wiring.widths, group=world.cpu_group)
    return {site: width for widths in found_by_each for site, width in widths.items()}


def _check_has_sites(found: Mapping[Site, int], options: PluginOptions, config: "VllmConfig") -> None:
    """Refuses a site that the user has asked for, unless every layer has it as the front end takes it to be."""
    expected = model_info(config)
    for component in options.sites:
        widths = {found.get(Site(layer, component)) for layer in range(expected.layers)}
        if widths != {expected.site_widths[component]}:
            raise SteerlineError(f"sites: {expected.model} does not have {component!r} alike at every layer")
