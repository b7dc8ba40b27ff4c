"""The interface between the service and an engine: checked items in, numbers out."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from dataclasses import dataclass, field

from steerline_data.errors import SteerlineError
from steerline_data.layers import LayerSpec, format_layers, model_layers, parse_layers
from steerline_data.sites import KV_SITES, Component, HeadSpec, Site, SiteWidths, check_heads, check_site
from steerline_data.steer import OPS
from steerline_server.engines.costs import Costs
from steerline_server.engines.edits.edit import CaseList
from steerline_server.engines.generation import Generation, SampledToken, Stream
from steerline_server.engines.items import Item
from steerline_server.engines.outputs import BatchOutput
from steerline_server.engines.readouts.attribution import PairReadout
from steerline_server.engines.readouts.choices import Choices
from steerline_server.engines.readouts.reply_likelihood import SteeredText

Pause = Callable[[], None]  # lets the scheduler run another batch, or abandon this one by raising
Following = Callable[[], Sequence[Item]]  # takes the next bulk batch from the scheduler's queue


def never_pause() -> None:
    """The `Pause` of a batch that nothing may interrupt."""


def nothing_follows() -> Sequence[Item]:
    """The `Following` of a batch after which there is nothing to plan."""
    return ()


@dataclass(frozen=True)
class ModelInfo:
    """The proto's InfoResponse describes the fields."""

    model: str
    revision: str
    architecture: str
    layers: int
    hidden: int
    vocabulary: int
    max_tokens: int
    dtype: str
    engine: str
    path: str
    device: str
    site_widths: Mapping[Component, int]
    heads: int = 0
    kv_heads: int = 0
    attention_layers: tuple[int, ...] = ()  # those whose attention weights can be read
    module_outputs: bool = True  # attention and the MLP add to the stream just what their modules return
    rank_one_only: bool = False  # every other operator must be made of rank-1 edits, or refused
    rope_switch: int = 0  # the length past which LongRoPE changes its frequencies
    path_reason: str = ""
    kernels: tuple[str, ...] = ()
    kernels_reason: str = ""
    weights_dtype: str = ""
    operators: tuple[str, ...] = (*OPS, "subspace", "feature_add", "feature_clamp", "patch")
    readouts: tuple[str, ...] = ("choices", "states", "sample", "nll", "kl", "lens", "features")
    refusals: Mapping[str, str] = field(default_factory=dict)  # for what the engine has, and this model cannot use
    site_remedies: Mapping[str, str] = field(default_factory=dict)  # how to get a site that it lacks, if there is a way
    layer_widths: Mapping[Component, tuple[int, ...]] = field(default_factory=dict)

    @property
    def by_layer(self) -> SiteWidths:
        return SiteWidths(self.site_widths, self.layer_widths, self.heads)

    def site(self, layer: int, component: str, heads: HeadSpec = ()) -> Site:
        """Returns the site, or refuses one that the model, the engine or the layer lacks."""
        checked = self._checked_component(component)
        if not self.by_layer.at(layer, checked):
            raise SteerlineError(
                f"layer {layer} of {self.model} has no site {component!r}; "
                f"choose among the layers {format_layers(self.layers_with(component))}"
            )
        return Site(layer, checked, checked_heads(heads, checked, self.by_layer.heads_at(layer, checked)))

    def sites(self, layers: LayerSpec, component: str, heads: HeadSpec = ()) -> tuple[Site, ...]:
        """Returns the site at each of the layers, as `site` does. "all" stands for those that have it."""
        chosen = self.layers_with(component) if parse_layers(layers) == "all" else model_layers(layers, self.layers)
        return tuple(self.site(layer, component, heads) for layer in chosen)

    def layers_with(self, component: str) -> tuple[int, ...]:
        """Returns the layers that have the site, or refuses one that none has."""
        return self.by_layer.layers_with(self._checked_component(component), range(self.layers))

    def check_alike(self, sites: Sequence[Site], describe: Callable[[Site], str]) -> None:
        """Refuses one site at several layers, unless `describe` says the same of each, such as its width."""
        layers_by_shape: dict[str, list[int]] = {}
        for site in sites:
            layers_by_shape.setdefault(describe(site), []).append(site.layer)
        if len(layers_by_shape) > 1:
            groups = [f"{shape} at the layers {format_layers(layers)}" for shape, layers in layers_by_shape.items()]
            raise SteerlineError(
                f"the site {sites[0].component!r} of {self.model} has {', and '.join(groups)}; "
                "choose the layers of one kind for each call"
            )

    def shape_of(self, site: Site) -> str:
        """Describes the whole site, for an error."""
        width = self.width(site.whole)
        heads = self.by_layer.heads_at(site.layer, site.component)
        return f"{heads} x {width // heads} numbers" if heads else f"{width} numbers"

    def parts_of(self, site: Site) -> str:
        """Says how many heads or neurons the site has, for an error."""
        return f"{self.heads_at(site)} {'neuron' if site.component == 'neurons' else 'head'}(s)"

    def heads_at(self, site: Site) -> int:
        """Returns the number of parts that `Site.heads` indexes: heads, or neurons. Other sites have 0."""
        return self.by_layer.parts_at(site.layer, site.component)

    def require(self, name: str) -> None:
        """Refuses an operator or a readout that the engine lacks."""
        if name in self.refusals:
            raise SteerlineError(self.refusals[name])
        if name not in (*self.operators, *self.readouts):
            raise SteerlineError(f"the {self.engine} engine does not support {name!r}; use the torch engine")

    def is_past_rope_switch(self, length: int) -> bool:
        """LongRoPE changes its frequencies for every token of a sequence, once that is longer than its switch."""
        return 0 < self.rope_switch < length

    def width(self, site: Site) -> int:
        whole = self.by_layer.at(site.layer, site.component)
        if not site.heads:
            return whole
        return whole // self.heads_at(site) * len(site.heads)

    def _checked_component(self, component: str) -> Component:
        if component not in self.site_widths:
            subject = "the vllm engine" if self.engine == "vllm" else self.model
            lack = f"{subject} has no site {component!r}; its sites are {', '.join(self.site_widths)}"
            if remedy := self.site_remedies.get(component):
                lack += f"; {remedy}"
            raise SteerlineError(lack)
        return check_site(component)


