"""In half precision, `noise` bounds how far each effect is from float32's, and what is within it is shown as such."""

import numpy as np
import polars as pl
import pytest
import torch
import transformers
from scipy import stats

import steerline as sl
from steerline_server.engines.edits.edit import CaseList
from steerline_server.engines.items import Item
from steerline_server.engines.readouts.own_tokens import OwnTokens, TokenLogprobs
from support import tiny
from support.forked import forked_client
from support.in_process import InProcess

RNG = np.random.default_rng(0)
UNRELATED = [[0, *RNG.integers(2, 300, 9).tolist()] for _ in range(8)]
ALIKE = [[*UNRELATED[0][:8], *ids[8:]] for ids in UNRELATED]
SOURCES = [[*ids[:5], 301, *ids[6:]] for ids in UNRELATED]
VECTORS = sl.Vectors({f"v{index}": RNG.normal(size=(4, 64)) for index in range(5)})
TINY_DOSE = 1e-5
LARGE_DOSE = 0.5
GRID = {"vectors": VECTORS, "alphas": [TINY_DOSE, 0.003, 0.03], "scale": "relative"}
CHOICES = ["1", "2", "3"]
EXPERIMENTS = {
    "sweep": lambda client: client.sweep(UNRELATED, CHOICES, **GRID),
    "sweep of prompts that start alike": lambda client: client.sweep(ALIKE, CHOICES, **GRID),
    "sweep at the last token": lambda client: client.sweep(UNRELATED, CHOICES, positions="last", **GRID),
    "loss": lambda client: client.loss(UNRELATED, **GRID),
    "patch": lambda client: client.patch(UNRELATED, SOURCES, CHOICES, site="heads", by="layer,head,position"),
}
pytestmark = pytest.mark.filterwarnings("ignore::steerline.LowMassWarning")


@pytest.fixture(scope="module")
def checkpoint(tiny_model, tmp_path_factory):
    """Its weights are in bfloat16, as real ones are, so that every dtype runs the same model."""
    folder = tmp_path_factory.mktemp("rounded")
    transformers.AutoModelForCausalLM.from_pretrained(tiny_model(), dtype=torch.bfloat16).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(tiny_model()).save_pretrained(folder)
    return folder


def connected(checkpoint, dtype):
    with forked_client(checkpoint, "--dtype", dtype) as client:
        yield client


@pytest.fixture(scope="module")
def exact(checkpoint):
    yield from connected(checkpoint, "float32")


@pytest.fixture(scope="module")
def bfloat16(checkpoint):
    yield from connected(checkpoint, "bfloat16")


@pytest.fixture(scope="module")
def float16(checkpoint):
    yield from connected(checkpoint, "float16")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_noise_covers_the_error_and_is_not_far_above_it(exact, dtype, request):
    half = request.getfixturevalue(dtype)
    for name, run in EXPERIMENTS.items():
        summary = sl.summary(run(half))
        truth = sl.summary(run(exact))
        moved = summary["noise"] > 0
        errors = (summary["effect"] - truth["effect"]).abs()
        assert (errors <= summary["noise"]).filter(moved).mean() >= 0.85, name
        assert (errors / summary["noise"]).filter(moved).quantile(0.9) > 0.1, name
        if "kl" in summary.columns and dtype == "bfloat16":  # float16's KL noise is below what float32 can resolve
            assert ((summary["kl"] - truth["kl"]).abs() <= summary["kl_noise"]).filter(moved).mean() >= 0.85, name


def test_noise_covers_the_error_of_a_contrast(exact, bfloat16):
    labels = {"wanted": [True] * 3 + [False] * 5}
    summary = sl.summary(bfloat16.loss(UNRELATED, labels=labels, **GRID), contrast="wanted")[1:]
    truth = sl.summary(exact.loss(UNRELATED, labels=labels, **GRID), contrast="wanted")[1:]
    shares_of_the_bound = (summary["effect"] - truth["effect"]).abs() / summary["noise"]
    assert (shares_of_the_bound <= 1).mean() >= 0.85
    assert shares_of_the_bound.quantile(0.9) > 0.1


def test_noise_covers_the_error_of_a_grid_that_has_only_the_last_layer(exact, bfloat16):
    summary = sl.summary(bfloat16.loss(UNRELATED, layers=[3], **GRID))[1:]  # without the baseline
    truth = sl.summary(exact.loss(UNRELATED, layers=[3], **GRID))[1:]
    assert ((summary["effect"] - truth["effect"]).abs() <= summary["noise"]).all()
    assert ((summary["kl"] - truth["kl"]).abs() <= summary["kl_noise"]).all()


