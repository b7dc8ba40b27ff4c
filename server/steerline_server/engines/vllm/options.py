"""The plugin's options, which reach every process in vLLM's `additional_config`, and what follows from vLLM's own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from steerline_data.sites import COMPONENTS, Component, Site
from steerline_data.steer import OPS
from steerline_server.engines.base import ModelInfo

if TYPE_CHECKING:
    from vllm.config import VllmConfig

KEY = "steerline"  # in `additional_config`, and in a request's `extra_args`
# The sites that the plugin can hook, in the order in which a block reaches them.
SITES: tuple[Component, ...] = ("resid_pre", "heads", "attn_out", "resid_mid", "mlp_out", "resid_post")


@dataclass(frozen=True)
class PluginOptions:
    vectors: list[str]  # the files of the vector sets that requests may name
    sites: list[Component]  # that are switched on
    sites_are_required: bool  # whether a model that lacks one of them is refused, or runs with the others
    max_steers: int  # at one site of one request
    max_effects: int  # rows in the device's table, one for each distinct steer at a site in the running batch
    reads: bool  # states and logits are read out too, as they are for our own engine
    max_read_tokens: int  # whose states are kept in one step, at one site of each layer

    @classmethod
    def of(cls, config: "VllmConfig") -> "PluginOptions":
        return cls(**config.additional_config[KEY]["options"])


def how_to_switch_on(site: Component) -> str:
    return f'add {site!r} to "sites" in vLLM\'s additional_config["{KEY}"]'


def is_on(config: "VllmConfig") -> bool:
    return isinstance(config.additional_config, dict) and KEY in config.additional_config


def model_info(config: "VllmConfig", sites: Sequence[Component] = SITES) -> ModelInfo:
    """Describes a model that has these sites at every layer. Only the workers, which load it, can say which it has."""
    model = config.model_config
    dtype = str(model.dtype).removeprefix("torch.")
    if model.quantization:
        dtype += f"+{model.quantization}"
    hidden = model.get_hidden_size()
    heads = getattr(model.hf_text_config, "num_attention_heads", 0)
    # With latent attention, as in DeepSeek, a head's output is narrower than what vLLM calls its size.
    head_width = getattr(model.hf_text_config, "v_head_dim", None) or model.get_head_size()
    return ModelInfo(
        model=model.model,
        revision=model.revision or "",
        architecture=model.hf_text_config.model_type,
        layers=model.get_total_num_hidden_layers(),
        hidden=hidden,
        vocabulary=model.get_vocab_size(),
        max_tokens=model.max_model_len - 1,  # vLLM keeps a place for the token that it samples
        dtype=dtype,
        engine="vllm",
        path="eager" if _is_eager(config) else "compiled",
        device=config.device_config.device_type,
        site_widths={site: heads * head_width if site == "heads" else hidden for site in sites},
        heads=heads,
        rank_one_only=True,
        operators=(*OPS, "subspace", "feature_add", "patch"),
        readouts=("choices", "states", "sample", "nll"),
        site_remedies={site: "use the torch engine" for site in COMPONENTS if site not in SITES},
    )


def with_sites(info: ModelInfo, widths: Mapping[Site, int]) -> ModelInfo:
    """Returns the description with the sites that the workers have found. A hybrid's layers differ."""
    site_widths = {}
    layer_widths = {}
    for component in SITES:
        by_layer = tuple(widths.get(Site(layer, component), 0) for layer in range(info.layers))
        if any(by_layer):
            site_widths[component] = next(width for width in by_layer if width)
        if len(set(by_layer)) > 1:
            layer_widths[component] = by_layer
    return replace(info, site_widths=site_widths, layer_widths=layer_widths)


def graph_tokens(config: "VllmConfig") -> int:
    """Returns the most tokens of a step that vLLM may replay from a CUDA graph, in which no Python runs."""
    compilation = config.compilation_config
    if compilation.cudagraph_mode.name == "NONE":
        return 0
    return int(compilation.max_cudagraph_capture_size)


def _is_eager(config: "VllmConfig") -> bool:
    compilation = config.compilation_config
    return bool(compilation.mode.name == compilation.cudagraph_mode.name == "NONE")