def checked_heads(heads: HeadSpec, component: Component, count: int) -> tuple[int, ...]:
    """Returns the heads that a user has chosen at a site, or refuses any beyond the `count` that it has."""
    chosen = check_heads(heads, component)
    if chosen and max(chosen) >= count:
        kind = "key-value heads" if component in KV_SITES else "heads"
        raise SteerlineError(f"head {max(chosen)} is out of range; this model's {kind} are 0-{count - 1}")
    return chosen


@dataclass(frozen=True)
class CacheInfo:
    """The proto's CacheInfo describes the fields."""

    kv_cache_bytes: int = 0
    prefix_cache_bytes: int = 0
    used_bytes: int = 0
    queried_tokens: int = 0
    hit_tokens: int = 0


class OutOfMemory(Exception):
    """The device cannot hold this batch. A smaller one may fit."""


class Engine(ABC):
    """Every engine is a SteppedEngine or a SelfDrivenEngine, which differ in who runs the loop of a generation."""

    info: ModelInfo
    batch_tokens: int  # the budget that suits the device
    default_prompt_tokens: int  # the limit on a prompt, unless the server is given one
    longest_generation: int  # the most tokens that it has room for in one generation, with its prompt
    costs: Costs

    @abstractmethod
    def run(self, items: Sequence[Item], pause: Pause, following: Following = nothing_follows) -> BatchOutput:
        """Computes each item's readouts.

        Calls `pause` wherever another `run` may safely start and finish. It may ask once for the `following`
        batch, to plan it while the device is busy. That batch must then be run, if only to be left at its first pause.
        """

    @abstractmethod
    def cache_info(self) -> CacheInfo:
        """Returns the budgets and the use of the KV pool. Any thread may call it."""

    def check_gradient_fits(self, work: SteeredText | PairReadout) -> None:
        """Refuses work whose gradient could never fit in memory, before it is queued. Any thread may call it.

        Only an engine that has the readout "gradients" is asked.
        """
        raise NotImplementedError

    def is_alive(self) -> bool:
        """Tries the smallest of items. A refusal is an answer: only an engine that fails unexpectedly is dead."""
        smallest = Item(tokens=(0,), cases=CaseList([()]), readouts=(Choices(((0,),)),))
        try:
            self.run([smallest], never_pause)
        except Exception as error:
            return isinstance(error, OutOfMemory | SteerlineError)
        return True


class SteppedEngine(Engine):
    """The scheduler puts each step of a generation into a batch, as one more item."""

    @abstractmethod
    def stream(self, generation: Generation) -> Stream:
        """Makes the generation's stream, or refuses one that could never fit. Any thread may call it."""


class SelfDrivenEngine(Engine):
    """The engine runs the loop of a generation itself, and the scheduler only passes the tokens on."""

    @abstractmethod
    def generate(self, generation: Generation, backlog: int) -> AsyncGenerator[SampledToken]:
        """Yields the generation's tokens.

        Closing the generator ends the work. So does leaving over `backlog` tokens unread, with an error.
        """
