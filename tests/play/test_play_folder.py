"""Results in the page's folder, and nothing outside it."""

import json
import os
import shutil
from pathlib import Path

import pytest

import steerline as sl
from steerline_play.work import folder as folders
from steerline_play.work.folder import Folder
from support.made_up_tuned import made_up_tuned, never_tried
from support.playing import failure, finished

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def outside(client, tmp_path_factory):
    folder = tmp_path_factory.mktemp("outside") / "scores"
    client.score(["the cat", "the dog"], [" Yes", " No"], out=folder)
    return folder


async def test_each_kind_is_listed_and_opens_with_its_picture(tab, tmp_path, outside, client):
    shutil.copytree(outside, tmp_path / "runs/first/scores")
    shutil.copytree(outside, tmp_path / ".hidden")
    made_up_tuned().save(tmp_path / "pirate")
    never_tried().save(tmp_path / "klingon")
    client.circuit(["the cat sat"], ["the dog sat"], [" Yes", " No"], out=tmp_path / "circuit")
    (tmp_path / "app/search").mkdir(parents=True)
    tab.show("results")
    await finished(tab.results.listing_job)
    listed = [("circuit", "circuit"), ("klingon", "tuned"), ("pirate", "tuned"), ("runs/first/scores", "results")]
    assert tab.results.listing == (listed, True)
    for path, _ in listed:
        tab.results.open(path)
        await finished(tab.results.job)
        finding = tab.results.finding
        assert finding.title == sl.overview(tmp_path / path).title
        assert finding.tables
        assert (finding.tuned is not None) == (path == "pirate")
        if path != "klingon":
            assert next(iter(finding.pictures.values())).startswith(b"\x89PNG")


@pytest.mark.parametrize(("wanted", "contrast"), [([True, False], "wanted"), ([True, True], None)])
async def test_a_loss_is_contrasted_only_if_it_has_both_sides(tab, tmp_path, client, wanted, contrast):
    client.loss(["the cat sat", "the dog ran"], labels={"wanted": wanted}, out=tmp_path / "loss")
    tab.results.open("loss")
    await finished(tab.results.job)
    assert tab.results.contrast == contrast


async def test_a_study_opens_with_its_verdicts(tab, tmp_path):
    stored = max(Path(__file__).parents[1].glob("fixtures/releases/**/summary.json")).parent
    shutil.copytree(stored, tmp_path / "study")
    tab.results.open("study")
    await finished(tab.results.job)
    assert len(tab.results.finding.tables["Verdicts"]) == len(
        json.loads((stored / "summary.json").read_text())["claims"]
    )


async def test_a_damaged_result_says_so_in_the_place_of_the_last(tab, tmp_path, outside):
    shutil.copytree(outside, tmp_path / "whole")
    shutil.copytree(outside, tmp_path / "damaged")
    [shard] = (tmp_path / "damaged").glob("*.parquet")
    shard.write_bytes(shard.read_bytes()[:100])
    tab.results.open("whole")
    await finished(tab.results.job)
    tab.results.open("damaged")
    assert shard.name in await failure(tab.results.job)
    assert tab.results.finding is None


@pytest.mark.parametrize("way", ["absolute", "parent", "linked folder", "linked shard", "linked manifest", "two links"])
async def test_nothing_outside_is_opened_or_listed(tab, tmp_path, outside, way):
    path = "scores"
    if way == "absolute":
        path = str(outside)
    elif way == "parent":
        path = f"../{outside.parent.name}/scores"
    elif way == "linked folder":
        (tmp_path / path).symlink_to(outside)
    elif way == "two links":
        shutil.copytree(outside, tmp_path / path)
        (tmp_path / "inner").mkdir()
        (tmp_path / "inner/file").symlink_to(outside / "_manifest.json")
        (tmp_path / path / "figures").symlink_to(tmp_path / "inner")
    else:
        shutil.copytree(outside, tmp_path / path)
        [file] = (tmp_path / path).glob("*.parquet" if way == "linked shard" else "_manifest.json")
        file.unlink()
        file.symlink_to(outside / file.name)
    tab.results.open(path)
    error = await failure(tab.results.job)
    assert "leads outside the folder" in error or "holds a link to a folder" in error
    if way in ("linked folder", "linked manifest"):
        assert tab.folder.listing().entries == []


async def test_a_pipe_in_a_folder_is_refused_and_not_waited_on(tab, tmp_path):
    made_up_tuned().save(tmp_path / "pirate")
    (tmp_path / "pirate/vectors.safetensors").unlink()
    os.mkfifo(tmp_path / "pirate/vectors.safetensors")
    tab.results.open("pirate")
    assert "vectors.safetensors" in await failure(tab.results.job)


def test_nothing_is_written_through_a_link(tmp_path, outside, vectors):
    (tmp_path / "steerline-play").symlink_to(outside)
    with pytest.raises(sl.SteerlineError, match="leads outside the folder"):
        Folder(tmp_path).keep(vectors)


def test_a_vectors_name_cannot_choose_its_path(tmp_path, vectors):
    path = Folder(tmp_path).keep(vectors.only(["a"]).renamed("../../etc/x"))
    assert [file.relative_to(tmp_path).as_posix() for file in tmp_path.rglob("*.*")] == [str(path)]
    assert path.parent.name == "steerline-play"


def test_a_listing_that_is_cut_short_says_so(tmp_path, outside, monkeypatch):
    monkeypatch.setattr(folders, "MOST_LISTED", 2)
    for name in "abc":
        shutil.copytree(outside, tmp_path / name)
    assert Folder(tmp_path).listing() == ([("a", "results"), ("b", "results")], False)