def test_large_logits_do_not_round_away_a_steer_at_the_last_layer(tmp_path):
    """GPT-2's logits lie near -100, where bfloat16 has steps of 1/2. A bias that all tokens share does that here."""
    tiny.save("gptj", tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    model.lm_head.bias.data.fill_(-100)
    model.save_pretrained(tmp_path)

    def measured(dtype):
        served = InProcess(tmp_path, VECTORS, dtype)
        cases = CaseList([(), served.case([sl.Steer("v0", [3], alpha=0.01, scale="relative")])])
        [output] = served.run([Item(tuple(UNRELATED[0]), cases, (OwnTokens(range(1, 10), kl=True),))])
        scored = output.of(TokenLogprobs)
        return scored.logprobs[1] - scored.logprobs[0], scored.kl[1]

    for half, truth in zip(measured("bfloat16"), measured("float32"), strict=True):
        assert np.linalg.norm(half - truth) < 0.2 * np.linalg.norm(truth)


def test_a_dose_that_does_nothing_is_within_noise_and_a_large_one_is_not(bfloat16):
    table = bfloat16.sweep(UNRELATED, CHOICES, **GRID | {"alphas": [TINY_DOSE, LARGE_DOSE]})
    summary = sl.summary(table)
    slight = summary.filter(alpha=TINY_DOSE)
    large = summary.filter(alpha=LARGE_DOSE)
    assert slight["within_noise"].all()
    assert slight["kl_within_noise"].all()
    assert large["within_noise"].mean() < 0.2
    assert not large["kl_within_noise"].any()


def test_noise_is_in_the_measures_unit_where_only_some_prompts_have_values(bfloat16):
    def noise(values):
        prompts = [sl.Prompt(token_ids=ids, choices=[" Yes", " No"], values=values) for ids in UNRELATED[1:]]
        prompts.append(sl.Prompt(token_ids=UNRELATED[0], choices=[" Yes", " No"]))
        return sl.summary(bfloat16.sweep(prompts, layers=[1], **GRID))["noise"]

    assert 1 / 3 < noise([1000, -1000]).sum() / noise(()).sum() < 3  # each run may round in its own way


def test_float32_measures_no_noise(exact):
    table = EXPERIMENTS["sweep"](exact)
    assert not {"push_effects", "push_kl"} & set(table.columns)
    assert "noise" not in sl.summary(table).columns


def test_the_bounds_follow_their_formula(bfloat16):
    table = EXPERIMENTS["sweep"](bfloat16)
    rows = table.filter(vector="v1", layer=1, alpha=0.003)
    summary = sl.summary(table).filter(vector="v1", layer=1, alpha=0.003).row(0, named=True)
    pushes = np.array(rows["push_expected"].to_list())  # [prompts, pushes]
    by_means = stats.t.ppf(0.975, 3) * np.sqrt((pushes.mean(axis=0) ** 2).mean())
    by_prompts = stats.t.ppf(0.975, pushes.size) * np.sqrt((pushes**2).mean() / len(pushes))
    floor = rows["push_kl"].mean()
    assert summary["noise"] == pytest.approx(max(by_means, by_prompts))
    assert summary["kl_noise"] == pytest.approx(2 * floor + np.sqrt(summary["kl"] * floor))


def test_a_loss_by_token_has_the_noise_of_the_same_loss_by_text(bfloat16):
    texts = [*UNRELATED[:3], [0], UNRELATED[3][:5]]
    by_text = sl.summary(bfloat16.loss(texts, **GRID))
    by_token = sl.summary(bfloat16.loss(texts, per_token=True, **GRID))
    np.testing.assert_allclose(by_token.select("noise", "kl_noise"), by_text.select("noise", "kl_noise"), rtol=1e-3)


def test_a_sweep_without_logprobs_has_noise_but_none_for_the_kl(bfloat16):
    summary = sl.summary(bfloat16.sweep(UNRELATED, CHOICES, logprobs=False, **GRID))
    cases = summary.filter(pl.col("case").is_not_null())
    assert (cases["noise"] > 0).all()
    assert cases["kl_noise"].is_null().all()
    assert len(sl.plot(bfloat16.sweep(UNRELATED, CHOICES, logprobs=False, **GRID)).axes) == len(VECTORS)


def test_every_picture_shades_the_noise(bfloat16):
    named = {"one": [sl.Steer("v0", [1], alpha=0.01)], "two": [sl.Steer("v1", [2], alpha=0.01)]}
    tables = [
        EXPERIMENTS["loss"](bfloat16),
        bfloat16.sweep(UNRELATED, CHOICES, layers=[1], **GRID),
        bfloat16.sweep(UNRELATED, CHOICES, vectors=VECTORS, cases=named),
        EXPERIMENTS["patch"](bfloat16),
    ]
    for table in tables:
        panels = [axes for axes in sl.plot(table).axes if axes.get_label() != "<colorbar>"]
        for axes in panels:
            shades = [*axes.patches, *axes.collections]
            assert any(shade.get_alpha() in (0.15, 0.3) for shade in shades)
            assert "noise" in axes.get_title("right")


def test_show_names_what_is_within_noise(bfloat16, steerline, tmp_path):
    vector = sl.Vectors({"v0": VECTORS["v0"]})
    doses = [TINY_DOSE, LARGE_DOSE]
    bfloat16.dump_sweep(UNRELATED, CHOICES, vector, tmp_path, alphas=doses, layers=[1], scale="relative")
    *_, slight, large, note = steerline("show", tmp_path).stdout.strip().splitlines()
    assert slight.rstrip().endswith("effect, kl")
    assert "kl" not in large
    assert note.startswith("Rounding in bfloat16 alone could give 1 of the effects and 1 of the KLs")
