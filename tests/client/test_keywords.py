"""The keywords that methods share are declared once, and match the records that they fill."""

import inspect

import pytest

from steerline.files import FileOptions
from steerline.methods.options import GridOptions, SamplingOptions, StateOptions
from steerline_data.cases import Cases
from steerline_data.generating import Sampling
from steerline_data.readers.prompts.prompt_format import PromptFormat
from steerline_data.specs import CaptureSpec

CHOICES = ["1", "2"]
ARGUMENTS_AFTER_THE_PROMPTS = {
    "score": [CHOICES],
    "dump_scores": [CHOICES, "out"],
    "sweep": [CHOICES, ["held"]],
    "dump_sweep": [CHOICES, ["held"], "out"],
    "loss": [],
    "patch": [["b"], CHOICES],
    "attention": [],
    "logit_attribution": [CHOICES],
    "capture": [],
    "dump": ["out"],
    "dump_on_server": ["out"],
    "complete": [],
}


@pytest.mark.parametrize(
    ("options", "record", "given_apart"),
    [
        (SamplingOptions, Sampling, {"logprobs"}),
        (StateOptions, CaptureSpec, {"choices", "values"}),
        (GridOptions, Cases, {"vectors", "named"}),
        (FileOptions, PromptFormat, {"scored"}),
    ],
)
def test_every_field_of_a_record_is_a_keyword(options, record, given_apart):
    assert options.__annotations__.keys() | given_apart == inspect.signature(record).parameters.keys()


@pytest.mark.parametrize("method", ARGUMENTS_AFTER_THE_PROMPTS)
def test_a_misspelt_keyword_is_named(client, method, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(TypeError, match=rf"{method}\(\) got an unexpected keyword argument 'lables'"):
        getattr(client, method)(["a"], *ARGUMENTS_AFTER_THE_PROMPTS[method], lables={"x": [1]})


def test_a_keyword_of_another_method_is_refused(client):
    with pytest.raises(TypeError, match="'alphas'"):
        list(client.generate("a", alphas=[1]))
    with pytest.raises(TypeError, match="'logprobs'"):
        client.complete(["a"], logprobs=2)
    with pytest.raises(TypeError, match="'choices'"):
        client.dump_on_server(["a"], "out", choices=CHOICES)
