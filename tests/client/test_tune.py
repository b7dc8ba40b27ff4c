"""`tune` from end to end, on a tiny model that can act one trait."""

import shutil
import warnings
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

import steerline as sl
from steerline.judging.chats import chat
from steerline.tuning import candidates
from steerline_cli.main import app
from support import actor
from support.forked import forked_client

PIRATE = sl.Trait(actor.PIRATE, questions=actor.QUESTIONS)
OPTIONS = {"judge": actor.pirate_share, "max_tokens": 12}
EXAMPLES = [(actor.piratical(thing), actor.plain(thing), f"Describe {thing}") for thing in actor.THINGS[1::9]]


@pytest.fixture(scope="module")
def model():
    with forked_client(actor.FOLDER) as client:
        yield client


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("tuned") / "pirate"


@pytest.fixture(scope="module")
def pirate(model, out):
    return model.tune(PIRATE, out=out, **OPTIONS)


def failed_search(model, trait, **options):
    with pytest.warns(UserWarning, match="found no steer that works"):
        tuned = model.tune(trait, **OPTIONS | options)
    assert not tuned.works
    return tuned


def test_a_sentence_gives_a_steer_that_shows_on_questions_it_never_saw(model, pirate):
    assert pirate.works is True
    things = actor.THINGS[2::9]
    prompts = [chat(f"Describe {thing}") for thing in things]
    sampling = {"max_tokens": 12, "temperature": 0}
    steered = model.complete(prompts, steers=pirate.steers, vectors=pirate.vectors, **sampling)["text"]
    right = [thing in text and "matey" in text for thing, text in zip(things, steered, strict=True)]
    assert np.mean(right) >= 0.7
    assert not any("matey" in text for text in model.complete(prompts, **sampling)["text"])


def test_both_methods_are_screened_and_only_some_trials_generate(pirate):
    trials = pirate.trials
    assert set(trials["method"]) == {"means", "train"}
    assert trials["likelihood"].null_count() == 0
    assert 0 < trials["trait"].count() < len(trials) / 2
    [chosen] = trials.filter("chosen").to_dicts()
    [steer] = pirate.steers
    assert (chosen["alpha"], chosen["layer"]) == (steer.alpha, steer.layers[0])


def test_the_verdict_rests_on_questions_that_no_earlier_stage_had(pirate, out):
    earlier = [path for pattern in ("acting*", "trials*") for path in (out / "search").glob(pattern)]
    seen = {question for path in earlier for question in pl.read_parquet(path)["question"]}
    held_out = set(pirate.replies["question"])
    assert not seen & held_out
    assert seen | held_out == set(actor.QUESTIONS)
    assert pirate.held_out["case"].to_list() == ["steered", "unsteered", "prompted", "random"]


def test_the_cost_is_that_of_the_steer_on_its_own_replies(model, pirate):
    replies = pirate.replies.filter(case="steered")
    texts = [chat(question, prefill=f"{text}</s>") for question, text in replies.select("question", "text").rows()]
    losses = model.loss(texts, on="@reply", steers=pirate.steers, vectors=pirate.vectors).filter(case="steered")
    has_ended = losses["tokens"] <= OPTIONS["max_tokens"]  # the others were cut short, and have no end token
    assert has_ended.mean() > 0.5
    np.testing.assert_allclose(replies["kl"].filter(has_ended), losses["kl"].filter(has_ended), atol=1e-3)
    costs = dict(pirate.held_out.select("case", "kl").rows())
    assert costs["unsteered"] == 0
    assert min(costs["steered"], costs["prompted"]) > costs["random"] > 0


def test_the_folder_has_the_result_and_refuses_another_search(model, pirate, out):
    assert sl.Tuned.load(out) == pirate
    for change, name in [({"seed": 1}, "seed"), ({"judge": lambda question, reply: 0}, "judge")]:
        with pytest.raises(sl.SteerlineError, match=f"holds a search with another {name}"):
            model.tune(PIRATE, out=out, **OPTIONS | change)
    with pytest.raises(sl.SteerlineError, match="holds a search with another trait"):
        model.tune(replace(PIRATE, description=actor.LATIN), out=out, **OPTIONS)
    assert sl.Tuned.load(out) == pirate


def test_a_saved_steer_is_not_replaced_by_a_search(model, pirate, tmp_path):
    pirate.save(tmp_path)
    with pytest.raises(sl.SteerlineError, match="holds a saved steer"):
        model.tune(PIRATE, out=tmp_path, **OPTIONS)
    assert sl.Tuned.load(tmp_path) == pirate


def test_show_prints_the_folder(pirate, out, tmp_path):
    shown = CliRunner().invoke(app, ["show", str(out), "--plot", str(tmp_path / "again.svg")])
    assert shown.output.startswith(str(pirate))
    assert (tmp_path / "again.svg").exists()


def test_the_fewest_questions_are_enough(model):
    assert model.tune(replace(PIRATE, questions=actor.QUESTIONS[:20]), **OPTIONS).works


def test_a_template_with_no_place_for_a_system_prompt(tmp_path):
    folder = shutil.copytree(actor.FOLDER, tmp_path / "actor")
    template = folder / "chat_template.jinja"
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
    template.write_text(refusal + template.read_text())
    with forked_client(folder) as client:
        tuned = client.tune(PIRATE, **OPTIONS)
    assert tuned.works
    assert tuned.held_out.filter(case="prompted")["kl"].item() is None


