"""Attaches hooks at the sites of a decoder block, and finds out which sites a model has."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedModel

from steerline_data.errors import SteerlineError
from steerline_data.sites import COMPONENTS, QKV, Component, head_count
from steerline_server.engines.edits.arithmetic import rounded
from steerline_server.engines.torch.memory import is_out_of_memory
from steerline_server.engines.torch.models.architectures import attention_heads, decoder_blocks
from steerline_server.engines.torch.models.block_sites import BlockSites
from steerline_server.engines.torch.models.own_pass import FAILURES, StatesFirst, trial_tokens
from steerline_server.engines.torch.models.qkv import Projection, QkvLayout
from steerline_server.engines.torch.models.qkv_trial import find_qkv

# Is called with a site's states, [tokens, width], and may change them in place. Autograd follows that change.
StatesCallback = Callable[[torch.Tensor], None]

_INPUT_SITES = ("resid_pre", "heads", "resid_mid", "neurons")  # their modules' inputs; the other sites are outputs
_TRIAL_TOKENS = 6
# The trial edits each site by multiplying its states by one of these.
_RESID_MID_FACTOR = 1.25
_OTHER_FACTOR = 0.8
_SUM_TOLERANCE = 0.02  # as a share of the terms' norms. Rounding in half precision takes a third of it.


class ModelSites(NamedTuple):
    block: BlockSites
    widths: dict[Component, int]  # of the sites that the model has
    heads: int  # how many attention heads there are, or 0
    multiplier: float = 1.0  # by which a block scales what attention and the MLP return, as it adds that to the stream
    qkv: QkvLayout | None = None  # if the model has the sites q, k and v
    attention_layers: tuple[int, ...] = ()  # whose attention weights can be read. That depends on the model's path.

    @property
    def kv_heads(self) -> int:
        return self.qkv.kv_heads if self.qkv else 0

    def heads_at(self, component: Component) -> int:
        """Returns the number of parts that `Site.heads` indexes: heads, or neurons. Other sites have 0."""
        if component == "neurons":
            return self.widths[component]
        return head_count(component, self.heads, self.kv_heads)

    def projection(self, block: torch.nn.Module, component: Component) -> Projection:
        """Returns the linear module that now makes the block's `q`, `k` or `v`, and where that is in its outputs."""
        assert self.qkv is not None
        return self.qkv.projection(block, component)

    @contextmanager
    def hooks(self, block: torch.nn.Module, callbacks: Mapping[Component, StatesCallback]) -> Iterator[None]:
        """Has the block call each callback with its site's states, until the context ends."""
        with ExitStack() as hooks:
            for component, callback in callbacks.items():
                hooks.enter_context(self._attach(block, component, callback))
            yield

    def _attach(self, block: torch.nn.Module, component: Component, callback: StatesCallback) -> RemovableHandle:
        if component in QKV:
            assert self.qkv is not None
            return self.qkv.attach(block, component, callback)
        module = block.get_submodule(self.block.module(component))
        if component in _INPUT_SITES:
            hook = partial(_on_input, callback, component)
            # It goes before the hook that rounds a module's input, so that it edits the stream itself.
            return module.register_forward_pre_hook(hook, prepend=True)
        if component != "resid_post" and self.multiplier != 1:
            callback = partial(_as_added_to_the_stream, callback, self.multiplier)
        return module.register_forward_hook(partial(_on_output, callback))


def _on_input(callback: StatesCallback, component: Component, module: object, args: StatesFirst) -> StatesFirst:
    states, *other_args = args
    if component == "resid_pre":  # also the output of the block before, which an edit here must leave as it is
        states = states.to(torch.float32, copy=True)
    elif component != "resid_mid":
        states = _free_to_change(states)
    return _called_on_rows(callback, states), *other_args


def _on_output(
    callback: StatesCallback, module: object, args: object, output: torch.Tensor | StatesFirst
) -> torch.Tensor | StatesFirst:
    if isinstance(output, torch.Tensor):
        return _called_on_rows(callback, _free_to_change(output))
    states, *other_outputs = output
    return _called_on_rows(callback, _free_to_change(states)), *other_outputs


def _free_to_change(states: torch.Tensor) -> torch.Tensor:
    """Returns a copy under autograd, which needs ReLU's output as it was, and lets no custom function's view change."""
    return states.clone() if states.requires_grad else states


def _called_on_rows(callback: StatesCallback, states: torch.Tensor) -> torch.Tensor:
    """Calls the callback with the states as [tokens, width], and returns them, as it left them, in their own shape."""
    # This is a view wherever it can be. At `resid_mid` it must be: the block adds its MLP's output to this very tensor.
    rows = states.reshape(-1, states.shape[-1])
    callback(rows)
    return rows.view(states.shape)


def _as_added_to_the_stream(callback: StatesCallback, multiplier: float, output: torch.Tensor) -> None:
    """Calls the callback with `output * multiplier`, and changes `output` so that the block adds the edited states."""
    added = output.float() * multiplier
    edited = added.clone()
    callback(edited)
    if edited.requires_grad:  # the choice below would pass no gradient to an edit that is as yet zero
        output.copy_(edited / multiplier)
        return
    # What was not edited keeps its bits, which multiplying and dividing could change.
    output.copy_(torch.where(edited == added, output, rounded(edited / multiplier, output.dtype)))


