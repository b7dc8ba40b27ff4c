"""The torch engine in bfloat16 and in float16."""

import numpy as np
import pytest
import torch
from transformers.models.falcon.modeling_falcon import FalconDecoderLayer

import steerline as sl
from conformance.half_precision import PROMPTS, HalfPrecisionConformance, assert_as_close_as_transformers
from conformance.scores import Served
from steerline_server.engines.readouts.choices import ChoiceLogprobs
from steerline_server.engines.readouts.states import StateValues
from steerline_server.engines.torch.kernels.tensor_cores import product_of_float32
from steerline_server.engines.torch.readouts.head import all_float32_logits
from support.forked import forked_client
from support.in_process import InProcess, reference_logprobs
from support.reference import Reference

PLAIN = ["falcon", "bloom", "phi3-longrope", "llama4", "gemma4", "lfm2", "minimax", "mamba", "jamba", "qwen3_5"]


class TestBothPaths(HalfPrecisionConformance):
    @pytest.fixture(
        scope="class",
        params=[("llama", "bfloat16"), ("llama", "float16"), ("falcon", "bfloat16"), ("falcon", "float16")],
        ids="-".join,
    )
    @staticmethod
    def served(request, tiny_model, vectors):
        name, dtype = request.param
        with forked_client(tiny_model(name), "--dtype", dtype) as client:
            assert (client.info().path, client.info().dtype) == ("plain" if name in PLAIN else "shared", dtype)
            yield Served(client, Reference(tiny_model(name)), vectors)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", [*PLAIN, "llama", "gpt2", "gpt_oss"])
def test_the_stream_is_float32_into_and_out_of_every_block(name, dtype, tiny_model, vectors):
    served = InProcess(tiny_model(name), vectors, dtype)
    assert served.info.path == ("plain" if name in PLAIN else "shared")
    steers = [sl.Steer("a", [0], alpha=0.1)]

    def states_at(site):
        """Returns the states [tokens, layers, hidden]."""
        [output] = served.run([served.item(PROMPTS[0], [steers], layers=range(4), site=site)])
        return output.of(StateValues).values

    leaving = states_at("resid_post")
    entering = states_at("resid_pre")
    np.testing.assert_array_equal(entering[:, 1:], leaving[:, :-1])
    states = torch.tensor(leaving)
    held_by_dtype = states.to(getattr(torch, dtype)).float() == states
    assert held_by_dtype.float().mean(dim=(0, 2)).max() < 0.1  # at each layer


def test_a_model_whose_blocks_cannot_take_a_float32_stream_keeps_its_own(tiny_model, vectors, monkeypatch):
    forward = FalconDecoderLayer.forward
    choices = [[9], [10]]

    def multiplies_the_stream_itself(block, stream, **keywords):
        identity = torch.eye(64).to(block.mlp.dense_h_to_4h.weight)
        return forward(block, stream @ identity, **keywords)

    def reference_scores(dtype):
        reference = Reference(tiny_model("falcon"), dtype)
        return [reference_logprobs(reference, prompt, choices, [], None) for prompt in PROMPTS]

    monkeypatch.setattr(FalconDecoderLayer, "forward", multiplies_the_stream_itself)
    served = InProcess(tiny_model("falcon"), vectors, "bfloat16")
    outputs = served.run([served.item(prompt, choices=choices) for prompt in PROMPTS])
    ours = [output.of(ChoiceLogprobs).logprobs[0] for output in outputs]
    assert_as_close_as_transformers(ours, reference_scores(torch.bfloat16), reference_scores(torch.float32))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("bias", [False, True])
def test_a_half_precision_head_rounds_neither_its_input_nor_its_logits(dtype, bias, monkeypatch):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":  # which has no product of half precision into float32
        monkeypatch.setattr(torch, "mm", lambda left, right, out_dtype: left.to(out_dtype) @ right.to(out_dtype))
    torch.manual_seed(0)
    head = torch.nn.Linear(4096, 1501, bias, device, dtype).requires_grad_(False)
    states = torch.randn(1, 37, 4096, device=device)
    states[..., 5] = 300  # as real models have a few very large entries

    def in_float64(inputs):
        return torch.nn.functional.linear(inputs.double(), head.weight.double(), head.bias.double() if bias else None)

    def error(logits):
        return (logits - in_float64(states)).norm() / in_float64(states).norm()

    assert error(all_float32_logits(head, states)) < 1e-5
    assert error(product_of_float32(states, head)) < 1e-5
    assert error(in_float64(states.to(dtype))) > 3e-5
