"""Finding a steer, and its grid, whose numbers are held to the reference."""

import io
import random
from dataclasses import replace

import numpy as np
import pytest

import steerline as sl
from steerline_play.work import uploads
from steerline_play.work.contrast import Lists
from steerline_play.work.grid import Point, parse_doses
from steerline_play.work.grid_maps import cost_map, effect_map, point_at
from steerline_play.work.layer_order import coarse_to_fine
from steerline_play.work.tab import Tab
from support import actor
from support.forked import forked_server
from support.playing import UNWANTED, WANTED, failure, find_from_lists, finished, open_tab, until

pytestmark = pytest.mark.anyio


def reply_ids(reference, text, question="Say something."):
    """Returns a chat's tokens, with `text` as its reply, and where that starts."""
    asked = f"<s>[user] {question}</s>\n[assistant]\n"
    return reference.encode(asked + text, special=False), len(reference.encode(asked, special=False))


def predictions(reference, ids, start, steers, vectors):
    """Returns the logprobs [the reply's tokens, vocabulary]. To the reference, `answer` is what `reply` means here."""
    steers = [replace(steer, positions="answer") for steer in steers]
    return reference.run(ids, start, steers, vectors).logprobs[start - 1 : -1]


def measures(reference, replies, steer, vectors):
    """Returns, for each token of the replies, the steer's gain in logprob, its KL, and whether it is mispredicted."""
    gains, kls, mispredicted = [], [], []
    for ids, start in replies:
        plain = predictions(reference, ids, start, [], vectors)
        steered = predictions(reference, ids, start, [steer], vectors)
        tokens = np.array(ids[start:])
        gains += list((steered - plain)[np.arange(len(tokens)), tokens])
        kls += list((np.exp(plain) * (plain - steered)).sum(axis=1))
        mispredicted += list(steered.argmax(axis=1) != tokens)
    return gains, kls, mispredicted


def npy(array):
    content = io.BytesIO()
    np.save(content, array)
    return content.getvalue()


async def upload(tab, name, content, layers=""):
    tab.find.way = "file"
    tab.find.upload = uploads.Upload(name, content)
    tab.find.upload_layers = layers
    tab.find.start()
    await tab.find.job.ended()


async def test_every_cell_is_the_references_on_examples_that_the_vector_never_saw(tab, reference):
    tab.find.doses = "-0.3, 0.5"
    grid = await find_from_lists(tab)

    def mean_state(texts):
        replies = [reply_ids(reference, text) for text in texts]
        return np.mean([reference.states(ids)[:, start:].mean(axis=1) for ids, start in replies], axis=0)

    np.testing.assert_allclose(grid.vectors["mine"], mean_state(WANTED[:4]) - mean_state(UNWANTED[:4]), atol=1e-3)
    effects = effect_map(grid)
    costs = cost_map(grid)
    assert (effects.rows, effects.columns) == (["0.5", "-0.3"], ["0", "1", "2", "3"])
    for row, dose in enumerate((0.5, -0.3)):
        for layer in range(4):
            steer = sl.Steer("mine", [layer], alpha=dose, scale="relative", positions="reply")
            assert grid.steer(point_at(grid, row, layer)) == steer
            wanted, unwanted = (
                measures(reference, [reply_ids(reference, text) for text in side[4:]], steer, grid.vectors)
                for side in (WANTED, UNWANTED)
            )
            assert effects.cells[row][layer].value == pytest.approx(np.mean(wanted[0]) - np.mean(unwanted[0]), abs=1e-3)
            assert costs.cells[row][layer].value == pytest.approx(np.mean(wanted[1] + unwanted[1]), abs=1e-3)


async def test_a_file_alone_is_measured_by_the_tokens_that_it_changes(tab, reference, vectors):
    tab.find.doses = "0, 0.6"
    await upload(tab, "mine.npy", npy(vectors["a"][0]), layers="1,2")
    await finished(tab.find.job, tab.find.grid_job)
    grid = tab.find.grid
    assert grid.layers == [1, 2]
    replies = [(list(prompt.token_ids), prompt.spans["reply"][0]) for prompt in grid.yardstick.prompts]
    assert grid.points[Point(2, 0)].effect == 0 < grid.points[Point(2, 0.6)].effect
    _, kls, mispredicted = measures(reference, replies, grid.steer(Point(2, 0.6)), grid.vectors)
    measured = grid.points[Point(2, 0.6)]
    assert (measured.effect, measured.cost) == pytest.approx((np.mean(mispredicted), np.mean(kls)), abs=1e-3)


