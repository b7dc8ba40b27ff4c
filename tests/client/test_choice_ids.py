"""A prompt's own choices, given as token ids."""

import numpy as np
import pytest

import steerline as sl
from support.in_process import reference_logprobs


def test_token_ids_are_scored_after_the_prompt_s_own_tokens(client, reference, tmp_path):
    prompts = [sl.Prompt("the cat sat", choices=[7, 8]), sl.Prompt(token_ids=[0, 9], choices=[[7, 8], np.array([9])])]
    table = client.dump_scores(prompts, (), tmp_path).scan().collect()
    expected = [
        reference_logprobs(reference, reference.encode("the cat sat"), [[7], [8]], (), None),
        reference_logprobs(reference, [0, 9], [[7, 8], [9]], (), None),
    ]
    np.testing.assert_allclose(table["logprobs"].to_list(), expected, atol=1e-3, rtol=0)
    assert table["expected"].is_null().all()  # an id is no value


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ([7, " No"], "all strings or all token ids"),
        ([7, 7], "overlap"),
        ([7, 384], "vocabulary"),
        ([[], [7]], "no tok"),
    ],
)
def test_bad_ids_are_named(client, choices, message):
    with pytest.raises(sl.SteerlineError, match=message):
        client.score([sl.Prompt("the cat", choices=choices)])
