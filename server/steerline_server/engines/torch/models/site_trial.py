"""Finds out which sites each layer of a model has, by running it while every site is edited."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from steerline_data.errors import SteerlineError
from steerline_data.sites import COMPONENTS, Component
from steerline_server.engines.torch.memory import is_out_of_memory
from steerline_server.engines.torch.models.architectures import attention_heads, decoder_blocks
from steerline_server.engines.torch.models.block_sites import BlockSites, submodule
from steerline_server.engines.torch.models.own_pass import FAILURES, trial_tokens
from steerline_server.engines.torch.models.qkv_trial import FoundQkv, find_qkv
from steerline_server.engines.torch.models.sites import ModelSites

_TRIAL_TOKENS = 6
# The trial edits each site by multiplying its states by one of these.
_RESID_MID_FACTOR = 1.25
_OTHER_FACTOR = 0.8
_SUM_TOLERANCE = 0.02  # as a share of the terms' norms. Rounding in half precision takes a third of it.

_LayerWidths = dict[Component, int]  # of one layer's sites


class _EditedStates(NamedTuple):
    """A site's states in the trial, [tokens, width] in float32."""

    before: torch.Tensor
    after: torch.Tensor


@dataclass
class _BlockTrial:
    states: dict[Component, _EditedStates] = field(default_factory=dict)
    late_addends: list[torch.Tensor] = field(default_factory=list)  # as `BlockSites` has them, each [tokens, hidden]
    late_factor: float = 1.0


@torch.inference_mode()
def find_sites(model: PreTrainedModel, candidates: Sequence[BlockSites]) -> ModelSites:
    """Returns the sites of the first candidate whose two sums hold in every block, while every site is edited:

        resid_mid = resid_pre + attn_out,  resid_post = resid_mid + mlp_out

    So a model never gets a site that is not what its name says, as `resid_mid` in a parallel block would not be.
    In Gemma 4 the second sum has a late addend, and is then multiplied by a late factor.
    """
    config = model.config.get_text_config()
    blocks = decoder_blocks(model)
    heads = attention_heads(config)
    for block_sites in _attempts(blocks, candidates):
        multiplier = float(getattr(config, block_sites.multiplier)) if block_sites.multiplier else 1.0
        sites = ModelSites(block_sites, widths={}, heads=heads, multiplier=multiplier)
        trials = _run_trial(model, blocks, sites)
        if not trials:
            continue
        has_sums = block_sites.attn_out is not None
        if not has_sums or all(_sums_hold(trial) for trial in trials):
            return _with_widths(model, sites, [_widths(trial, heads) for trial in trials])
    return ModelSites(BlockSites(), widths={"resid_post": config.hidden_size}, heads=0)


def _with_widths(model: PreTrainedModel, sites: ModelSites, layers: list[_LayerWidths]) -> ModelSites:
    """Adds each layer's sites, with `q`, `k` and `v` where they pass their own trial."""
    heads_widths = {layer: widths["heads"] for layer, widths in enumerate(layers) if "heads" in widths}
    qkv = _tried_qkv(model, sites, heads_widths)
    if qkv:
        for layer, of_qkv in qkv.widths.items():
            layers[layer] |= of_qkv
    if len(set(heads_widths.values())) > 1:  # so the layers may differ in their number of heads, which `q` proves
        for layer in heads_widths:
            if "q" not in layers[layer]:
                del layers[layer]["heads"]

    first_widths: _LayerWidths = {}
    layer_widths: dict[Component, tuple[int, ...]] = {}
    for component in COMPONENTS:
        by_layer = tuple(widths.get(component, 0) for widths in layers)
        if any(by_layer):
            first_widths[component] = next(width for width in by_layer if width)
        if len(set(by_layer)) > 1:
            layer_widths[component] = by_layer
    return sites._replace(widths=first_widths, layer_widths=layer_widths, qkv=qkv.layout if qkv else None)


def _tried_qkv(model: PreTrainedModel, sites: ModelSites, heads_widths: dict[int, int]) -> FoundQkv | None:
    if not heads_widths:  # which is the site that their trial watches
        return None
    try:
        return find_qkv(model, sites.block.module("heads"), sites.heads, heads_widths)
    except FAILURES as error:
        if is_out_of_memory(error):
            raise
        return None


