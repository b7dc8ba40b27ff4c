"""Reads weights into memory of their own. Mapped, as transformers has them, they would change with their files."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open


@contextmanager
def read_weights(files: Sequence[Path], dtype: torch.dtype) -> Iterator[dict[str, Any]]:
    """A state dict for `from_pretrained`, which reads and converts a safetensors slice when it comes to it."""
    weights: dict[str, Any] = {}
    with ExitStack() as open_files:
        for path in files:
            if path.suffix == ".safetensors":
                file = open_files.enter_context(safe_open(path, framework="pt", backend="pread"))
                weights |= {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            else:
                weights |= _unpickle(path, dtype)
        yield weights


def _unpickle(path: Path, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    shard: dict[str, torch.Tensor] = torch.load(path, map_location="cpu", weights_only=True)
    for name in shard:
        # Now, so that the originals go one by one. Small tensors wait: a model may keep some of them in float32.
        if shard[name].is_floating_point() and shard[name].ndim > 1:
            shard[name] = shard[name].to(dtype)
    return shard
