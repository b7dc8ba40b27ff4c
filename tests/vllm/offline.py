"""vLLM's `LLM` in this process, and its outputs beside the reference."""

import gc
from contextlib import contextmanager

import numpy as np
from running import CRAMPED

from vllm import LLM, SamplingParams


@contextmanager
def engine(model, steerline=None, **options):
    ours = {} if steerline is None else {"additional_config": {"steerline": steerline}}
    defaults = {"dtype": "float32", "enforce_eager": True, "disable_log_stats": False, "language_model_only": True}
    llm = LLM(str(model), **(CRAMPED | defaults | ours | options))
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        gc.collect()


def params(spec=None, count=4, **fields):
    extra = None if spec is None else {"steerline": spec}
    return SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, logprobs=5, extra_args=extra, **fields)


def generate(llm, requests, count=4):
    """Returns the outputs of one batch. `requests` has a prompt's ids and its steers for each."""
    prompts = [{"prompt_token_ids": prompt} for prompt, _ in requests]
    specs = [{"steers": steers} if steers else None for _, steers in requests]
    return llm.generate(prompts, [params(spec, count) for spec in specs], use_tqdm=False)


def assert_equals_reference(reference, vectors, steers, output):
    """Checks that one uncached pass over the whole text gives the same tokens and logprobs."""
    prompt = list(output.prompt_token_ids)
    [made] = output.outputs
    _, all_logprobs = reference.run(prompt + list(made.token_ids[:-1]), len(prompt), steers, vectors)
    logprobs = all_logprobs[len(prompt) - 1 :]
    assert list(made.token_ids) == logprobs.argmax(-1).tolist()
    for expected, ranked in zip(logprobs, made.logprobs, strict=True):
        ours = [candidate.logprob for candidate in ranked.values()]
        np.testing.assert_allclose(ours, expected[list(ranked)], atol=1e-3, rtol=0)


def preemptions(llm):
    return sum(metric.value for metric in llm.get_metrics() if metric.name == "vllm:num_preemptions")


def random_ids(length, seed):
    return np.random.default_rng(seed).integers(2, 300, length).tolist()
