"""What release 098b7c4 wrote with `jobs.py`: it opens whole, and a job takes it up only if its rows are today's."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest
from polars.testing import assert_frame_equal

import steerline as sl
from release.jobs import CHOICES, COMMIT, JOBS, MODEL, SOURCES, TEXTS, fill_hub_cache
from release.stored import assert_same_tables, contents, study_command
from steerline_analysis import analyze
from steerline_analysis.study.data import load_study
from steerline_data.store.single_file import load_file
from support.serving import serve

STORED = Path(__file__).parents[1] / "fixtures/releases/098b7c4"
SAME_TODAY = ["score", "sweep", "loss", "dump", "generate"]
REFUSAL = r"earlier Steerline.*choose another --out"


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    cache = tmp_path_factory.mktemp("hub")
    fill_hub_cache(cache)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_CACHE", str(cache))
        patch.setenv("HF_HUB_OFFLINE", "1")
        with serve(MODEL, stderr=subprocess.DEVNULL) as process:
            yield process.address


@pytest.fixture(scope="module")
def model(address):
    with sl.connect(address) as client:
        yield client


def copy(name, tmp_path):
    return shutil.copytree(STORED / name, tmp_path / name)


def rows_of(folder):
    return pl.read_parquet(folder / "part-*.parquet")


@pytest.mark.parametrize("name", JOBS)
def test_a_folder_opens_whole_and_an_unfinished_one_only_when_asked_for(name):
    finished = sl.load(STORED / name)
    assert (finished.manifest.format_version, finished.manifest.revision) == (2, COMMIT)
    assert_frame_equal(finished.scan().collect(), rows_of(STORED / name))
    assert len(finished.summary())

    unfinished = STORED / f"{name}_unfinished"
    with pytest.raises(sl.SteerlineError, match="incomplete"):
        sl.load(unfinished)
    assert_frame_equal(sl.load(unfinished, partial=True).scan().collect(), rows_of(unfinished))


@pytest.mark.parametrize("name", SAME_TODAY)
def test_a_job_whose_rows_are_todays_goes_on_to_the_rows_that_the_release_gave(model, name, tmp_path):
    folder = copy(f"{name}_unfinished", tmp_path)
    JOBS[name](model, folder)
    first = Path("part-000000000000.parquet")
    assert contents(folder)[first] == contents(STORED / name)[first]
    assert_frame_equal(sl.load(folder).scan().collect(), rows_of(STORED / name), abs_tol=1e-4)

    finished = copy(name, tmp_path)
    JOBS[name](model, finished)
    assert contents(finished) == contents(STORED / name)


@pytest.mark.parametrize(
    ("job", "name"), [("seeded", "seeded"), ("patch", "patch"), ("lens", "lens"), ("sweep", "bfloat16")]
)
def test_a_folder_that_would_be_filled_differently_is_refused_and_left_as_it_is(model, job, name, tmp_path):
    folder = copy(f"{name}_unfinished", tmp_path)
    with pytest.raises(sl.SteerlineError, match=REFUSAL):
        JOBS[job](model, folder)
    assert contents(folder) == contents(STORED / f"{name}_unfinished")


def test_a_sweep_from_vllm_is_refused_since_its_other_rows_would_have_a_kl(model, tmp_path):
    folder = copy("sweep_unfinished", tmp_path)
    shard = folder / "part-000000000000.parquet"
    table = pq.read_table(shard)
    without_kl = pl.DataFrame(table).with_columns(kl=pl.lit(None, pl.Float64)).to_arrow()
    pq.write_table(without_kl.replace_schema_metadata(table.schema.metadata), shard)
    with pytest.raises(sl.SteerlineError, match=REFUSAL):
        JOBS["sweep"](model, folder)


def test_the_single_files_hold_what_the_model_gives_today(model):
    questions = sl.read_prompts(STORED / "questions.txt")
    scores = load_file(STORED / "scores.parquet").scan().collect()
    assert_frame_equal(scores, model.score(questions, CHOICES), abs_tol=1e-4)
    texts = load_file(STORED / "texts.parquet").scan().collect()
    assert_frame_equal(texts, model.complete(questions, temperature=0).select(texts.columns))


@pytest.mark.parametrize(("name", "site"), [("stream", "resid_post"), ("heads", "heads")])
def test_a_vector_set_opens_and_steers(model, name, site):
    stored = sl.Vectors.load(STORED / f"{name}.safetensors")
    today = model.extract(TEXTS[:6], SOURCES[:6], name="cat", site=site)
    assert (stored.site, stored.metadata["model"]) == (site, MODEL)
    np.testing.assert_allclose(stored["cat"], today["cat"], atol=1e-5)

    def sweep(vectors):
        return model.sweep(TEXTS[:2], CHOICES, vectors, alphas=[4], layers=[1], site=site)

    assert_frame_equal(sweep(stored), sweep(today), abs_tol=1e-4)


def test_the_study_opens_as_the_release_read_it():
    for name, text in load_study(STORED / "study/study.yaml").files().items():
        assert text == (STORED / "run" / name).read_text()


def test_the_run_is_analysed_to_the_same_numbers(tmp_path):
    run = copy("run", tmp_path)
    then = json.loads((run / "summary.json").read_bytes())
    shutil.rmtree(run / "tables")
    now = analyze(run)
    assert_same_tables(run, STORED / "run")
    assert [claim["verdict"] for claim in now["claims"]] == [claim["verdict"] for claim in then["claims"]]
    assert any("`study run` adds their test" in caution for caution in now["findings"]["cautions"])


def test_a_run_goes_on_and_repeats_only_what_it_lacks(address, tmp_path):
    run = copy("run", tmp_path)
    shutil.rmtree(max((run / "sweeps").iterdir()))
    kept = {path: path.stat().st_mtime_ns for path in run.rglob("part-*")}
    study_command("run", STORED / "study", "--server", address, "--out", run)
    assert kept == {path: path.stat().st_mtime_ns for path in kept}
    assert_same_tables(run, STORED / "run")
    assert (run / "tables/interchange.parquet").exists()
    compared = study_command("compare", run, STORED / "run", "--out", tmp_path / "both")
    assert compared.stdout.count("not judged") == 2


def test_a_run_does_not_go_on_with_another_engine(address, tmp_path):
    run = copy("run", tmp_path)
    manifest = run / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"torch"', '"vllm"'))
    with pytest.raises(sl.SteerlineError, match="a run on the vllm engine"):
        study_command("run", STORED / "study", "--server", address, "--out", run)
