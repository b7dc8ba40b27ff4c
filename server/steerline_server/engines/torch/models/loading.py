"""Loads a checkpoint's weights onto a device, in a dtype that suits it."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypedDict

import torch
from pydantic import JsonValue
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.quantizers.auto import AutoHfQuantizer

from steerline_data.errors import SteerlineError
from steerline_server.engines.base import OutOfMemory
from steerline_server.engines.checkpoint import Checkpoint
from steerline_server.engines.checkpoint.dtypes import stored_dtype
from steerline_server.engines.checkpoint.errors import cannot_load, loading
from steerline_server.engines.torch.allocator import return_freed_memory
from steerline_server.engines.torch.copies import use_device
from steerline_server.engines.torch.kernels.tensor_cores import FIRST_WITH_BFLOAT16
from steerline_server.engines.torch.memory import memory_errors
from steerline_server.engines.torch.models.fit import check_fit, remedy
from steerline_server.engines.torch.models.half_loading import building_matrices_in, dtype_to_keep, present_as_float32
from steerline_server.engines.torch.models.model_class import AutoClass, auto_class, outline
from steerline_server.engines.torch.models.weights import read_weights

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_BITSANDBYTES_PANEL = 32  # how many outputs its 4-bit kernel for bfloat16 units packs together


class _LoadingOptions(TypedDict):
    """What we always pass to `from_pretrained`."""

    dtype: torch.dtype
    device_map: torch.device
    attn_implementation: str | None
    experts_implementation: str | None
    use_kernels: bool
    output_loading_info: bool
    ignore_mismatched_sizes: bool


class _LoadingReport(TypedDict):
    """The part of `from_pretrained`'s report that we read."""

    missing_keys: set[str]
    mismatched_keys: set[tuple[str, torch.Size, torch.Size]]  # a weight's name, and its two shapes


def load_model(checkpoint: Checkpoint, dtype: str | None = None, device: str | None = None) -> PreTrainedModel:
    """Returns the model, ready to run. Its `dtype` and `device` say what was chosen."""
    chosen_device = _choose_device(device)
    use_device(chosen_device)
    chosen_dtype = dtype_named(dtype or default_dtype(checkpoint, chosen_device))
    # cuDNN would take masked attention on an H100, and build a plan for each of a batch's many shapes.
    torch.backends.cuda.enable_cudnn_sdp(False)
    # The environment may have asked for TF32, which keeps 10 bits of each input. float32 promises logprobs within 1e-3.
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    _keep_bitsandbytes_from_the_hub()
    return_freed_memory()  # or the heap would keep a gap beside each converted weight, where its original was read
    with loading(checkpoint.name):
        kept = dtype_to_keep(checkpoint, chosen_dtype, chosen_device)
    with loading(checkpoint.name), memory_errors_while_loading(checkpoint.name, chosen_device, kept):
        if checkpoint.adapter:
            from steerline_server.engines.torch.models import lora  # peft takes a second to import

            adapter = lora.read_adapter(checkpoint.adapter)
            base = _load(checkpoint, auto_class(checkpoint, adapter.needs_tower), chosen_dtype, kept, chosen_device)
            model = lora.merge_adapter(base, adapter)
        else:
            model = _load(checkpoint, auto_class(checkpoint), chosen_dtype, kept, chosen_device)
    checkpoint.check_unchanged()
    model.requires_grad_(False)  # gradients are only ever taken of states
    if kept != chosen_dtype:
        present_as_float32(model)
    return model


def dtype_named(name: str) -> torch.dtype:
    if name not in _DTYPES:
        raise SteerlineError(f"dtype {name!r} is unknown; use one of {', '.join(_DTYPES)}")
    return _DTYPES[name]


def default_dtype(checkpoint: Checkpoint, device: torch.device) -> str:
    """Names the checkpoint's dtype on an accelerator that computes it natively, and else float32.

    A CPU gets float32 whatever units it has, since in half precision a small steer's effect is mostly rounding.
    """
    if device.type == "cpu":
        return "float32"
    stored = stored_dtype(checkpoint)
    if stored not in _DTYPES.values():
        return "float32"
    is_cuda_bfloat16 = stored == torch.bfloat16 and device.type == "cuda"
    if is_cuda_bfloat16 and torch.cuda.get_device_capability(device) < FIRST_WITH_BFLOAT16:
        return "float32"
    return str(stored).removeprefix("torch.")