def test_an_interrupted_search_resumes_without_repeating_a_stage(model, pirate, tmp_path):
    class Interrupted(Exception):
        pass

    def interrupt(stage, done, total):
        if stage == "screening":
            raise Interrupted

    with pytest.raises(Interrupted):
        model.tune(PIRATE, out=tmp_path, progress=interrupt, **OPTIONS)
    with pytest.raises(sl.SteerlineError, match="unfinished"):
        sl.Tuned.load(tmp_path)

    stages = []
    resumed = model.tune(PIRATE, out=tmp_path, progress=lambda stage, done, total: stages.append(stage), **OPTIONS)
    assert stages[0] == "screening"
    assert resumed.steers == pirate.steers
    assert resumed.replies["text"].to_list() == pirate.replies["text"].to_list()
    [name] = pirate.vectors
    np.testing.assert_allclose(resumed.vectors[name], pirate.vectors[name], atol=1e-3)


def test_the_means_are_over_the_replies_tokens(model, tmp_path):
    trait = replace(PIRATE, examples=EXAMPLES)
    with warnings.catch_warnings(action="ignore"):  # they may not work
        model.tune(trait, out=tmp_path, methods="means", **OPTIONS)
    wanted = [chat(example.question, prefill=example.wanted) for example in trait.examples]
    unwanted = [chat(example.question, prefill=example.unwanted) for example in trait.examples]
    expected = model.extract(wanted, unwanted, positions="@prefill", pool="mean", name="means")
    found = sl.Vectors.load(tmp_path / "search/means.safetensors")
    np.testing.assert_allclose(found["means"], expected["means"], atol=1e-4)
    assert set(sl.Tuned.load(tmp_path).trials["method"]) == {"means"}


def test_a_model_that_cannot_act_the_trait_is_asked_for_examples_and_they_suffice(model):
    latin = replace(PIRATE, description=actor.LATIN)
    tuned = failed_search(model, latin)
    assert tuned.outcome == "cannot act"
    assert "`examples`" in tuned.reason
    assert tuned.steers == ()
    assert set(tuned.replies["case"]) == {"prompted", "unsteered"}

    assert model.tune(replace(latin, examples=EXAMPLES), **OPTIONS).works


def test_system_prompts_of_the_traits_own_are_used(model):
    told = f"You are an assistant who {actor.PIRATE}. Every reply of yours shows this."
    tuned = model.tune(replace(PIRATE, description=actor.LATIN, positive=told, name="own"), **OPTIONS)
    assert tuned.works
    assert list(tuned.vectors) == ["own"]


@pytest.mark.parametrize("examples", [(), EXAMPLES])
@pytest.mark.parametrize(
    "judge", [lambda question, reply: 0, lambda question, reply: 1, lambda question, reply: "big" in reply]
)
def test_a_judge_that_cannot_tell_the_sides_apart_gives_no_verdict(model, judge, examples):
    tuned = failed_search(model, replace(PIRATE, examples=examples), judge=judge)
    assert tuned.outcome == "judge cannot tell"
    assert tuned.held_out.is_empty()


def test_a_steer_that_fails_is_a_result_with_its_evidence(model, monkeypatch):
    monkeypatch.setitem(candidates.DOSES, "means", (1e-4, 2e-4))
    tuned = failed_search(model, PIRATE, methods=["means"])
    assert tuned.outcome == "no steer works"
    assert "lead over the unsteered model may be zero" in tuned.reason
    assert tuned.held_out.filter(case="prompted")["trait"].item() > 0.9


def test_training_that_learns_nothing_leaves_the_means(model, monkeypatch):
    monkeypatch.setattr(candidates, "LEARNING_RATE", 50.0)
    assert failed_search(model, PIRATE, methods=["train"]).reason.startswith("Training on")
    with warnings.catch_warnings(action="ignore"):  # the means may not work
        tuned = model.tune(PIRATE, **OPTIONS)
    assert set(tuned.trials["method"]) == {"means"}
    assert "Training found no vector" in tuned.reason


@pytest.mark.parametrize(
    ("trait", "options", "message"),
    [
        ("", {}, "described in a sentence"),
        ("missing.yaml", {}, "missing.yaml"),
        (replace(PIRATE, questions=["Why?", "why? "] * 20), {}, "20 or more different questions.*it has 1"),
        (replace(PIRATE, examples=EXAMPLES[:2]), {}, "6 or more examples"),
        (PIRATE, {"methods": ["sae"]}, "means and train"),
        (PIRATE, {"methods": []}, "means and train"),
        (PIRATE, {"seed": -1}, "seed must be"),
        (PIRATE, {"max_tokens": 0}, "max_tokens must be"),
        (PIRATE, {"max_tokens": 10**6}, "max_tokens"),
        (PIRATE, {"judge": 3}, "a judge is"),
    ],
)
def test_a_mistake_is_refused_before_any_work(model, tmp_path, trait, options, message):
    with pytest.raises(sl.SteerlineError, match=message):
        model.tune(trait, out=tmp_path / "out", **OPTIONS | options)
    assert not (tmp_path / "out").exists()
