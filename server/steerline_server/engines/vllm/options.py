"""The plugin's options, which reach every process in vLLM's `additional_config`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from steerline_data.steer import OPS
from steerline_server.engines.base import ModelInfo

if TYPE_CHECKING:
    from vllm.config import VllmConfig

KEY = "steerline"  # in `additional_config`, and in a request's `extra_args`


@dataclass(frozen=True)
class PluginOptions:
    vectors: list[str]  # the files of the vector sets that requests may name
    max_steers: int  # on one layer of one request
    max_effects: int  # rows in the device's table, one for each distinct steer at a layer in the running batch
    reads: bool  # states and logits are read out too, as they are for our own engine
    max_read_tokens: int  # whose states are kept in one step

    @classmethod
    def of(cls, config: "VllmConfig") -> "PluginOptions":
        return cls(**config.additional_config[KEY]["options"])


def is_on(config: "VllmConfig") -> bool:
    return isinstance(config.additional_config, dict) and KEY in config.additional_config


def model_info(config: "VllmConfig") -> ModelInfo:
    model = config.model_config
    dtype = str(model.dtype).removeprefix("torch.")
    if model.quantization:
        dtype += f"+{model.quantization}"
    return ModelInfo(
        model=model.model,
        revision=model.revision or "",
        architecture=model.hf_text_config.model_type,
        layers=model.get_total_num_hidden_layers(),
        hidden=model.get_hidden_size(),
        vocabulary=model.get_vocab_size(),
        max_tokens=model.max_model_len - 1,  # vLLM keeps a place for the token that it samples
        dtype=dtype,
        engine="vllm",
        path="eager" if is_eager(config) else "compiled",
        device=config.device_config.device_type,
        site_widths={"resid_post": model.get_hidden_size()},
        rank_one_only=True,
        operators=(*OPS, "subspace", "feature_add"),
        readouts=("choices", "states", "sample", "nll"),
    )


def is_eager(config: "VllmConfig") -> bool:
    """Returns whether Python runs in every forward pass, so that it may branch."""
    compilation = config.compilation_config
    return bool(compilation.mode.name == compilation.cudagraph_mode.name == "NONE")
