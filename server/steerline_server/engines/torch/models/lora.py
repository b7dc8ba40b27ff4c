"""Merges a LoRA adapter into a model's weights, so that nothing after this knows of it."""

import itertools
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import peft
import torch
from peft.tuners.lora import LoraLayer
from peft.utils.other import TrainableTokensWrapper
from transformers import PreTrainedModel

from steerline_server.engines.checkpoint.errors import cannot_load
from steerline_server.engines.checkpoint.model_files import ModelFiles
from steerline_server.engines.torch.models.lora_settings import read_settings, running_peft
from steerline_server.engines.torch.models.rounding import round_stochastically

_PREFIX = "base_model.model."  # what peft puts before a module's path
_TOWER = "visual|vision_tower|multi_modal_projector"
# Text never passes through a vision tower, so an adapter need not fit there.
_IN_TOWER = re.compile(rf"\.({_TOWER})\.")
# Beside a resized embedding that is among `modules_to_save`, peft saves copies that it does not read back.
_SPARE_COPY = re.compile(r"\.(modules_to_save|original_module)\.weight$")
# transformers 4.52 moved the modules of models with a vision tower. Older adapters have the paths on the left.
_MOVED = {
    r"^language_model\.model\.": "model.language_model.",
    r"^language_model\.lm_head": "lm_head",
    r"^model\.(layers|embed_tokens|norm)\b": r"model.language_model.\1",
    rf"^({_TOWER})\.": r"model.\1.",
}


@dataclass(frozen=True)
class Adapter:
    name: str
    folder: Path
    settings: peft.LoraConfig
    shapes: dict[str, torch.Size]  # of its saved tensors, by their path in the model that it was trained on

    @property
    def needs_tower(self) -> bool:
        """Says whether it was trained on a class that holds the text model beside a vision tower."""
        return any(".language_model." in path or _IN_TOWER.search(path) for path in self.shapes)


def read_adapter(files: ModelFiles) -> Adapter:
    """Reads and checks an adapter, which is quick beside loading its base."""
    with running_peft(files.name):
        folder = files.adapter_weights().parent
        settings = read_settings(files.name, folder)
        saved = peft.load_peft_weights(str(folder), device="cpu")
    shapes = {key.removeprefix(_PREFIX): tensor.shape for key, tensor in saved.items()}
    return Adapter(files.name, folder, settings, shapes)


def merge_adapter(model: PreTrainedModel, adapter: Adapter) -> PreTrainedModel:
    """Returns `model` with the adapter's updates in its weights, and without peft's wrappers."""
    moved = _MOVED if hasattr(model.base_model, "language_model") else {}
    adapter = _with_present_paths(adapter, moved)
    with running_peft(adapter.name):
        _fit_vocabulary(model, adapter)
        wrapped = peft.PeftModel(model, adapter.settings)
        report = wrapped.load_adapter(
            str(adapter.folder), "default", torch_device="cpu", key_mapping=moved, strict_adapter_check="ignore"
        )
        unplaced = [key for key in report.unexpected_keys if not _SPARE_COPY.search(key)]
        misfits = [key for key in report.missing_keys + unplaced if not _IN_TOWER.search(key)]
        if misfits:
            raise cannot_load(adapter.name, f"its adapter does not fit its base model, as at {misfits[0]}")
        _merge_tokens_under_updates(model)
        _untie(model)
        _merge_layers(model)
        merged: PreTrainedModel = wrapped.merge_and_unload().eval()
    return merged


def _with_present_paths(adapter: Adapter, moved: dict[str, str]) -> Adapter:
    """Gives the adapter's modules the paths that this transformers has for them. Its `settings` change in place."""

    def present(path: str) -> str:
        for old, new in moved.items():
            path = re.sub(old, new, path)
        return path

    settings = adapter.settings
    if isinstance(settings.target_modules, set):  # else it is a pattern
        settings.target_modules = {present(path) for path in settings.target_modules}
    return replace(adapter, shapes={present(path): shape for path, shape in adapter.shapes.items()})


def _fit_vocabulary(model: PreTrainedModel, adapter: Adapter) -> None:
    """Resizes the embedding and the head for a fine-tune that added tokens, whose adapter holds them whole."""
    paths = {module: path for path, module in model.named_modules()}

    def saved_rows(module: torch.nn.Module) -> int | None:
        path = paths[module]
        shape = adapter.shapes.get(f"{path}.weight") or adapter.shapes.get(f"{path}.base_layer.weight")
        return shape[0] if shape else None

    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    rows = saved_rows(embedding)
    if rows is None or rows == embedding.num_embeddings:
        return
    if saved_rows(head) is None and embedding.weight is not head.weight:
        reason = "its adapter adds tokens, and lacks their output weights; save lm_head with it"
        raise cannot_load(adapter.name, reason)
    model.resize_token_embeddings(rows, mean_resizing=False)


def _merge_tokens_under_updates(model: PreTrainedModel) -> None:
    """Writes trained tokens' rows into a head that also has an update. peft would write them last, over the update."""
    head = model.get_output_embeddings()
    if isinstance(head, LoraLayer) and isinstance(head.base_layer, TrainableTokensWrapper):
        head.base_layer = head.base_layer.unload_and_optionally_merge_module(
            merge=True, safe_merge=False, adapter_names=None
        )


def _untie(model: PreTrainedModel) -> None:
    """Gives the head a weight of its own where an update of it, or of the embedding, would else change both."""
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    if not isinstance(embedding, LoraLayer) and not isinstance(head, LoraLayer):
        return
    if isinstance(head, LoraLayer):
        head = head.get_base_layer()
    if isinstance(head, torch.nn.Linear):  # else it is the adapter's own copy
        head.weight = torch.nn.Parameter(head.weight.detach().clone())


@torch.no_grad()
def _merge_layers(model: PreTrainedModel) -> None:
    """Merges in float32 and rounds once. Only one layer at a time is widened, so little more memory is needed."""
    # A layer of experts has a wrapper for each of its weights.
    wrappers: dict[torch.nn.Module, list[LoraLayer]] = defaultdict(list)
    for module in model.modules():
        if isinstance(module, LoraLayer):
            wrappers[module.get_base_layer()].append(module)

    seeds = itertools.count()
    for layer, layer_wrappers in wrappers.items():
        dtypes = {weight: weight.dtype for weight in layer.parameters(recurse=False)}
        for weight in dtypes:
            weight.data = weight.data.float()
        for wrapper in layer_wrappers:
            wrapper.merge(safe_merge=True)  # which refuses weights that are not finite
        for weight, dtype in dtypes.items():
            if dtype != torch.float32:
                weight.data = round_stochastically(weight.data, dtype, next(seeds))
