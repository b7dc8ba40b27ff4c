"""How time and the server's memory grow with a job."""

import tempfile
from pathlib import Path

import numpy as np
import psutil

import steerline as sl
from contests import timed
from workloads import CHOICES, rating_prompts


def server_process():
    [server] = [child for child in psutil.Process().children() if "steerline_server" in child.cmdline()]
    return Path("/proc", str(server.pid))


def peak_gigabytes():
    """The server's largest resident size since this was last called."""
    status = dict(line.split(":", 1) for line in (server_process() / "status").read_text().splitlines())
    (server_process() / "clear_refs").write_text("5")
    return int(status["VmHWM"].split()[0]) * 1024 / 1e9


def growth(on):
    """Each job at two sizes. The two lengths of prompt come to the same number of tokens."""
    one, vocabulary = sl.Vectors({"v0": on.vectors["v0"]}), len(on.hooks.tokenizer)

    def prompts(count, out):
        on.client.dump(rating_prompts(count, count), out)

    def steers(count, out):
        alphas = np.linspace(0.1, 0.5, count // on.layers).tolist()
        on.client.dump_sweep(rating_prompts(8, count), CHOICES, one, out, alphas=alphas, positions="last")

    def length(count, out):
        ids = np.random.default_rng(count).integers(vocabulary, size=(8192 // count, count))
        on.client.dump(ids.tolist(), out, layers=[on.layers - 1], positions="all")

    figures = {}
    for job, sizes in {prompts: (96, 960), steers: (16 * on.layers, 160 * on.layers), length: (256, 4096)}.items():
        for size in sizes:
            with tempfile.TemporaryDirectory() as out:
                seconds = timed(job, size, out)[1]
            figures[f"{job.__name__} {size}"] = {"seconds": seconds, "peak_gb": peak_gigabytes()}
    return figures