async def test_a_file_with_lists_has_their_grid(tab):
    from_lists = await find_from_lists(tab)
    tab.find.upload_lists = Lists("\n".join(WANTED[4:]), "\n".join(UNWANTED[4:]))
    await upload(tab, "mine.npy", npy(from_lists.vectors["mine"] * 2))
    await finished(tab.find.job, tab.find.grid_job)
    for point, measured in from_lists.points.items():
        assert tab.find.grid.points[point][:2] == pytest.approx(measured[:2], abs=1e-4)


async def test_the_same_vector_but_for_rounding_is_kept_once(tab, vectors):
    names = [tab.library.add(vectors.only(["a"]) * factor) for factor in (1, 1.00001, 1.001)]
    assert names == ["a", "a", "a-2"]
    assert tab.library.add(vectors.only(["a"]).renamed("held")) == "held-2"  # the server has one of that name


async def test_a_stopped_grid_keeps_its_cells_and_goes_on(tab):
    whole = await find_from_lists(tab)
    find = tab.find
    find.start()
    await find.job.ended()
    await until(lambda: find.grid and find.grid.points)
    find.grid_job.stop()
    await find.grid_job.ended()
    first = dict(find.grid.points)
    assert {point.layer for point in first} == {0, 2}
    assert effect_map(find.grid).cells[0][1] is None
    find.grid_job.start_again()
    await finished(find.grid_job)
    assert find.grid.points.keys() == whole.points.keys()
    assert all(find.grid.points[point] is measured for point, measured in first.items())


async def test_a_grid_that_is_tried_again_has_the_doses_on_the_screen(tab):
    await find_from_lists(tab)
    tab.find.doses = "much"
    tab.find.measure("mine")
    await failure(tab.find.grid_job)
    tab.find.doses = "0.7"
    tab.find.grid_job.start_again()
    await finished(tab.find.grid_job)
    assert {point.dose for point in tab.find.grid.points} == {0.7}


async def test_a_mistake_leaves_what_was_found(tab):
    grid = await find_from_lists(tab)
    finding = tab.find.finding
    await upload(tab, "row.npy", npy(np.ones(64)))
    assert "Only at layers" in await failure(tab.find.job)
    tab.find.doses = "much"
    tab.find.measure("mine")
    await failure(tab.find.grid_job)
    assert tab.find.grid is grid
    assert tab.find.finding is finding


async def test_lists_that_differ_get_a_yes_and_each_effect_its_interval(tab):
    wanted = [f"the cat sat on the mat {number}" for number in range(12)]
    grid = await find_from_lists(tab, wanted, unwanted=[f"Yes No High Low {number}" for number in range(12)])
    assert tab.find.finding.title == "The model tells the two lists apart"
    assert all(measured.low < measured.effect < measured.high for measured in grid.points.values())
    assert "95% interval" in effect_map(grid).cells[0][0].detail


async def test_a_new_search_drops_the_grid_under_way(tab):
    await find_from_lists(tab)
    tab.find.doses = "0.1, 0.2"
    tab.find.measure("mine")
    await until(lambda: len(tab.find.grid.points) == 4)
    grid = await find_from_lists(tab, wanted=UNWANTED, unwanted=WANTED)
    assert grid.name == "mine-2"
    np.testing.assert_allclose(grid.vectors["mine-2"], -tab.library.sets(["mine"])[0]["mine"], atol=1e-4)


async def test_lists_that_do_not_differ_get_no_yes_and_the_sdks_warning(tab):
    words = "the cat sat on mat and dog ran in park".split()  # noqa: SIM905
    draw = random.Random(0)
    texts = [" ".join(draw.choices(words, k=6)) for _ in range(40)]
    await find_from_lists(tab, wanted=texts[:20], unwanted=texts[20:])
    assert tab.find.finding.title == "The lists are not shown to differ"
    assert any("chance" in warning or "luck" in warning for warning in tab.find.job.status.warnings)


@pytest.mark.parametrize(
    ("wanted", "message"),
    [
        ("one\none\n\n", "the first list needs from 2 to 200 different examples, one on each line; it has 1"),
        ("\n".join(map(str, range(201))), "it has 201"),
        ("one\n" + "x" * 1001, "over 1000 characters"),
    ],
    ids=["repeated", "many", "long"],
)
async def test_a_wrong_list_is_named(tab, wanted, message):
    tab.find.way = "examples"
    tab.find.lists.wanted = wanted
    tab.find.start()
    assert message in await failure(tab.find.job)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("notes.txt", b"hello", "notes.txt: its ending is unknown"),
        ("cut.npy", npy(np.ones((4, 64)))[:200], "cut.npy"),
        ("wide.npy", npy(np.ones((4, 65))), "width 65"),
        ("deep.npy", npy(np.ones((9, 64))), "has 9 "),
        ("zero.npy", npy(np.zeros((4, 64))), "zero"),
        ("many.npy", npy(np.ones((21, 4, 64))), "has 21 vectors"),
        ("a\0b.npy", npy(np.ones((4, 64))), "cannot be used"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\0" not in value else "",
)
async def test_a_wrong_file_is_refused_and_nothing_is_kept(tab, name, content, message):
    await upload(tab, name, content)
    error = await failure(tab.find.job)
    assert message in error
    assert f"/{name}" not in error  # as in the path of its temporary copy
    assert tab.library.names == ["held"]


