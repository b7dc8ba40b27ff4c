"""Loads a model onto its device, and picks the path that runs it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers

from steerline_data.errors import SteerlineError
from steerline_server.engines.base import Item, ModelInfo, OutOfMemory, Output
from steerline_server.engines.checkpoint import Checkpoint, loading
from steerline_server.engines.torch.allocator import reuse_freed_memory
from steerline_server.engines.torch.decoder import TorchDecoder
from steerline_server.engines.torch.memory import REMEDY, batch_budget, check_fit, memory_errors
from steerline_server.engines.torch.plain import PlainPath
from steerline_server.engines.torch.shared import SharedPath, can_share

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


class TorchEngine:
    def __init__(self, checkpoint: Checkpoint, dtype: str | None = None, device: str | None = None) -> None:
        place = _choose_device(device)
        dtype = dtype or native_dtype(checkpoint.config.dtype, place)
        if dtype not in DTYPES:
            raise SteerlineError(f"dtype {dtype!r} is unknown; use one of {', '.join(DTYPES)}")
        check_fit(checkpoint, DTYPES[dtype], place)
        try:
            with memory_errors():
                model = _load(checkpoint, DTYPES[dtype]).to(place)
                shared = can_share(model)
                self._path = SharedPath(model) if shared else PlainPath(model)
        except OutOfMemory:
            raise SteerlineError(f"{place} ran out of memory while loading {checkpoint.name}; {REMEDY}") from None
        config = model.config.get_text_config()
        self.info = ModelInfo(
            model=checkpoint.name,
            revision=checkpoint.revision,
            layers=config.num_hidden_layers,
            hidden=config.hidden_size,
            vocabulary=min(model.get_input_embeddings().num_embeddings, model.get_output_embeddings().out_features),
            max_tokens=checkpoint.max_tokens,
            dtype=dtype,
            engine="torch",
            path="shared" if shared else "plain",
            device=str(model.device),
        )
        self.batch_tokens = batch_budget(model, place)
        self.decoder = TorchDecoder(model, self.info.vocabulary)
        reuse_freed_memory()

    def run(self, items: Sequence[Item], pause: Callable[[], None]) -> tuple[list[Output], float]:
        with torch.inference_mode(), memory_errors():
            return self._path.run(items, pause)


def _load(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    with loading(checkpoint.name):
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            checkpoint.name,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=checkpoint.trust_remote_code,
            output_loading_info=True,
            # transformers' default attention drops Gemma-2's soft cap; only its eager one applies it.
            attn_implementation="eager" if _soft_capped(checkpoint.config) else None,
        )
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise SteerlineError(f"{checkpoint.name} lacks weights that would be left random, such as {missing[0]}")
    return model.eval()


def _soft_capped(config: Any) -> bool:
    return bool(getattr(config.get_text_config(), "attn_logit_softcapping", None))


def _choose_device(name: str | None) -> torch.device:
    if name is None:
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise SteerlineError(f"device {name!r} cannot be used here ({str(error).splitlines()[0]})") from None


def native_dtype(stored: torch.dtype | None, device: torch.device) -> str:
    """The checkpoint's dtype where the device computes it natively, else float32."""
    if device.type == "cpu":
        features = torch.cpu.get_capabilities()
        native = stored == torch.bfloat16 and any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    elif device.type == "cuda" and stored == torch.bfloat16:
        native = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        native = stored in DTYPES.values()
    return str(stored).removeprefix("torch.") if native else "float32"
