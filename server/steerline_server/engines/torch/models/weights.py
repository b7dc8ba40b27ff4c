"""Reads weights into memory of their own. Mapped, as transformers has them, they would change with their files."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from safetensors import safe_open


@contextmanager
def read_weights(files: Sequence[Path], dtype: torch.dtype) -> Iterator[dict[str, object]]:
    """Yields a state dict for `from_pretrained`.

    Its values are tensors, or slices of a safetensors file, which transformers reads and converts as it comes to them.
    """
    weights: dict[str, object] = {}
    with ExitStack() as open_files:
        for path in files:
            if path.suffix == ".safetensors":
                file = open_files.enter_context(safe_open(path, framework="pt", backend="pread"))
                weights |= {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            else:
                weights |= _unpickle(path, dtype)
        yield weights


def _unpickle(path: Path, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    weights: dict[str, torch.Tensor] = torch.load(path, map_location="cpu", weights_only=True)
    for name in weights:
        # Matrices are converted here, so that their originals are freed one by one. Vectors are left to transformers,
        # since a model may keep some of them in float32.
        if weights[name].is_floating_point() and weights[name].ndim > 1:
            weights[name] = weights[name].to(dtype)
    return weights