async def test_a_file_with_the_name_of_a_servers_vector_gets_another(tab, vectors):
    await upload(tab, "held.npy", npy(vectors["a"]))
    await finished(tab.find.job, tab.find.grid_job)
    assert tab.find.grid.name == "held-2"


async def test_a_set_of_another_model_is_refused(tab, tmp_path, vectors):
    sl.Vectors(vectors, {"model": "other", "architecture": "gpt2", "model_layers": "4"}).save(
        tmp_path / "v.safetensors"
    )
    await upload(tab, "v.safetensors", (tmp_path / "v.safetensors").read_bytes())
    assert "was made on other" in await failure(tab.find.job)


@pytest.mark.parametrize("text", ["", "much", "1, nan", "0,1 0,3", ", ".join(map(str, range(13)))])
def test_wrong_doses_are_refused(text):
    with pytest.raises(sl.SteerlineError, match="from 1 to 12 doses"):
        parse_doses(text)


def test_every_layer_is_measured_once_and_the_first_calls_span_the_model():
    assert coarse_to_fine(range(8)) == [[0, 4], [2, 6], [1, 5], [3, 7]]
    for depth in range(1, 90):
        assert sorted(layer for layers in coarse_to_fine(range(depth)) for layer in layers) == list(range(depth))


async def test_a_base_model_has_a_grid_and_no_search(base_server, tmp_path):
    async with open_tab(base_server.address, tmp_path) as tab:
        assert "needs a chat model" in tab.model.lacks.trait
        assert tab.find.way == "examples"
        grid = await find_from_lists(tab)
    assert len(grid.points) == 4 * 6


async def test_in_half_precision_a_cell_that_rounding_could_give_is_marked(tiny_model, tmp_path):
    with forked_server(tiny_model(), "--dtype", "bfloat16") as server:
        async with open_tab(server.address, tmp_path) as tab:
            tab.find.doses = "1e-6, 1"
            grid = await find_from_lists(tab)
    large, tiny = cost_map(grid).cells
    assert [cell.is_noise for cell in large] == [False] * 4
    assert [cell.is_noise for cell in tiny] == [True] * 4
    assert "within rounding noise" in tiny[0].detail
    large, tiny = effect_map(grid).cells
    assert sum(cell.is_noise for cell in tiny) > sum(cell.is_noise for cell in large)


async def test_two_tabs_search_for_one_trait_and_each_gets_its_verdict_and_grid(tmp_path, monkeypatch):
    tune = sl.AsyncClient.tune

    async def tune_in_the_actors_terms(client, trait, **options):
        trait = replace(trait, questions=actor.QUESTIONS)
        return await tune(client, trait, judge=actor.pirate_share, max_tokens=12, methods=["means"], **options)

    monkeypatch.setattr(sl.AsyncClient, "tune", tune_in_the_actors_terms)
    with forked_server(actor.FOLDER) as server:
        async with open_tab(server.address, tmp_path) as tab:
            other = Tab(tab.model, tab.folder)
            for find in (tab.find, other.find):
                find.trait = actor.PIRATE
                find.start()
            await until(lambda: tab.find.job.status.total)
            assert other.find.job.status.stage == "Waiting for the same search to end"
            await finished(tab.find.job, other.find.job, tab.find.grid_job, other.find.grid_job)
            tuned = tab.find.finding.tuned
            assert tab.find.finding.title == other.find.finding.title == f'"{actor.PIRATE}": the steer works'
            towards, *_, away = effect_map(tab.find.grid).cells
            assert sum(cell.value for cell in towards) > sum(cell.value for cell in away)

            tab.chat.ask(actor.QUESTIONS[0])
            tab.take_to_chat(list(tuned.steers), tuned.vectors)
            await finished(tab.chat.plain.job, tab.chat.steered.job)
    assert actor.pirate_share("", tab.chat.steered.replies[0].text) > actor.pirate_share(
        "", tab.chat.plain.replies[0].text
    )
    [stored] = tab.folder.listing().entries
    assert sl.Tuned.load(tmp_path / stored.path) == tuned
