"""What a server says about itself, and about a prompt."""

from dataclasses import dataclass, field

from steerline_data.sites import SiteWidths, check_site


@dataclass(frozen=True)
class Info:
    """The fields of the proto's InfoResponse."""

    model: str
    revision: str
    architecture: str
    layers: int
    hidden: int
    dtype: str
    weights_dtype: str
    engine: str
    path: str
    device: str
    limits: dict[str, int]
    vectors: dict[str, list[int]]  # the layers at which each vector that the server started with has a row
    vectors_hash: str
    fingerprint: str
    results_format: int
    path_reason: str
    kernels: list[str]
    kernels_reason: str
    sites: list[str]
    operators: list[str]
    readouts: list[str]
    site_widths: dict[str, int]
    heads: int
    kv_heads: int  # where the model has the sites "k" and "v", or else 0
    saes: list[str]
    saes_with_bos: list[str]
    sae_features: dict[str, int]  # how many features each of `saes` has
    adds_bos: bool
    has_chat_template: bool
    pad_tokens: list[int]  # the tokens with which a batch may be padded: the pad, end and unknown tokens
    cache: dict[str, int] = field(compare=False)
    # For the sites that differ by layer: each layer's width, which is 0 where it lacks the site.
    layer_widths: dict[str, list[int]] = field(default_factory=dict)
    attention_layers: list[int] = field(default_factory=list)  # those whose attention weights can be read

    @property
    def by_layer(self) -> SiteWidths:
        return SiteWidths(self.site_widths, self.layer_widths, self.heads)

    def layers_with(self, site: str) -> list[int]:
        """Returns the layers that have the site."""
        return list(self.by_layer.layers_with(check_site(site), range(self.layers)))


@dataclass(frozen=True, slots=True)
class Tokens:
    """How a prompt is tokenised."""

    count: int  # the prompt's length or, given choices, the context's
    choice_tokens: list[int]  # each choice's length
    token_ids: list[int]  # these and the pieces are empty without `pieces=True`
    pieces: list[str]
    too_long: bool  # the server would refuse to run it
    spans: dict[str, range] = field(default_factory=dict)  # the positions of each span, by its name
