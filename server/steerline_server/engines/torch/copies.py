"""Copies between the host and the device. With CUDA they go through pinned memory, and the host does not wait."""

import numpy as np
import torch
from numpy.typing import NDArray


def use_device(device: torch.device) -> None:
    """Makes a GPU this thread's current one. Pinned memory and Triton's kernels would otherwise go to device 0."""
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)


def upload(array: NDArray[np.generic], device: torch.device) -> torch.Tensor:
    """Returns the array as a tensor on the device. On a CPU the two share their memory."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class Download:
    """A float32 array that is filled part by part. With CUDA, a part travels while the next is being computed."""

    def __init__(self, shape: tuple[int, ...], device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._host = torch.empty(shape, dtype=torch.float32, pin_memory=self._stream is not None)

    def put(self, index: int | tuple[int, slice], part: torch.Tensor) -> None:
        """Starts to copy `part` to `array[index]`. Nothing may write to `part` afterwards."""
        if self._stream is None:
            self._host[index] = part
            return
        part = part.float()
        self._stream.wait_stream(torch.cuda.current_stream(part.device))
        with torch.cuda.stream(self._stream):
            self._host[index].copy_(part, non_blocking=True)
        part.record_stream(self._stream)  # so that its memory is not reused before the copy is done

    def result(self) -> NDArray[np.float32]:
        """Waits for the copies, and returns the array."""
        if self._stream is not None:
            self._stream.synchronize()
        return self._host.numpy()
