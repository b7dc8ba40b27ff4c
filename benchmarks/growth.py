"""How time and the server's memory grow with a job."""

import tempfile

import numpy as np

import steerline as sl
from inputs import CHOICES, rating_prompts
from timing import timed

_TOTAL_TOKENS = 8192  # of the job whose prompts grow in length
_FLOAT32_BYTES = 4


def growth(contenders):
    """Returns the seconds and the server's peak of three jobs, each at two sizes."""
    client = contenders.ours.client
    layers = contenders.layers
    vector = sl.Vectors({"v0": contenders.ours.vectors["v0"]})
    vocabulary_size = len(contenders.hooks.tokenizer)

    def dump_prompts(count, out):
        client.dump(rating_prompts(count, seed=count), out)

    def sweep_steers(count, out):
        alphas = np.linspace(0.1, 0.5, count // layers).tolist()
        client.dump_sweep(rating_prompts(8, seed=count + 1), CHOICES, vector, out, alphas=alphas, positions="last")

    def dump_of_length(length, out):
        ids = np.random.default_rng(length).integers(vocabulary_size, size=(_TOTAL_TOKENS // length, length))
        client.dump(ids.tolist(), out, layers=[layers - 1], positions="all")

    figures = {}

    def measure(what_grows, job, sizes):
        for size in sizes:
            with tempfile.TemporaryDirectory() as out:
                seconds = timed(job, size, out).seconds
            figures[f"{what_grows} {size}"] = {"seconds": seconds, "peak_gb": contenders.ours.peak_gigabytes()}

    measure("prompts", dump_prompts, (96, 960))
    measure("steers", sweep_steers, (16 * layers, 160 * layers))
    measure("length", dump_of_length, (256, 4096))
    return figures


def loss_memory(contenders):
    """Returns the server's peak in `loss` with KL, and what the logits of every token under every case would take."""
    ours = contenders.ours
    vocabulary_size = len(contenders.hooks.tokenizer)
    ours.peak_gigabytes()  # forgets the peak so far
    figures = {}
    for tokens, cases in ((512, 2), (2048, 2), (2048, 16)):
        ids = np.random.default_rng(tokens + cases).integers(vocabulary_size, size=(1, tokens)).tolist()
        alphas = np.linspace(0.1, 1, cases - 1)  # the baseline is a case too
        loss = timed(ours.client.loss, ids, vectors=[ours.vectors, "v0"], layers=[ours.layers - 2], alphas=alphas)
        figures[f"{tokens} tokens x {cases} cases"] = {
            "seconds": loss.seconds,
            "peak_gb": ours.peak_gigabytes(),
            "all_logits_gb": _FLOAT32_BYTES * tokens * vocabulary_size * cases / 1e9,
        }
    return figures
