"""Peers on real vLLM, which run as `Remote`s in its environment."""

import numpy as np
import torch

import steerline as sl
from steerline_server.engines.torch.allocator import reuse_freed_memory
from vllm import LLM, SamplingParams


class VllmWithPlugin:
    """Stock vLLM with our plugin."""

    def __init__(self, model, dtype):
        reuse_freed_memory()  # in place of the tcmalloc that vLLM's docs advise on a CPU
        self.llm = LLM(model, dtype=dtype, max_model_len=1024, additional_config={"steerline": {"max_steers": 1}})

    def generate(self, prompts, steers, new_tokens):
        """Returns the ids that are written for each prompt, under its own steer."""
        params = []
        for steer in steers:
            sdk_steer = sl.Steer("v", [steer.layer], alpha=steer.alpha, positions=steer.positions)
            vectors = sl.Vectors({"v": {steer.layer: steer.unit}})
            extra = {"steerline": {"steers": [sdk_steer], "vectors": vectors}}
            params.append(SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, extra_args=extra))
        replies = self.llm.generate(prompts, params, use_tqdm=False)
        return [list(reply.outputs[0].token_ids) for reply in replies]


class VllmLens:
    """vLLM with the plugin of vllm-lens."""

    def __init__(self, model, dtype, choices):
        reuse_freed_memory()
        self.llm = LLM(model, dtype=dtype, max_model_len=1024)
        self.choices = choices

    def score(self, prompts, steer):
        """Returns the probs [prompts, choices]."""
        from vllm_lens import SteeringVector

        params = []
        for ids in self.llm.get_tokenizer()(prompts)["input_ids"]:
            activations = torch.tensor(steer.unit)[None]  # [layers, hidden]
            if steer.positions == "last":  # it then takes [layers, positions, hidden]
                placement = {"activations": activations[None], "position_indices": [len(ids) - 1]}
            else:
                placement = {"activations": activations}
            vector = SteeringVector(**placement, layer_indices=[steer.layer], scale=steer.alpha, norm_match=True)
            extra = {"apply_steering_vectors": [vector]}
            params.append(SamplingParams(max_tokens=1, logprob_token_ids=self.choices, extra_args=extra))

        logprobs = []
        for reply in self.llm.generate(prompts, params, use_tqdm=False):
            first_token = reply.outputs[0].logprobs[0]
            logprobs.append([first_token[choice].logprob for choice in self.choices])
        probs = np.exp(logprobs)
        return probs / probs.sum(1, keepdims=True)

    def states(self, prompts, layers, positions):
        """Returns the states [positions of every prompt, layers, hidden]."""
        params = [SamplingParams(max_tokens=1, extra_args={"output_residual_stream": layers}) for _ in prompts]
        replies = self.llm.generate(prompts, params, use_tqdm=False)
        streams = [reply.activations["residual_stream"] for reply in replies]  # each [layers, tokens, hidden]
        if positions == "last":
            streams = [stream[:, -1:] for stream in streams]
        return torch.cat(streams, 1).transpose(0, 1).float().numpy()
