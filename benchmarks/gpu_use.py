"""How busy a GPU is, and how full, as nvidia-smi samples it. Both are of the whole card."""

import subprocess
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def gpu_use(device, figures):
    """Samples the card during the block, and then puts `busy` and `peak_gb` in the dict `figures`."""
    card = f"--id=GPU-{torch.cuda.get_device_properties(device).uuid}"
    query = ["--query-gpu=utilization.gpu,memory.used", "--format=csv,noheader,nounits", "--loop-ms=100"]
    with subprocess.Popen(["nvidia-smi", card, *query], stdout=subprocess.PIPE, text=True) as sampler:
        sampler.stdout.readline()  # waits until it has started
        try:
            yield
        finally:
            sampler.terminate()
        figures.update(read_samples(sampler.stdout.read()))


def read_samples(text):
    """Returns the figures of nvidia-smi's lines, or none if the card writes [N/A], as one under MIG does."""
    busy_percents = []
    used_mebibytes = []
    for line in text.splitlines():
        busy, _, used = line.partition(", ")
        if busy.isdigit() and used.isdigit():
            busy_percents.append(int(busy))
            used_mebibytes.append(int(used))
    if not busy_percents:
        return {}
    return {"busy": np.mean(busy_percents) / 100, "peak_gb": max(used_mebibytes) * 2**20 / 1e9}
