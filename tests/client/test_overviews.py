"""`stored_kind`, `overview` and `steerline show`, on today's results and on those of earlier releases."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

import steerline as sl
from steerline_cli.main import app
from support.made_up_tuned import made_up_tuned, never_tried

RELEASES = Path(__file__).parents[1] / "fixtures/releases"
STUDIES = [RELEASES / "098b7c4/run", RELEASES / "16145fc/studies/finished-run"]
TEXTS = [[0, *np.random.default_rng(row).integers(2, 300, 5).tolist()] for row in range(4)]
PNG = b"\x89PNG\r\n\x1a\n"


def show(*args):
    return CliRunner().invoke(app, ["show", *map(str, args)], catch_exceptions=False).output


@pytest.fixture(scope="module")
def stored(client, tmp_path_factory):
    """A folder that holds a loss of 50 cases, an estimated patch, a tuned steer and a circuit."""
    folder = tmp_path_factory.mktemp("stored")
    labels = {"wanted": [True, False] * 2}
    client.loss(TEXTS, vectors=["held"], alphas=list(range(1, 26)), labels=labels, out=folder / "loss")
    sources = [ids[::-1] for ids in TEXTS]
    client.patch(TEXTS, sources, ["1", "2"], method="gradient", verify=3, out=folder / "patch")
    client.circuit(TEXTS, sources, ["1", "2"], method="gradient", sizes=[5], out=folder / "circuit")
    made_up_tuned().save(folder / "tuned")
    return folder


def test_each_kind_is_known_and_nothing_else_is(stored, tmp_path):
    kinds = {"loss": "results", "patch": "results", "tuned": "tuned", "circuit": "circuit", ".": None}
    assert {name: sl.stored_kind(stored / name) for name in kinds} == kinds
    assert [sl.stored_kind(str(study)) for study in STUDIES] == ["study", "study"]
    assert sl.stored_kind(RELEASES / "098b7c4/scores.parquet") == "results"
    assert sl.stored_kind(RELEASES / "098b7c4/loss_unfinished") == "results"

    (tmp_path / "search").mkdir()
    (tmp_path / "manifest.json").write_text('{"format_version": 2, "name": "an extension"}')
    (tmp_path / "_manifest.json").write_text("[" * 100_000)
    (tmp_path / "_tuned.json").mkdir()
    (tmp_path / "empty.parquet").touch()
    (tmp_path / "loop").symlink_to("loop")
    os.mkfifo(tmp_path / "_circuit.json")
    others = [tmp_path, *tmp_path.iterdir(), tmp_path / "absent", "\0", "x" * 5000, None]
    others += [*stored.glob("*/*.parquet")]  # shards, and the tables of a finding
    assert {sl.stored_kind(path) for path in others} == {None}


def test_a_long_summary_keeps_its_largest_effects_and_says_so(stored):
    summary = sl.load(stored / "loss").summary(contrast="wanted")
    overview = sl.overview(stored / "loss", contrast="wanted", most_rows=7)
    [table] = overview.tables.values()
    assert table["effect"].to_list() == sorted(summary["effect"], key=abs, reverse=True)[:7]
    assert "vector" not in table.columns
    assert "only the 7 largest effects of 51" in overview.notes[-1]
    assert "where 'wanted' is false, less" in overview.notes[0]
    [png] = overview.pictures().values()
    assert png.startswith(PNG)

    printed = show(stored / "loss", "--contrast", "wanted")
    assert printed == f"{sl.overview(stored / 'loss', contrast='wanted')}\n--all prints every row.\n"
    assert "(baseline)" in show(stored / "loss", "--all")


def test_show_prints_every_row_of_a_summary_without_effects(client, tmp_path):
    client.capture([list(range(2, 14))], positions="all", out=tmp_path)
    assert sl.overview(tmp_path, by="position").tables["Summary"].shape == (40, 4)  # one prompt has no interval
    assert len(show(tmp_path, "--by", "position").splitlines()) > 48


def test_a_tuned_steer_has_its_verdict_its_held_out_table_and_typical_replies(stored):
    overview = sl.overview(stored / "tuned")
    assert overview.title == '"talks like a pirate": the steer works'
    assert overview.notes[0] == made_up_tuned().reason
    held_out, replies = overview.tables.values()
    assert held_out["trait"][0] == "0.82 [0.70, 0.91]"
    assert replies["reply"].to_list() == [
        f"The {case} reply {n}." for n in (6, 4, 2) for case in ("unsteered", "steered")
    ]
    assert "The steered reply 6." in str(overview)
    [attempts] = sl.overview(never_tried()).tables.values()
    assert "prompted" in attempts["case"]
    assert [len(table) for table in sl.overview(made_up_tuned(), most_rows=2).tables.values()] == [2, 2]


def test_a_circuit_is_the_same_from_its_folder_and_in_show(stored):
    overview = sl.overview(sl.Circuit.load(stored / "circuit"))
    assert "flatters" in overview.notes[-1]
    assert show(stored / "circuit") == f"{overview}\n"


@pytest.mark.parametrize("folder", STUDIES)
def test_a_study_has_its_verdicts_and_its_stored_figures(folder, tmp_path):
    run = shutil.copytree(folder, tmp_path / "run")
    summary = json.loads((run / "summary.json").read_text())
    overview = sl.overview(run)
    assert overview.tables["Verdicts"]["verdict"].to_list() == [claim["verdict"] for claim in summary["claims"]]
    assert set(summary["findings"]["cautions"]) < set(overview.notes)
    assert ("may be wrong" in overview.notes[0]) == (summary["format_version"] == 1)
    assert show(run) == f"{overview}\n" == f"{sl.overview(sl.StudyRun(run, run / 'report.html', summary, []))}\n"
    with pytest.raises(sl.SteerlineError, match=r"has no figures; `steerline study analyze"):
        overview.pictures()

    (run / "figures").mkdir()
    (run / "figures/2-accuracy.png").write_bytes(PNG + b"ours")
    assert list(overview.pictures().values()) == [PNG + b"ours"]
    (tmp_path / "private.png").write_bytes(PNG)
    (run / "figures/5-weights.png").symlink_to(tmp_path / "private.png")
    with pytest.raises(sl.SteerlineError, match="leads out of"):
        overview.pictures()
    (run / "summary.json").write_text(json.dumps(summary | {"claims": [{"number": 1}]}))
    with pytest.raises(sl.SteerlineError, match=r"damaged \(claims.0.claim"):
        sl.overview(run)


def test_the_results_of_earlier_releases_open():
    folders = [*(RELEASES / "098b7c4").iterdir(), *(RELEASES / "16145fc/results").iterdir()]
    results = [path for path in folders if sl.stored_kind(path) == "results"]
    assert len(results) == 27
    for path in results:
        overview = sl.overview(path, partial=True)
        assert not overview.tables["Summary"].is_empty()
        assert ("unfinished" in " ".join(overview.notes)) == path.name.endswith("unfinished"), path
    with pytest.raises(sl.SteerlineError, match="is incomplete"):
        sl.overview(RELEASES / "098b7c4/loss_unfinished")


@pytest.mark.parametrize(
    "name",
    [
        "loss/_manifest.json",
        "loss/part-000000000000.parquet",
        "patch/_verified-3",
        "patch/_verified-3/part-000000000000.parquet",
        "tuned/vectors.safetensors",
        "tuned/_tuned.json",
        "circuit/edges.parquet",
    ],
)
def test_no_link_is_followed_out_of_the_folder(stored, name, tmp_path):
    kind = Path(name).parts[0]
    folder = shutil.copytree(stored / kind, tmp_path / kind)
    (tmp_path / "to-the-folder").symlink_to(folder)
    whole = str(sl.overview(tmp_path / "to-the-folder"))
    (tmp_path / name).rename(tmp_path / "outside")
    (tmp_path / name).symlink_to(tmp_path / "outside")
    with pytest.raises(sl.SteerlineError, match="a link"):
        sl.overview(folder)
    assert show(folder).startswith(whole)  # as `load` does, it follows the links of the user's own folder


def test_vectors_have_their_layers_and_norms():
    overview = sl.overview(sl.Vectors({"a": {1: [3, 4], 2: [0, 1]}, "zero": np.zeros((2, 2))}))
    assert overview.tables["Vectors"].rows() == [("a", "1-2", 1, 5), ("zero", "none", None, None)]
    assert overview.plot().axes[0].lines[0].get_xydata().tolist() == [[1, 5], [2, 1]]


def test_what_has_no_overview_is_refused(stored, tmp_path):
    manifest = json.loads((stored / "loss/_manifest.json").read_text())
    for name, text in (("deep", "[" * 100_000), ("unsharded", json.dumps(manifest | {"shard_rows": 0}))):
        (tmp_path / name).mkdir()
        (tmp_path / name / "_manifest.json").write_text(text)
    for source, options, cause in [
        (tmp_path / "deep", {}, "is damaged"),
        (tmp_path / "unsharded", {}, "is damaged"),
        (tmp_path, {}, "not a folder of Steerline results"),
        (RELEASES / "16145fc/studies/unfinished-run", {}, "not a finished run"),
        (stored / "tuned", {"by": "case"}, "only a table of results"),
        (STUDIES[0], {"contrast": "wanted"}, "only a table of results"),
        (stored / "loss", {"most_rows": 0}, "most_rows must be"),
        (pl.DataFrame(), {}, "not DataFrame"),
    ]:
        with pytest.raises(sl.SteerlineError, match=cause):
            sl.overview(source, **options)


def test_show_prints_the_tables_own_rows(client, tmp_path):
    table = client.attention([list(range(2, 14))], layers=[1], positions="all", out=tmp_path)
    assert "the first 40 rows" in show(tmp_path, "--rows")
    printed = show(tmp_path, "--rows", "--all")
    assert len([line for line in printed.splitlines() if "[" in line]) == 48
    assert ", ".join(f"{weight:.4f}" for weight in table["weights"][-1]) in printed
