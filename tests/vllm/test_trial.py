"""The trial at the start, and the sites that it finds in vLLM's own layers. Run once for each model runner."""

import pytest
from families import assert_family_is_steered
from offline import engine
from vllm.model_executor.models.llama import LlamaDecoderLayer

import steerline as sl
from conformance.sites import SITES

NO_STREAM = "cannot find the residual stream in vLLM's LlamaForCausalLM in float32; run it on transformers' code"


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "mixtral", "gpt_oss"])
def test_a_family_is_steered_at_every_site(tiny_model, vectors, family):
    assert_family_is_steered(tiny_model(family), vectors, SITES)


def change_llama(monkeypatch, change):
    """Has each of Llama's layers return `change(hidden, residual)`."""
    forward = LlamaDecoderLayer.forward
    monkeypatch.setattr(LlamaDecoderLayer, "forward", lambda *args, **named: change(*forward(*args, **named)))


@pytest.mark.parametrize(
    "change",
    [lambda hidden, residual: (hidden / 2.5, residual / 2.5), lambda hidden, residual: (hidden, residual.flip(0))],
    ids=["scaled, as DeepSeek's is in float16", "with its tokens in another order"],
)
def test_a_stream_that_is_not_the_models_own_is_refused(tiny_model, monkeypatch, change):
    change_llama(monkeypatch, change)
    with pytest.raises(sl.SteerlineError, match=NO_STREAM), engine(tiny_model(), {}):
        pass


def test_a_site_whose_sum_does_not_hold_is_refused(tiny_model, monkeypatch):
    change_llama(monkeypatch, lambda mlp_output, residual: (0.9 * mlp_output, residual))
    with (
        pytest.raises(sl.SteerlineError, match="does not have 'mlp_out' alike at every layer"),
        engine(tiny_model(), {"sites": ["heads", "mlp_out"]}),
    ):
        pass
