"""A checkpoint, and the writing of its edited copy."""

import json
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from steerline_data.errors import SteerlineError
from steerline_data.fixed_edits import Baked, FixedEdit, Projection
from steerline_server.baking.arithmetic import Affine, fold
from steerline_server.baking.layout import Layout
from steerline_server.baking.plan import EditedModule, Plan, make_plan
from steerline_server.baking.stored_tensors import list_tensors, read_tensor, write_tensors
from steerline_server.baking.writers import is_of_the_stream
from steerline_server.engines.checkpoint import find_checkpoint
from steerline_server.engines.checkpoint.model_files import PROCESSOR_FILES, SETTINGS_FILES

_CONFIG = "config.json"
_ALSO_COPIED = (*PROCESSOR_FILES, "LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE")
_NOT_OF_THE_STREAM = (
    "It takes the direction out of what the attention and the MLP before each steered site write (at layer 0, of the "
    "embeddings too), and not out of the whole stream."
)


class CheckpointBaker:
    """Is a `steerline_data.fixed_edits.Baker`, which describes its methods."""

    def __init__(self, model: str, revision: str) -> None:
        self._checkpoint = find_checkpoint(model, revision=revision)
        if self._checkpoint.adapter:
            raise SteerlineError(f"{model} is an adapter; merge it with peft, and bake the result")
        if self._checkpoint.quantization:
            raise SteerlineError(f"{model} is quantised; bake the unquantised model, and quantise the result")
        files = self._checkpoint.base.weights()
        if any(file.suffix != ".safetensors" for file in files):
            raise SteerlineError(f"{model} has no safetensors files; save it again with transformers, and bake that")
        self._folder = files[0].parent
        self._tensors = list_tensors(files)
        self._layout = Layout(self._checkpoint, self._tensors)

    def check_outside(self, folder: Path) -> None:
        if folder.resolve().is_relative_to(self._folder.resolve()):
            raise SteerlineError(f"{folder} lies in the model's own folder, which bake never writes to; choose another")

    def check(self, edits: Sequence[FixedEdit]) -> None:
        make_plan(edits, self._layout, self._tensors)

    def write(self, edits: Sequence[FixedEdit], folder: Path, progress: Callable[[int, int], None] | None) -> Baked:
        plan = make_plan(edits, self._layout, self._tensors)
        written: list[str] = []

        def next_tensor(name: str) -> torch.Tensor:
            written.append(name)
            if progress:
                progress(len(written), len(plan.tensors))
            return self._tensor(name, plan)

        write_tensors(folder, plan.tensors, next_tensor)
        self._copy_settings(folder)
        config = json.loads((folder / _CONFIG).read_bytes()) | plan.config_changes
        config.pop("transformers_weights", None)  # the weights now have the usual names
        (folder / _CONFIG).write_text(json.dumps(config, indent=2), encoding="utf-8")
        self._checkpoint.check_unchanged()

        projects_the_stream = any(isinstance(edit, Projection) and is_of_the_stream(edit.site) for edit in edits)
        return Baked(
            config_changes=plan.config_changes,
            changed_tensors=list(plan.edited),
            new_tensors=[name for name in plan.tensors if name not in self._tensors],
            differences=[_NOT_OF_THE_STREAM] if projects_the_stream else [],
        )

    def _tensor(self, name: str, plan: Plan) -> torch.Tensor:
        """Returns one tensor of the baked checkpoint, in the dtype of the source's."""
        if name in plan.edited:
            return self._edited(name, plan.edited[name])
        if name in plan.copies:
            return self._read(plan.copies[name])
        if name in self._tensors:
            return self._read(name)
        return torch.zeros(plan.tensors[name].shape, dtype=plan.tensors[name].dtype)

    def _edited(self, name: str, module: EditedModule) -> torch.Tensor:
        """Returns the module's weight or its bias, whichever has that name. Each is folded anew, so none is kept."""
        weight = self._read(module.names.weight).float()
        as_linear = weight.T if module.names.is_transposed else weight  # [hidden, inputs], in the same memory
        bias = torch.zeros(len(as_linear))
        if module.names.bias in self._tensors:
            bias = self._read(module.names.bias).float()
        fold(module.edits, Affine(as_linear, bias), self._layout.multiplier)

        dtype = self._tensors.get(name, self._tensors[module.names.weight]).dtype
        edited = (weight if name == module.names.weight else bias).to(dtype)
        if not all(extreme.isfinite() for extreme in edited.aminmax()):  # `isfinite` itself would copy the tensor
            raise SteerlineError(f"with the steer, {name} does not fit in {dtype}; lower the steer's alpha")
        return edited

    def _read(self, name: str) -> torch.Tensor:
        return read_tensor(name, self._tensors[name])

    def _copy_settings(self, folder: Path) -> None:
        """Copies the configuration, the tokenizer and the licence."""
        for name in _ALSO_COPIED:
            self._checkpoint.base.file(name)  # which fetches it from the hub. Loading the model has fetched the rest.
        for pattern in (*SETTINGS_FILES, *_ALSO_COPIED):
            for path in self._folder.glob(pattern):
                if path.is_file():
                    copy = folder / path.relative_to(self._folder)
                    copy.parent.mkdir(exist_ok=True)
                    shutil.copyfile(path, copy)
