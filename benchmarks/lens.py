"""vllm-lens on real vLLM. It needs an environment of its own, so it runs in a process that answers pickled calls."""

import os
import pickle
import subprocess
import sys
from functools import partial

import numpy as np

from vllm_environment import BENCHMARK


class Lens:
    """Has the methods of `_Worker`."""

    def __init__(self, python, packages, *args):
        environment = os.environ | BENCHMARK | {"PYTHONPATH": packages, "OMP_NUM_THREADS": str(os.cpu_count())}
        self._process = subprocess.Popen(
            [python, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment
        )
        self._call("start", *args)

    def __getattr__(self, name):
        return partial(self._call, name)

    def close(self):
        self._process.communicate()

    def _call(self, *call):
        pickle.dump(call, self._process.stdin)
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)


class _Worker:
    def start(self, model, dtype, choices):
        from steerline_server.engines.torch.allocator import reuse_freed_memory
        from vllm import LLM

        reuse_freed_memory()  # in place of the tcmalloc that vLLM's docs advise on a CPU
        self.llm, self.choices = LLM(model, dtype=dtype, max_model_len=1024), choices

    def score(self, prompts, cell):
        import torch
        from vllm_lens import SteeringVector

        from vllm import SamplingParams

        params = []
        for ids in self.llm.get_tokenizer()(prompts)["input_ids"]:
            where = {"activations": torch.tensor(cell.unit)[None]}
            if cell.positions == "last":
                where = {"activations": where["activations"][None], "position_indices": [len(ids) - 1]}
            steer = SteeringVector(**where, layer_indices=[cell.layer], scale=cell.alpha, norm_match=True)
            extra = {"apply_steering_vectors": [steer]}
            params.append(SamplingParams(max_tokens=1, logprob_token_ids=self.choices, extra_args=extra))
        first = [output.outputs[0].logprobs[0] for output in self.llm.generate(prompts, params, use_tqdm=False)]
        probs = np.exp([[logprobs[token].logprob for token in self.choices] for logprobs in first])
        return probs / probs.sum(1, keepdims=True)

    def states(self, prompts, layers, positions):
        import torch

        from vllm import SamplingParams

        params = [SamplingParams(max_tokens=1, extra_args={"output_residual_stream": layers}) for _ in prompts]
        streams = [
            output.activations["residual_stream"] for output in self.llm.generate(prompts, params, use_tqdm=False)
        ]
        chosen = [stream[:, -1:] if positions == "last" else stream for stream in streams]
        return torch.cat(chosen, 1).transpose(0, 1).float().numpy()


if __name__ == "__main__":
    worker, answers = _Worker(), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # vLLM prints
    while sys.stdin.buffer.peek():
        method, *args = pickle.load(sys.stdin.buffer)
        pickle.dump(getattr(worker, method)(*args), answers)
        answers.flush()