def _attempts(blocks: torch.nn.ModuleList, candidates: Sequence[BlockSites]) -> Iterator[BlockSites]:
    """Yields the sets of sites to try, the fullest first."""
    fitting = [
        candidate
        for candidate in candidates
        if _all_have(blocks, candidate, "attn_out") and _all_have(blocks, candidate, "mlp_out")
    ]
    for candidate in fitting:
        yield candidate
        if candidate.resid_mid is not None:
            yield replace(candidate, resid_mid=None)  # for a block that runs attention and the MLP in parallel
    if fitting:
        yield replace(fitting[0], attn_out=None, resid_mid=None, mlp_out=None)  # `heads` and `neurons` are in no sum
    yield BlockSites()  # only the stream between the blocks


def _all_have(blocks: torch.nn.ModuleList, sites: BlockSites, component: Component) -> bool:
    return all(sites.module_in(block, component) is not None for block in blocks)


def _run_trial(model: PreTrainedModel, blocks: torch.nn.ModuleList, sites: ModelSites) -> list[_BlockTrial] | None:
    """Runs the model while every site is edited. Returns each block's states, or None if the model cannot be so run."""

    def edit(trial: _BlockTrial, component: Component, states: torch.Tensor) -> None:
        if len(states) != _TRIAL_TOKENS or component in trial.states:
            raise SteerlineError("it is not one state for each token")
        before = states.to(torch.float32, copy=True)
        states.mul_(_RESID_MID_FACTOR if component == "resid_mid" else _OTHER_FACTOR)
        trial.states[component] = _EditedStates(before, after=states.to(torch.float32, copy=True))

    def keep_addend(trial: _BlockTrial, module: object, args: object, output: torch.Tensor) -> None:
        trial.late_addends.append(output.reshape(_TRIAL_TOKENS, -1).to(torch.float32, copy=True))

    tokens = trial_tokens(model, _TRIAL_TOKENS)
    trials = [_BlockTrial() for _ in blocks]
    try:
        with ExitStack() as hooks:
            for block, trial in zip(blocks, trials, strict=True):
                present = [each for each in COMPONENTS if sites.block.module_in(block, each) is not None]
                callbacks = {component: partial(edit, trial, component) for component in present}
                hooks.enter_context(sites.hooks(block, callbacks))
                adds_late = submodule(block, sites.block.late_addend)
                if adds_late is not None:
                    hooks.enter_context(adds_late.register_forward_hook(partial(keep_addend, trial)))
                if sites.block.late_factor:
                    trial.late_factor = float(getattr(block, sites.block.late_factor))
            model(input_ids=tokens[None], use_cache=False)
    except (SteerlineError, *FAILURES) as error:
        if is_out_of_memory(error):
            raise
        return None
    return trials


def _sums_hold(trial: _BlockTrial) -> bool:
    """Says whether each total, before its own edit, is the sum of its terms after theirs."""
    states = trial.states
    if any(component not in states for component in ("resid_pre", "attn_out", "mlp_out", "resid_post")):
        return False
    terms = [states["resid_pre"].after, states["attn_out"].after]
    if "resid_mid" in states:
        if not _is_sum(states["resid_mid"].before, terms):
            return False
        terms = [states["resid_mid"].after]
    terms += [states["mlp_out"].after, *trial.late_addends]
    return _is_sum(states["resid_post"].before, [term * trial.late_factor for term in terms])


def _is_sum(total: torch.Tensor, terms: list[torch.Tensor]) -> bool:
    added = torch.stack(terms)  # [terms, tokens, hidden]
    error = (added.sum(0) - total).norm(dim=-1)  # [tokens]
    allowed = _SUM_TOLERANCE * added.norm(dim=-1).sum(0)
    return bool((error <= allowed).all())


def _widths(trial: _BlockTrial, heads: int) -> _LayerWidths:
    widths = {component: states.before.shape[1] for component, states in trial.states.items()}
    if "heads" in widths and (not heads or widths["heads"] % heads):  # it cannot be cut into heads
        del widths["heads"]
    return widths
