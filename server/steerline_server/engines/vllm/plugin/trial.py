"""The check at the start: that the stream, and each site, is what we take it for in this model's code.

vLLM's layers differ in how they pass the stream on, and none says how. So the model makes a few passes without a
cache, in which each hook notes the states that it finds and leaves noise in their place. What the next hooks find must
then be the right sums of that noise. The weights play no part, so the check is as sharp for any of them.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group

from steerline_data.errors import SteerlineError
from steerline_data.sites import Component, Site
from steerline_server.engines.torch.models.block_sites import BlockSites, submodule
from steerline_server.engines.vllm.options import SITES, model_info
from steerline_server.engines.vllm.plugin.attaching import Hook, detach, results_of
from steerline_server.engines.vllm.plugin.layers import (
    NAMINGS,
    STREAM_SITES,
    Decoder,
    Wiring,
    attach_hooks,
    local_width,
)

# Runs the model on so many tokens, as vLLM does to measure its memory. Returns what would go to the unembedding.
DummyPass = Callable[[int], torch.Tensor | None]

_TOKENS = 6
_TOLERANCE = 0.02  # as a share of the expected states' norm. Rounding in half precision takes a quarter of it.
_NO_NAMES = BlockSites()
# The sets of sites to try. `heads` is in no sum: it need only reach attention's last product, once.
_SITE_SETS: list[Sequence[Component]] = [
    SITES,
    [site for site in SITES if site != "resid_mid"],  # for a block that runs attention and the MLP in parallel
    [*STREAM_SITES, "heads"],
]


class _Probe(Hook):
    """Notes the states that it finds, and leaves noise. All workers of a group make the same noise."""

    def __init__(self, width: int, in_halves: bool, noise: torch.Generator) -> None:
        super().__init__(width, in_halves)
        self._noise = noise
        self.calls: list[_Exchange] = []

    def run(self, states: torch.Tensor, residual: torch.Tensor | None) -> None:
        halves = [states] if residual is None else [states, residual]
        found = torch.stack(halves).float().sum(0)
        for half in halves:
            half.copy_(torch.randn(half.shape, generator=self._noise, device="cpu"))
        self.calls.append(_Exchange(found, left=torch.stack(halves).float().sum(0)))


class _Exchange(NamedTuple):
    """Each is [tokens, width], in float32."""

    found: torch.Tensor
    left: torch.Tensor


class _Pass(NamedTuple):
    exchanges: dict[Site, _Exchange]  # of each site that was reached once, with a state for each token
    output: torch.Tensor | None


class Trial:
    def __init__(self, model: torch.nn.Module, decoder: Decoder, config: VllmConfig, dummy_pass: DummyPass) -> None:
        self._model = model
        self._decoder = decoder
        self._dummy_pass = dummy_pass
        self._info = model_info(config)
        self._dtype = config.model_config.dtype
        self._tokens = min(_TOKENS, config.scheduler_config.max_num_batched_tokens)
        text_config = config.model_config.hf_text_config
        # By which a layer scales what attention and the MLP return, as Granite's do.
        self.multiplier = float(getattr(text_config, "residual_multiplier", 1.0))
        # What `heads` may measure, if it has as many heads as we are told. Gemma 4's layers are of two widths.
        self._heads_widths = {self._info.site_widths["heads"]}
        for layer_config in text_config.per_layer_config:
            if head_width := getattr(layer_config, "head_dim", None):
                self._heads_widths.add(self._info.heads * head_width)

    def find_stream(self) -> Wiring:
        """Returns the wiring of the layers' own inputs and outputs, or refuses a model that has no one stream."""
        widths = self._widths(_NO_NAMES, STREAM_SITES)
        if self._decoder.is_vllms_own:
            for in_halves in (True, False):
                wiring = Wiring(in_halves, _NO_NAMES, widths)
                if self._silent_layers_pass_the_stream_on(wiring):
                    return wiring
            model = type(self._model).__name__
            raise SteerlineError(
                f"Steerline cannot find the residual stream in vLLM's {model} in {self._info.dtype}; "
                "run it on transformers' code, with --model-impl transformers"
            )
        wiring = Wiring(in_halves=False, naming=_NO_NAMES, widths=widths)  # as those sites are defined
        if self._run(wiring).exchanges.keys() != widths.keys():
            raise SteerlineError(f"the layers of {self._info.model} do not pass on one residual stream")
        return wiring

    def find_inner_sites(self, stream: Wiring) -> Wiring:
        """Returns the wiring with the most sites that the layers really have."""
        for wiring in self._attempts(stream):
            layers = self._decoder.layers
            late_addends = [submodule(layer, wiring.naming.late_addend) for layer in layers.values()]
            with _silenced(module for module in late_addends if module is not None):
                exchanges = self._run(wiring).exchanges
            if all(self._sums_hold(exchanges, number, wiring) for number in layers):
                return replace(wiring, widths={site: wiring.widths[site] for site in exchanges})
        return stream

    def find_final_norm(self, stream: Wiring) -> torch.nn.Module | None:
        """Returns the module that takes the last layer's output to the model's own, if this worker has one."""
        norms_run = []
        with ExitStack() as hooks:
            for module in filter(_is_norm, self._decoder.owner.children()):
                hooks.enter_context(module.register_forward_hook(lambda norm, args, output: norms_run.append(norm)))
            exchanges, output = self._run(stream)
        if not get_pp_group().is_last_rank or not norms_run or output is None:
            return None
        last_states = exchanges[Site(self._info.layers - 1)].left.to(self._dtype)
        with torch.inference_mode():
            expected = normed(norms_run[-1], last_states)
        return norms_run[-1] if _is_close(output.float(), expected.float()) else None

    def _silent_layers_pass_the_stream_on(self, wiring: Wiring) -> bool:
        """Says whether a layer whose sublayers all give zeros returns its input, and the next layer is given that."""
        layers = self._decoder.layers
        # A norm is left alone, since it may also add the stream's halves.
        with _silenced(module for layer in layers.values() for module in layer.children() if not _is_norm(module)):
            exchanges = self._run(wiring).exchanges
        if exchanges.keys() != wiring.widths.keys():
            return False
        for number, layer in layers.items():
            given = exchanges[Site(number, "resid_pre")].left
            if not _is_close(exchanges[Site(number)].found, given * _late_factor(layer)):
                return False
        for number, following in pairwise(layers):
            if not _is_close(exchanges[Site(following, "resid_pre")].found, exchanges[Site(number)].left):
                return False
        return True

    def _attempts(self, stream: Wiring) -> list[Wiring]:
        """Returns the wirings to try, the fullest first."""
        attempts: dict[Hashable, Wiring] = {}  # by the modules that they hook, of which many namings have the same
        for naming in NAMINGS:
            for components in _SITE_SETS:
                widths = self._widths(naming, components)
                modules = [naming.module_in(self._decoder.layers[site.layer], site.component) for site in widths]
                key = (*widths, *modules, naming.late_addend)
                attempts.setdefault(key, Wiring(stream.in_halves, naming, widths))
        return sorted(attempts.values(), key=lambda wiring: len(wiring.widths), reverse=True)

    def _widths(self, naming: BlockSites, components: Sequence[Component]) -> dict[Site, int]:
        """Returns the width of each of these sites for which a layer has a module. A sum needs both its terms."""
        widths = {}
        for number, layer in self._decoder.layers.items():
            modules = {component: naming.module_in(layer, component) for component in components}
            has_terms = modules.get("attn_out") is not None and modules.get("mlp_out") is not None
            for component, module in modules.items():
                site = Site(number, component)
                if component == "heads":
                    width = _input_width(module)
                    if width and width in self._heads_widths:
                        widths[site] = width
                elif component in STREAM_SITES or (module is not None and has_terms):
                    widths[site] = self._info.hidden
        return widths

    def _sums_hold(self, exchanges: Mapping[Site, _Exchange], number: int, wiring: Wiring) -> bool:
        """Checks that `resid_mid = resid_pre + attn_out` and `resid_post = resid_mid + mlp_out`, if it has those."""
        in_sums = [site for site in wiring.widths if site.layer == number and site.component != "heads"]
        if any(site not in exchanges for site in in_sums):
            return False
        at = {site.component: exchanges[site] for site in in_sums}
        if "attn_out" not in at:
            return True
        middle = at["resid_pre"].left + self.multiplier * at["attn_out"].left
        if "resid_mid" in at:
            if not _is_close(at["resid_mid"].found, middle):
                return False
            middle = at["resid_mid"].left
        total = middle + self.multiplier * at["mlp_out"].left
        return _is_close(at["resid_post"].found, total * _late_factor(self._decoder.layers[number]))

    def _run(self, wiring: Wiring) -> _Pass:
        noise = torch.Generator().manual_seed(0)
        probes = {}
        for site, width in wiring.widths.items():
            probes[site] = _Probe(local_width(site, width), wiring.in_halves_at(site.component), noise)
        modules = attach_hooks(self._decoder, wiring.naming, probes)
        with _uncompiled(self._model):
            output = self._dummy_pass(self._tokens)
        for module in modules:
            detach(module)

        exchanges = {}
        for site, probe in probes.items():
            if len(probe.calls) == 1 and probe.calls[0].found.shape == (self._tokens, probe.width):
                exchanges[site] = probe.calls[0]
        return _Pass(exchanges, output)