class _EditedStates(NamedTuple):
    """A site's states in the trial, [tokens, width] in float32."""

    before: torch.Tensor
    after: torch.Tensor


_BlockTrial = dict[Component, _EditedStates]


@torch.inference_mode()
def find_sites(model: PreTrainedModel, candidates: Sequence[BlockSites]) -> ModelSites:
    """Returns the sites of the first candidate whose two sums hold in a trial, in which every site is edited:

        resid_mid = resid_pre + attn_out,  resid_post = resid_mid + mlp_out

    So a model never gets a site that is not what its name says, as `resid_mid` in a parallel block would not be.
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
            return _with_qkv(model, sites._replace(widths=_widths(trials, heads)))
    return ModelSites(BlockSites(), widths={"resid_post": config.hidden_size}, heads=0)


def _with_qkv(model: PreTrainedModel, sites: ModelSites) -> ModelSites:
    """Adds `q`, `k` and `v`, if they pass their own trial, which watches the site `heads`."""
    if "heads" not in sites.widths:
        return sites
    head_width = sites.widths["heads"] // sites.heads
    try:
        qkv = find_qkv(model, sites.block.module("heads"), sites.heads, head_width)
    except FAILURES as error:
        if is_out_of_memory(error):
            raise
        return sites
    if qkv is None:
        return sites
    widths = sites.widths | {component: qkv.heads_at(component) * head_width for component in QKV}
    in_order = {component: widths[component] for component in COMPONENTS if component in widths}
    return sites._replace(widths=in_order, qkv=qkv)


def _attempts(blocks: torch.nn.ModuleList, candidates: Sequence[BlockSites]) -> Iterator[BlockSites]:
    """Yields the sets of sites to try, the fullest first."""
    fitting = [
        candidate
        for candidate in candidates
        if _all_have(blocks, candidate.attn_out) and _all_have(blocks, candidate.mlp_out)
    ]
    for candidate in fitting:
        yield candidate
        if candidate.resid_mid is not None:
            yield replace(candidate, resid_mid=None)  # for a block that runs attention and the MLP in parallel
    if fitting:
        yield replace(fitting[0], attn_out=None, resid_mid=None, mlp_out=None)  # `heads` and `neurons` are in no sum
    yield BlockSites()  # only the stream between the blocks


def _all_have(blocks: torch.nn.ModuleList, path: str | None) -> bool:
    return all(path in dict(block.named_modules()) for block in blocks)


def _run_trial(model: PreTrainedModel, blocks: torch.nn.ModuleList, sites: ModelSites) -> list[_BlockTrial] | None:
    """Runs the model while every site is edited. Returns each block's states, or None if the model cannot be so run."""

    def edit(trial: _BlockTrial, component: Component, states: torch.Tensor) -> None:
        if len(states) != _TRIAL_TOKENS or component in trial:
            raise SteerlineError("it is not one state for each token")
        before = states.to(torch.float32, copy=True)
        states.mul_(_RESID_MID_FACTOR if component == "resid_mid" else _OTHER_FACTOR)
        trial[component] = _EditedStates(before, after=states.to(torch.float32, copy=True))

    tokens = trial_tokens(model, _TRIAL_TOKENS)
    components = [component for component in COMPONENTS if _all_have(blocks, sites.block.module_or_none(component))]
    trials: list[_BlockTrial] = [{} for _ in blocks]
    try:
        with ExitStack() as hooks:
            for block, trial in zip(blocks, trials, strict=True):
                callbacks = {component: partial(edit, trial, component) for component in components}
                hooks.enter_context(sites.hooks(block, callbacks))
            model(input_ids=tokens[None], use_cache=False)
    except (SteerlineError, *FAILURES) as error:
        if is_out_of_memory(error):
            raise
        return None
    return trials


def _sums_hold(trial: _BlockTrial) -> bool:
    if "resid_mid" not in trial:
        return _is_sum(trial, "resid_post", ["resid_pre", "attn_out", "mlp_out"])
    attention_adds = _is_sum(trial, "resid_mid", ["resid_pre", "attn_out"])
    mlp_adds = _is_sum(trial, "resid_post", ["resid_mid", "mlp_out"])
    return attention_adds and mlp_adds


def _is_sum(trial: _BlockTrial, total: Component, terms: list[Component]) -> bool:
    """Says whether the total, before its own edit, is the sum of the terms after theirs."""
    if any(component not in trial for component in (total, *terms)):
        return False
    added = torch.stack([trial[term].after for term in terms])  # [terms, tokens, hidden]
    error = (added.sum(0) - trial[total].before).norm(dim=-1)  # [tokens]
    allowed = _SUM_TOLERANCE * added.norm(dim=-1).sum(0)
    return bool((error <= allowed).all())


def _widths(trials: list[_BlockTrial], heads: int) -> dict[Component, int]:
    """Returns the width of each site that every block has, and at which all blocks are equally wide."""
    widths: dict[Component, int] = {}
    for component in COMPONENTS:
        if all(component in trial for trial in trials):
            distinct = {trial[component].before.shape[1] for trial in trials}
            if len(distinct) == 1:
                widths[component] = distinct.pop()
    if "heads" in widths and (not heads or widths["heads"] % heads):  # it cannot be cut into heads
        del widths["heads"]
    return widths
