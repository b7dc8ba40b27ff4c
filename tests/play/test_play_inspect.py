"""The lens, attention and patching maps, held to the reference."""

import numpy as np
import pytest
import torch

import steerline as sl
from steerline_play.work.maps import token_label
from support.forked import forked_server
from support.playing import failure, finished, open_tab
from support.reference import Reference

pytestmark = pytest.mark.anyio
PROMPT = "the cat sat on the"
STEER = sl.Steer("a", [1], alpha=2.0)


async def picture(tab, view, **texts):
    inspection = tab.inspection
    inspection.view = view
    for name, text in {"prompt": PROMPT, **texts}.items():
        setattr(inspection.texts, name, text)
    inspection.submit()
    await inspection.job.ended()
    return inspection.picture


def values(shown):
    return np.array([[cell.value if cell else 0 for cell in row] for row in shown.map.cells])


@pytest.mark.parametrize("is_steered", [False, True])
async def test_the_lens_has_each_states_likeliest_token(tab, reference, vectors, is_steered):
    tab.steering.take([STEER], vectors.only(["a"]))
    tab.inspection.is_steered = is_steered
    shown = await picture(tab, "lens")
    states = reference.states(PROMPT, [STEER] if is_steered else [], vectors)
    with torch.no_grad():
        top = reference.model.lm_head(reference.model.model.norm(torch.tensor(states))).softmax(-1).max(-1)
    assert shown.map.rows == ["3", "2", "1", "0"]
    assert shown.map.columns == ["<s>", "the", "·cat", "·sat", "·on", "·the"]
    np.testing.assert_allclose(values(shown)[::-1], top.values, atol=1e-3)
    expected = [token_label(reference.tokenizer.decode(token)) for token in top.indices[-1]]
    assert [cell.text for cell in shown.map.cells[0]] == expected


async def test_attention_is_the_chosen_heads_and_follows_the_steers(tab, reference, vectors):
    tab.inspection.layer = 2
    tab.inspection.head = 3
    np.testing.assert_allclose(values(await picture(tab, "attention")), reference.attention(PROMPT)[2, 3], atol=1e-4)
    tab.steering.take([STEER], vectors.only(["a"]))
    tab.show("inspect")
    assert tab.inspection.picture is None
    await finished(tab.inspection.job)
    expected = reference.attention(PROMPT, [STEER], vectors)[2, 3]
    np.testing.assert_allclose(values(tab.inspection.picture), expected, atol=1e-4)


async def test_a_hybrid_offers_only_its_layers_of_attention(tiny_model, tmp_path):
    with forked_server(tiny_model("lfm2")) as server:
        async with open_tab(server.address, tmp_path) as tab:
            assert (tab.inspection.layers, tab.inspection.layer) == ([1, 3], 3)
            shown = await picture(tab, "attention")
    np.testing.assert_allclose(values(shown), Reference(tiny_model("lfm2")).attention(PROMPT)[-1, 0], atol=1e-4)


@pytest.mark.parametrize(
    ("prompt", "source"),
    [(PROMPT, "the dog sat on the"), (PROMPT, "the dog ran in the park and"), ("the cat sat ", "the dog ")],
    ids=["one length", "a longer source", "a final space"],
)
async def test_a_patch_is_the_share_of_the_way_to_the_source(tab, reference, prompt, source):
    answers = ["Yes", "No"] if prompt.endswith(" ") else [" Yes", " No"]
    shown = await picture(
        tab, "patching", prompt=prompt, source=source, source_answer=answers[0], prompt_answer=answers[1]
    )
    ids, ([yes], [no]) = reference.split(prompt, answers)
    source_ids, _ = reference.split(source, answers)
    source_states = reference.states(source_ids)

    def log_odds(tokens, patch=None):
        logprobs = reference.run(tokens, len(tokens), patch=patch).logprobs[-1]
        return logprobs[yes] - logprobs[no]

    def effect(layer, from_the_end):
        def patch(at, states):
            if at == layer:
                states[from_the_end] = torch.tensor(source_states[layer, from_the_end])

        return (log_odds(ids, patch) - log_odds(ids)) / (log_odds(source_ids) - log_odds(ids))

    lined_up = min(len(ids), len(source_ids))
    expected = [[effect(layer, place) for place in range(-lined_up, 0)] for layer in (3, 2, 1, 0)]
    np.testing.assert_allclose(values(shown), expected, atol=1e-3)
    assert shown.map.columns == [token_label(reference.tokenizer.decode(token)) for token in ids[-lined_up:]]


@pytest.mark.parametrize(
    ("view", "texts", "message"),
    [
        ("lens", {"prompt": ""}, "the prompt is empty"),
        ("attention", {"prompt": "cat " * 200}, "the limit is 128 tokens"),
        ("patching", {"source": PROMPT}, "the two prompts are the same"),
        ("patching", {"source_answer": " No", "prompt_answer": " No"}, "both prompts' answer is ' No'"),
    ],
)
async def test_a_mistake_is_named_and_leaves_no_old_picture(tab, view, texts, message):
    assert await picture(tab, "lens")
    assert await picture(tab, view, **texts) is None
    assert message in await failure(tab.inspection.job)