def normed(norm: torch.nn.Module, states: torch.Tensor) -> torch.Tensor:
    """Runs one of the model's norms. Some return the residual too, even when given none."""
    output = norm(states)
    result: torch.Tensor = output[0] if isinstance(output, tuple) else output
    return result


def _is_close(found: torch.Tensor, expected: torch.Tensor) -> bool:
    if found.shape != expected.shape:
        return False
    return bool((found - expected).norm() <= _TOLERANCE * expected.norm())  # a NaN fails too


def _is_norm(module: torch.nn.Module) -> bool:
    return "Norm" in type(module).__name__


def _input_width(module: torch.nn.Module | None) -> int:
    """Returns how much one of vLLM's linear layers takes on all workers together, and 0 for anything else."""
    linear = getattr(module, "base_layer", module)  # under LoRA
    return getattr(linear, "input_size", 0)


def _late_factor(layer: torch.nn.Module) -> float:
    """Returns the factor on a layer's whole output. Gemma 4 has one, in transformers' code too."""
    return float(getattr(layer, "layer_scalar", 1.0))


@contextmanager
def _silenced(modules: Iterable[torch.nn.Module]) -> Iterator[None]:
    """Has each of the modules give zeros."""

    def give_zeros(module: object, args: Sequence[object], named: Mapping[str, object], output: object) -> None:
        states, *_ = results_of(output, [*args, *named.values()])
        if isinstance(states, torch.Tensor):
            states.zero_()

    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(give_zeros, with_kwargs=True))
        yield


@contextmanager
def _uncompiled(model: torch.nn.Module) -> Iterator[None]:
    """Keeps vLLM from compiling the model with the probes in it, as it would on its first pass."""
    compilable: list[Any] = [module for module in model.modules() if not getattr(module, "do_not_compile", True)]
    for module in compilable:
        module.do_not_compile = True
    yield
    for module in compilable:
        module.do_not_compile = False
