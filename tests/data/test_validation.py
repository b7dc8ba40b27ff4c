"""What the records accept, how they normalise it, and what they say of the rest."""

import json
import pickle
from dataclasses import FrozenInstanceError, replace
from decimal import Decimal
from types import MappingProxyType

import numpy as np
import polars as pl
import pytest

from steerline import Monitor, Prompt, Steer, SteerlineError
from steerline_data.cases import Cases
from steerline_data.generating import Sampling
from steerline_data.specs import CaptureSpec, GenerateSpec, LossSpec, PatchSpec, ScoreSpec, SweepSpec

STEER = Steer("a", [1])
MONITOR = Monitor("a", 1)
FEATURE_MONITOR = Monitor(sae="s", feature=0)
FEATURE_GRID = Cases(sae="s", features=[0], alphas=[1])
TEXT = Prompt("a cat")
GRID = Cases(["a"], [1])
QUESTION = {"role": "user", "content": "a cat?"}
NAN = float("nan")


@pytest.mark.parametrize(
    ("record", "field", "given", "normal"),
    [
        (STEER, "layers", range(2), (0, 1)),
        (STEER, "layers", np.int64(3), (3,)),
        (STEER, "alpha", np.float32(0.5), 0.5),
        (STEER, "alpha", 2, 2.0),
        (STEER, "from_layer", np.int64(2), 2),
        (STEER, "when", MappingProxyType({"below": 1, "vector": "b"}), {"vector": "b", "below": 1.0}),
        (Steer("a", [1], op="project_out"), "vector", ["a", "b"], ("a", "b")),
        (Steer("a", [1], site="heads"), "heads", "3,0-1", (3, 0, 1)),
        (Steer("a", [1], site="heads"), "heads", np.int64(0), (0,)),
        (MONITOR, "above", 1, 1.0),
        (TEXT, "id", 7, "7"),
        (TEXT, "values", np.array([0, 1]), (0.0, 1.0)),
        (TEXT, "choices", [np.int64(4), np.array([5, 6])], ((4,), (5, 6))),
        (TEXT, "spans", {"noun": np.array([2, 5])}, {"noun": (2, 5)}),
        (TEXT, "source", TEXT, TEXT),
        (Prompt(token_ids=[1]), "token_ids", [np.int32(1), 2], (1, 2)),
        (Prompt(messages=[QUESTION]), "messages", [MappingProxyType(QUESTION)], (QUESTION,)),
        (Sampling(), "stop", "\n", ("\n",)),
        (Sampling(), "temperature", np.float32(0.5), 0.5),
        (GRID, "alphas", pl.Series([1, 2]), (1.0, 2.0)),
        (Cases(), "named", {"one": STEER}, {"one": (STEER,)}),
        (ScoreSpec(), "template_options", None, {}),
        (ScoreSpec(), "template_options", {"tools": (np.arange(2),)}, {"tools": [[0, 1]]}),
        (CaptureSpec(), "window", np.int64(8), 8),
        (PatchSpec(), "by", "position, layer", ("layer", "position")),
    ],
)
def test_a_field_has_one_normal_form(record, field, given, normal):
    made = replace(record, **{field: given})
    assert repr(getattr(made, field)) == repr(normal)
    for copy in (replace(made), pickle.loads(pickle.dumps(made))):
        assert repr(copy) == repr(made)
        assert copy == made