@contextmanager
def memory_errors_while_loading(model: str, device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    try:
        with memory_errors():
            yield
    except OutOfMemory:
        message = f"{device} ran out of memory while loading {model}; free some, or {remedy(dtype)}"
        raise SteerlineError(message) from None


def _keep_bitsandbytes_from_the_hub() -> None:
    """Has bitsandbytes use the kernel that it ships, where it would download one and run it.

    It asks the `kernels` package for one as it is imported, on a CPU with bfloat16 units. peft imports it too, for any
    adapter. `LOCAL_KERNELS` makes that package look in a folder in place of the hub, and here it finds nothing.
    """
    os.environ.setdefault("LOCAL_KERNELS", f"kernels-community/quantization-bitsandbytes={os.devnull}")
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # it would advise installing `kernels`


def _load(
    checkpoint: Checkpoint, auto: AutoClass, dtype: torch.dtype, kept: torch.dtype, device: torch.device
) -> PreTrainedModel:
    """Returns the model in `dtype`, but for its matrices, which are in `kept`."""
    options: _LoadingOptions = {
        "dtype": dtype,
        "device_map": device,
        # transformers' default attention drops Gemma-2's soft cap; only its eager one applies it.
        "attn_implementation": "eager" if _soft_capped(checkpoint.config) else None,
        # Only the eager code takes the experts' weights one at a time, as they must be if they are to stay narrow.
        "experts_implementation": None if kept == dtype else "eager",
        "use_kernels": False,  # or transformers would download code, and swap it for some of the modules
        "output_loading_info": True,
        "ignore_mismatched_sizes": True,  # they are refused below, by name
    }
    if checkpoint.quantization:
        model, report = _load_quantised(checkpoint, auto, checkpoint.quantization, options)
    else:
        model, report = _load_unquantised(checkpoint, auto, kept, options)
    if missing := sorted(report["missing_keys"]):
        raise cannot_load(checkpoint.name, f"it lacks weights that would be left random, such as {missing[0]}")
    if misfits := sorted(report["mismatched_keys"]):
        name, *_shapes = misfits[0]
        raise cannot_load(checkpoint.name, f"its config.json does not fit its weights, such as {name}")
    model.eval()
    return model


def _load_unquantised(
    checkpoint: Checkpoint, auto: AutoClass, kept: torch.dtype, options: _LoadingOptions
) -> tuple[PreTrainedModel, _LoadingReport]:
    empty = outline(checkpoint, auto)
    check_fit(checkpoint.name, empty.num_parameters(), kept, options["device_map"])
    building = nullcontext() if kept == options["dtype"] else building_matrices_in(kept)
    with read_weights(checkpoint.base.weights(), kept) as weights, building:
        # transformers' types do not say that `output_loading_info` makes it return a pair.
        loaded: Any = type(empty).from_pretrained(None, config=empty.config, state_dict=weights, **options)
    model, report = loaded
    return model, report


def _load_quantised(
    checkpoint: Checkpoint, auto: AutoClass, settings: dict[str, JsonValue], options: _LoadingOptions
) -> tuple[PreTrainedModel, _LoadingReport]:
    """Lets transformers find and read the files, since its quantisers read them themselves."""
    method = settings.get("quant_method", "bitsandbytes")
    otherwise = "use the unquantised model, or --engine vllm"
    advice = f"it is quantised with {method}; install what that needs, or {otherwise}"
    with (
        loading(checkpoint.name, advice),
        memory_errors_while_loading(checkpoint.name, options["device_map"], options["dtype"]),
    ):
        if not AutoHfQuantizer.supports_quant_method(settings):  # transformers would load it without its scales
            raise cannot_load(checkpoint.name, f"transformers cannot read weights quantised with {method}; {otherwise}")
        loaded: Any = auto.from_pretrained(  # a pair, as above
            checkpoint.base.name,
            revision=checkpoint.base.commit,
            trust_remote_code=checkpoint.trust_remote_code,
            use_safetensors=True,
            disable_mmap=True,
            **options,
        )
        model, report = loaded
        _cast_unquantised_weights(model)
        _repack_only_what_fits(model)
    return model, report


def _cast_unquantised_weights(model: PreTrainedModel) -> None:
    """Casts what transformers leaves: with bitsandbytes' layers, it casts the biases, and no plain `weight`."""
    stored = model.dtype
    for name, weight in model.named_parameters():
        if name.endswith(".weight") and type(weight) is torch.nn.Parameter and weight.dtype == stored:
            weight.data = weight.data.to(model.config.dtype)


def _repack_only_what_fits(model: PreTrainedModel) -> None:
    """Keeps each 4-bit layer whose shape does not fit bitsandbytes' bfloat16 kernel on its general product.

    On a CPU with bfloat16 units, bitsandbytes repacks every such layer for that kernel at its first use. It raises
    unless the outputs fill whole panels, and the inputs fill whole blocks of weights that share a scale.
    """
    layer: Any  # bitsandbytes is optional, so its types cannot be imported
    for layer in model.modules():
        if getattr(layer, "support_avx512bf16_for_cpu", False):
            quantization = layer.weight.quant_state
            outputs, inputs = quantization.shape
            if outputs % _BITSANDBYTES_PANEL or inputs % quantization.blocksize:
                layer.support_avx512bf16_for_cpu = False


def _soft_capped(config: PreTrainedConfig) -> bool:
    return bool(getattr(config.get_text_config(), "attn_logit_softcapping", None))


def _choose_device(name: str | None) -> torch.device:
    if name is None:
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).splitlines()[0]
        raise SteerlineError(f"device {name!r} cannot be used here ({cause})") from None
