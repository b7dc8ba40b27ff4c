"""Loads a model for float32 arithmetic on a CPU, while its matrices stay in the checkpoint's half precision."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from steerline_server.engines.checkpoint import Checkpoint
from steerline_server.engines.checkpoint.dtypes import matrix_dtypes, stored_dtype
from steerline_server.engines.torch.kernels.half_weights import HalfExperts, HalfMatrix, HalfWeight
from steerline_server.engines.torch.kernels.library import find_kernels
from steerline_server.engines.torch.models.fit import check_fit
from steerline_server.engines.torch.models.model_class import auto_class, outline


def dtype_to_keep(checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Returns the dtype for the matrices of a model that computes in `dtype`. It is the files' own, where that can be.

    An adapter's updates need float32. The configuration may be wrong about the files, and no weight may be rounded.
    """
    if dtype != torch.float32 or device.type != "cpu" or checkpoint.quantization or checkpoint.adapter:
        return dtype
    named = stored_dtype(checkpoint)
    if named == dtype or find_kernels(dtype, device, named) is None:
        return dtype
    parameters = outline(checkpoint, auto_class(checkpoint)).num_parameters()
    check_fit(checkpoint.name, parameters, named, device)  # before the files are downloaded
    return named if matrix_dtypes(checkpoint) == {named} else dtype


def weights_dtype(model: PreTrainedModel) -> torch.dtype:
    """Returns the dtype in which a loaded model keeps its matrices."""
    for weight in model.parameters():
        if isinstance(weight, HalfWeight):
            return weight.stored_dtype
    return model.dtype


@contextmanager
def building_matrices_in(kept: torch.dtype) -> Iterator[None]:
    """Gives each matrix of an empty model this dtype, as it is built. transformers then loads the weight in that.

    The rest is built in float32. Built in half precision, a constant such as Gemma's scale would be rounded.
    """

    def retype(module: torch.nn.Module, name: str, weight: torch.nn.Parameter) -> torch.nn.Parameter | None:
        if weight.is_meta and weight.ndim > 1 and weight.dtype == torch.float32:
            return torch.nn.Parameter(weight.to(kept), weight.requires_grad)
        return None

    with register_module_parameter_registration_hook(retype):  # type: ignore[arg-type]  # a hook may return one
        yield


def present_as_float32(model: PreTrainedModel) -> None:
    """Puts a float32 parameter in the place of each half-precision one. Weights that were tied stay so."""
    replacements: dict[torch.nn.Parameter, torch.nn.Parameter] = {}
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight.dtype in (torch.bfloat16, torch.float16):
                if weight not in replacements:
                    replacements[weight] = _as_float32(module, weight.detach())
                setattr(module, name, replacements[weight])


def _as_float32(module: torch.nn.Module, stored: torch.Tensor) -> torch.nn.Parameter:
    """Returns a `HalfWeight` for the kinds of weight that take the memory. Any other, as a router's, is widened."""
    if stored.ndim == 2 and isinstance(module, torch.nn.Linear | torch.nn.Embedding | Conv1D):
        return HalfMatrix(stored, transposed=isinstance(module, Conv1D))
    experts_are_transposed = getattr(module, "is_transposed", None)  # which transformers sets on a layer of experts
    if stored.ndim == 3 and experts_are_transposed is not None:
        return HalfExperts(stored, experts_are_transposed)
    return torch.nn.Parameter(stored.float(), requires_grad=False)