@pytest.mark.parametrize(
    ("record", "field", "given", "message"),
    [
        *[
            (STEER, "alpha", alpha, f"alpha must be a finite number that fits float32, not {alpha!r}")
            for alpha in (True, np.True_, "1", NAN, 1e39, Decimal(1), np.array(0.5), None)
        ],
        (STEER, "vector", b"a", "vector must be a vector's name, not b'a'"),
        (STEER, "vector", {"a"}, "vector must be a vector's name, not {'a'}"),
        (STEER, "scale", ["relative"], "scale ['relative'] is unknown; use one of absolute, relative"),
        (STEER, "keep_norm", 1, "keep_norm must be true or false, not 1"),
        (STEER, "from_layer", 1.0, "from_layer: a layer is a whole number counted from 0, not 1.0"),
        (STEER, "heads", [1], "heads go with the site 'heads', 'q', 'k' or 'v', not 'resid_post'"),
        (STEER, "when", {"vector": "b", "above": "1"}, "when.above must be a finite number that fits float32, not '1'"),
        (STEER, "when", {"vector": "b", "above": 1, "below": 0}, 'when must be {"vector": NAME, "above": NUMBER}, or'),
        (Steer(sae="s", feature=0), "feature", True, "feature must be a whole number counted from 0, not True"),
        (MONITOR, "layer", -1, "a layer is a whole number counted from 0, not -1"),
        (MONITOR, "layer", None, "a layer is a whole number counted from 0, not None"),
        (MONITOR, "vector", None, "vector must be a vector's name, not None"),
        (MONITOR, "feature", 3, "a feature needs its sae"),
        (FEATURE_MONITOR, "feature", None, "feature must be a whole number counted from 0, not None"),
        (FEATURE_MONITOR, "layer", 1, "an SAE has its own site and layer"),
        (FEATURE_MONITOR, "heads", [1], "an SAE has its own site and layer"),
        (FEATURE_GRID, "sae", None, "a grid of features needs their sae"),
        (FEATURE_GRID, "features", [], "a grid of features needs their sae, at least one feature"),
        (FEATURE_GRID, "alphas", [], "a grid of features needs their sae, at least one feature and at least one alpha"),
        (FEATURE_GRID, "features", 3, "features must be a list of whole numbers, not 3"),
        (FEATURE_GRID, "features", [3, 3], "features must list each once"),
        (FEATURE_GRID, "vectors", ["a"], "a grid is of vectors or of features"),
        (FEATURE_GRID, "layers", [1], "an SAE has its own site and layer"),
        (FEATURE_GRID, "op", "project_out", "a feature takes op 'add', or op 'clamp'"),
        (FEATURE_GRID, "named", {"one": []}, "give either cases or a grid"),
        (TEXT, "text", b"a", "text and prefill must be strings"),
        (TEXT, "token_ids", [1.0], "token_ids must be a list of whole numbers, not [1.0]"),
        (TEXT, "token_ids", [True], "token_ids must be a list of whole numbers, not [True]"),
        (TEXT, "token_ids", [2**31], "token_ids must be from 0 up to the size of the vocabulary"),
        (TEXT, "choices", [[True]], "a choice's token ids must be a list of whole numbers, not [True]"),
        (TEXT, "values", ["1"], "values must be a list of numbers, not ['1']"),
        (TEXT, "values", [NAN], "values must be finite, not [nan]"),
        (TEXT, "steers", [{"vector": "a"}], "steers must be a list of Steer objects, not [{'vector': 'a'}]"),
        (TEXT, "messages", [QUESTION, {"role": "user"}], "message 1: it needs a content, or tool_calls"),
        (TEXT, "spans", {"noun": (False, 2)}, "span 'noun' must be some of the prompt's text, or its start and stop"),
        (TEXT, "spans", {"a b": "cat"}, "'a b' cannot name a span"),
        (TEXT, "source", "a dog", "source must be a Prompt, not 'a dog'"),
        (Sampling(), "max_tokens", 4.0, "max_tokens must be a whole number from 1 to 2147483647, not 4.0"),
        (Sampling(), "ignore_eos", "maybe", "ignore_eos must be True or False, not 'maybe'"),
        (Sampling(), "top_p", 0, "top_p must be over 0 and at most 1, not 0"),
        (Sampling(), "min_p", 2, "min_p must be from 0 to 1, not 2"),
        (Sampling(), "min_p", "0", "min_p must be a finite number that fits float32, not '0'"),
        (GRID, "vectors", ["a", ""], "vector must be a vector's name, not ''"),
        (GRID, "alphas", [1, 1.0], "alphas must list each once, not [1.0, 1.0]"),
        (Cases(), "named", {"one": "a"}, "case 'one': steers must be a list of Steer objects, not 'a'"),
        (Cases(), "named", {}, "cases must map one or more names to lists of steers, not {}"),
        (ScoreSpec(), "choices", "ab", "choices must be a list of strings, not 'ab'"),
        (ScoreSpec(), "choices", {"a"}, "choices must be a list of strings, not {'a'}"),
        (ScoreSpec(), "template_options", {"a": NAN}, "template_options: it is not valid JSON"),
        (CaptureSpec(), "lens", 101, "lens is a number of tokens from 1 to 100, not 101"),
        (CaptureSpec(), "window", 1, "window must be 2 or more tokens, not 1"),
        (LossSpec(GRID), "cases", "a", "cases cannot be 'a'"),
    ],
)
def test_a_refusal_names_the_field_and_the_cause(record, field, given, message):
    with pytest.raises(SteerlineError) as refused:
        replace(record, **{field: given})
    assert str(refused.value).startswith(message)


@pytest.mark.parametrize(
    "call",
    [
        lambda: Steer("a", [1], "add"),
        lambda: Steer("a", [1], alhpa=2),
        lambda: Monitor("a", 1, 30),
        lambda: ScoreSpec(["a"]),
    ],
)
def test_a_wrong_call_is_a_type_error(call):
    with pytest.raises(TypeError, match="argument"):
        call()


def test_a_record_is_frozen_and_hashable():
    gated = Steer("a", [1], when={"vector": "b", "above": 0})
    spanned = Prompt("a cat", spans={"noun": "cat"}, steers=[gated])
    assert len({spanned, replace(spanned), TEXT}) == 2
    with pytest.raises(FrozenInstanceError):
        gated.alpha = 2


@pytest.mark.parametrize(
    ("spec", "stored"),
    [
        (
            SweepSpec(Cases(["a"], [1], layers="1-2"), choices=["x"], values=[1]),
            '{"choices": ["x"], "values": [1.0], "logprobs": true, "vectors": ["a"], "alphas": [1.0], "op": "add", '
            '"scale": "absolute", "positions": "all", "layers": [1, 2], "template_options": {}}',
        ),
        (
            GenerateSpec(Sampling(temperature=0, n=2), [STEER], [MONITOR]),
            '{"max_tokens": 16, "temperature": 0, "top_p": 1.0, "top_k": 0, "seed": null, "stop": [], '
            '"logprobs": null, "ignore_eos": false, "n": 2, "steers": [{"vector": "a", "layers": [1], "op": "add", '
            '"alpha": 1.0, "scale": "absolute", "keep_norm": false, "positions": "all", "from_layer": null, '
            '"when": null}], "monitors": [{"vector": "a", "layer": 1, "above": null, "below": null}], '
            '"template_options": {}}',
        ),
    ],
)
def test_a_request_is_described_as_stored_manifests_have_it(spec, stored):
    assert json.dumps(spec.describe(4)) == stored
