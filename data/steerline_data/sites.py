"""Sites: the places in a model at which states are read and steered. docs/steering.md defines each."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple, get_args

from steerline_data.errors import SteerlineError
from steerline_data.layers import LayerSpec, parse_layers

Component = Literal["resid_pre", "q", "k", "v", "heads", "attn_out", "resid_mid", "neurons", "mlp_out", "resid_post"]
COMPONENTS: tuple[Component, ...] = get_args(Component)  # in the order that a block computes them
DEFAULT_SITE: Component = "resid_post"
QKV: tuple[Literal["q", "k", "v"], ...] = ("q", "k", "v")
SITES_WITH_HEADS = (*QKV, "heads")
KV_SITES = ("k", "v")  # whose heads are the key-value heads
STREAM = "the residual stream"
_SPACES = {"q": "the queries", "k": "the keys", "v": "the values", "heads": "the heads", "neurons": "the neurons"}
HeadSpec = LayerSpec


class Site(NamedTuple):
    layer: int
    component: Component = DEFAULT_SITE
    heads: tuple[int, ...] = ()  # empty for all, as one vector. In a patch of "neurons", these are neurons.

    @property
    def fork_layer(self) -> int:
        """Returns the last layer whose block has finished when the site is reached; -1 for none."""
        return self.layer if self.component == "resid_post" else self.layer - 1

    @property
    def order(self) -> tuple[int, int]:
        """Returns a key that sorts sites as a forward pass reaches them."""
        return self.layer, COMPONENTS.index(self.component)

    @property
    def whole(self) -> "Site":
        """Returns the same site without its choice of heads."""
        return Site(self.layer, self.component)


class SiteWidths(NamedTuple):
    """Which layers of a model have each site, and how wide it is there."""

    of_sites: Mapping[Any, int]  # by site: its width at the first layer that has it
    by_layer: Mapping[Any, Sequence[int]]  # only for the sites that differ by layer: each layer's width, or 0
    heads: int  # the query heads of a layer

    def at(self, layer: int, site: str) -> int:
        """Returns the site's width at the layer, or 0 if the layer lacks it."""
        if site not in self.by_layer:
            return self.of_sites.get(site, 0)
        widths = self.by_layer[site]
        return widths[layer] if layer < len(widths) else 0

    def layers_with(self, site: str, layers: Iterable[int]) -> tuple[int, ...]:
        """Returns those of the layers that have the site."""
        return tuple(layer for layer in layers if self.at(layer, site))

    def heads_at(self, layer: int, site: str) -> int:
        """Returns how many heads the site has at the layer, which is 0 for most sites."""
        if site not in SITES_WITH_HEADS or not self.at(layer, site):
            return 0
        if site in KV_SITES:  # whose heads are as wide as the queries'
            return self.heads * self.at(layer, site) // self.at(layer, "q")
        return self.heads

    def parts_at(self, layer: int, site: str) -> int:
        """Returns the number of parts that `Site.heads` indexes: heads, or neurons. Other sites have 0."""
        return self.at(layer, site) if site == "neurons" else self.heads_at(layer, site)


def check_site(site: object) -> Component:
    if not isinstance(site, str) or site not in COMPONENTS:
        raise SteerlineError(f"site {site!r:.40} is unknown; use one of {', '.join(COMPONENTS)}")
    return site


def parse_heads(heads: HeadSpec | None) -> tuple[int, ...]:
    """Reads `"3,5-9"`, one head or several. The order is kept."""
    if not isinstance(heads, (tuple, str)) and isinstance(heads, Iterable):
        heads = tuple(heads)
    if heads is None or (isinstance(heads, (tuple, str)) and not heads):
        return ()
    with suppress(SteerlineError):  # whose message would speak of layers
        chosen = parse_layers(heads)
        if chosen != "all":
            return chosen
    raise SteerlineError(f"heads must list each once, counted from 0, as in 3,5-9; not {heads!r:.60}")


def check_heads(heads: HeadSpec | None, site: str) -> tuple[int, ...]:
    """Reads heads as `parse_heads` does, and refuses them at a site that has none."""
    chosen = parse_heads(heads)
    if chosen and site not in SITES_WITH_HEADS:
        raise SteerlineError(f"heads go with the site 'heads', 'q', 'k' or 'v', not {site!r}")
    return chosen


def space_of(site: str) -> str:
    """Names a site's space. A vector may move among the sites of one space, such as all that add to the stream."""
    return _SPACES.get(site, STREAM)


def described_site(site: str, heads: HeadSpec = ()) -> dict[str, object]:
    """Returns a manifest's fields. The defaults are left out, so that a request reads as in a folder of format 1."""
    described: dict[str, object] = {}
    if site != DEFAULT_SITE:
        described["site"] = site
    if heads:
        described["heads"] = heads
    return described
