"""`tune --portable`, and then `export` and `bake`, on the tiny model that can talk like a pirate."""

import numpy as np
import pytest
import transformers as tf

import steerline as sl
from support import actor
from support.forked import forked_client


@pytest.fixture(scope="module")
def pirate(tmp_path_factory):
    out = tmp_path_factory.mktemp("tuned") / "pirate"
    trait = sl.Trait(actor.PIRATE, questions=actor.QUESTIONS)
    with forked_client(actor.FOLDER) as model:
        model.tune(trait, judge=actor.pirate_share, max_tokens=12, portable=True, out=out)
    return out


def test_a_portable_steer_is_exported_whole(pirate, invoke, tmp_path):
    printed = invoke("export", actor.FOLDER, "--tuned", pirate, "--out", tmp_path / "pirate.gguf")
    assert "keeps 100.0% [100.0%, 100.0%] of the live steer's effect" in printed
    tuned = sl.Tuned.load(pirate)
    [steer] = tuned.steers
    assert tuned.works
    assert steer.positions == "all"
    expected = steer.alpha * tuned.vectors[steer.vector]
    np.testing.assert_allclose(sl.Vectors.load(tmp_path / "pirate.gguf")["pirate"], expected, rtol=1e-6)


def test_a_baked_steer_shows_in_stock_transformers(pirate, invoke, tmp_path):
    (tmp_path / "asked.txt").write_text("\n".join(actor.QUESTIONS[:4]))
    flags = ["--prompts", tmp_path / "asked.txt", "--chat", "--out", tmp_path / "baked"]
    printed = invoke("bake", actor.FOLDER, "--tuned", pirate, *flags)
    assert "keeps 100.0%" in printed
    assert "On 8 replies" in printed
    chat = [{"role": "user", "content": "Describe two red dogs"}]
    replies = {}
    for folder in (actor.FOLDER, tmp_path / "baked"):
        [made] = tf.pipeline("text-generation", str(folder))(chat, max_new_tokens=12, do_sample=False)
        replies[folder] = made["generated_text"][-1]["content"]
    assert "matey" not in replies[actor.FOLDER]
    assert "matey" in replies[tmp_path / "baked"]


def test_a_flag_for_reading_prompts_needs_prompts(pirate, invoke, tmp_path):
    with pytest.raises(sl.SteerlineError, match="give --prompts FILE too"):
        invoke("export", actor.FOLDER, "--tuned", pirate, "--system", "Be brief.", "--out", tmp_path / "pirate.gguf")
