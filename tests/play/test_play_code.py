"""Copied code is run as it stands, by Python and by a shell, and gives what the page shows."""

import ast
import json
import math
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import steerline as sl
from steerline_play.work import uploads
from steerline_play.work.folder import Folder
from steerline_play.work.model import ModelLocation
from steerline_play.work.recipes import Call, Recipe, row_of
from steerline_play.work.snippets import snippets_of, snippets_to_open
from support.playing import MARKUP, find_from_lists, finished, open_tab

pytestmark = pytest.mark.anyio
AWKWARD = f"{MARKUP}\nROWS\n\t\x1b[2J é\u202e"


def run(folder, program, code):
    variables = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    result = subprocess.run([*program, "-c", code], cwd=folder, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def both(tab, recipes):
    """Runs the Python and the commands. Returns what each printed."""
    snippets = snippets_of(recipes, tab.model.location, tab.folder)
    assert all(line.isprintable() for code in snippets for line in code.split("\n"))
    printed = (
        run(tab.folder.root, [sys.executable], snippets.python),
        run(tab.folder.root, ["bash", "-e"], snippets.command),
    )
    assert not (tab.folder.root / "injected").exists()
    return printed


def written(tab):
    [stored] = tab.folder.listing().entries
    return sl.load(tab.folder.root / stored.path)


async def test_a_turn(tab, vectors):
    name = f"-{AWKWARD}"
    tab.steering.take([sl.Steer(name, [1], alpha=3.0)], vectors.only(["a"]).renamed(name))
    tab.steering.add("held")
    chat = tab.chat
    chat.sampling.seed = 5
    chat.system = AWKWARD
    chat.shade_by(name)
    chat.ask(AWKWARD)
    chat.ask("the dog")
    await finished(chat.plain.job, chat.steered.job)
    python, command = both(tab, chat.recipes(1))
    for side in chat.sides:
        reply = side.replies[1]
        _, _, python = python.partition(reply.text.replace("\r\n", "\n").replace("\r", "\n") + "\n[")
        readings = ast.literal_eval("[" + python.split("\n")[0])
        assert readings == pytest.approx([token.readings[0] for token in reply.tokens], abs=1e-4)
    tables = [sl.load(tab.folder.root / stored.path).scan().collect() for stored in tab.folder.listing().entries]
    assert sorted(table["text"].item() for table in tables) == sorted(side.replies[1].text for side in chat.sides)
    assert all(f"[{table['readings'][0][0][0]:.4f}]" in command for table in tables)

    chat.shade_by(None)
    await finished(chat.plain.job, chat.steered.job)
    _, command = both(tab, chat.recipes(1)[1:])
    assert " ".join(command.split()).endswith(" ".join(sl.visible(chat.steered.replies[1].text).split()))


@pytest.mark.parametrize("kind", ["chat", "base"])
async def test_a_vector_and_its_grid(server, base_server, tmp_path, kind):
    async with open_tab(server.address if kind == "chat" else base_server.address, tmp_path) as tab:
        tab.find.doses = "-0.3, 0.5"
        grid = await find_from_lists(tab)
        python, command = both(tab, [tab.find.recipe, grid.recipe()])
    [extracted] = tmp_path.glob("steerline-play/extract-*.safetensors")
    assert sl.Vectors.load(extracted)["mine"] == pytest.approx(grid.vectors["mine"], abs=1e-4)
    rows = [line.split() for line in python.splitlines()]
    printed = {(int(row[0]), float(row[1])): row[2:] for row in rows if len(row) == 4 and row[0] != "None"}
    summary = written(tab).summary(contrast="wanted").drop_nulls("case")
    assert len(printed) == len(summary) == len(grid.points) == 8
    for layer, dose, effect, kl in summary.select("layer", "alpha", "effect", "kl").rows():
        on_the_page = pytest.approx(grid.points[layer, dose][:2], abs=1e-4)
        assert (effect, kl) == on_the_page
        assert tuple(map(float, printed[layer, dose])) == on_the_page
        assert f"{effect:.4f}" in command
    tab.results.open(tab.folder.listing().entries[0].path)
    await finished(tab.results.job)
    [in_results] = tab.results.finding.tables.values()
    assert set(summary["effect"].round(4)) <= set(in_results["effect"].round(4))


async def test_a_files_grid(tab, vectors, tmp_path):
    vectors.save(tmp_path / "two.safetensors")
    find = tab.find
    find.way = "file"
    find.upload = uploads.Upload("two.safetensors", (tmp_path / "two.safetensors").read_bytes())
    find.start()
    await finished(find.job)
    find.measure("b")
    await finished(find.grid_job)
    python, _ = both(tab, [find.grid.recipe()])
    printed = [tuple(map(float, line.split()[2:])) for line in python.splitlines()[1:]]
    assert printed == [pytest.approx(find.grid.points[point][:2], abs=1e-4) for point in sorted(find.grid.points)]
    summary = written(tab).summary().drop_nulls("case")
    assert summary["vector"].to_list() == ["b"] * 24
    for layer, dose, *measures in summary.select("layer", "alpha", "mispredicted", "kl").rows():
        assert tuple(measures) == pytest.approx(find.grid.points[layer, dose][:2], abs=1e-4)


@pytest.mark.parametrize("view", ["lens", "attention", "patching"])
async def test_a_picture(tab, vectors, view):
    tab.steering.take([sl.Steer("a", [1], alpha=2.0)], vectors.only(["a"]))
    inspection = tab.inspection
    inspection.view = view
    inspection.is_chat = True
    inspection.texts.prompt = "the cat"
    inspection.texts.source = "the dog ran"
    inspection.texts.source_answer = "Yes"
    inspection.texts.prompt_answer = "No"
    inspection.submit()
    await finished(inspection.job)
    python, command = both(tab, [inspection.picture.recipe])
    cells = inspection.picture.map.cells
    table = written(tab).scan().collect()
    if view == "attention":
        on_the_page = [cell.value for row in cells for cell in row if cell]
        from_the_command = table.sort("position")["weights"].explode()
    else:
        on_the_page = [cell.value for row in cells[::-1] for cell in row]
        if view == "lens":
            from_the_command = (
                table.sort("layer", "position").select(pl.col("top_logprobs").list.first().exp()).to_series()
            )
        else:
            from_the_command = sl.summary(table).sort("layer", "position")["effect"]
    assert from_the_command.to_list() == pytest.approx(on_the_page, abs=1e-4)
    printed_values = from_the_command.log() if view == "lens" else from_the_command
    assert sum(f"{value:.4f}" in command for value in printed_values) >= len(on_the_page) - 2  # less any -0 or tie
    assert first_numbers(view, python) == pytest.approx(on_the_page, abs=1e-4)


def first_numbers(view, printed):
    """Reads each cell's value from the lines that a picture's Python prints, in the order of layer and position."""
    if view == "attention":
        return [
            weight for listed in re.findall(r"\[[-\d.e, ]+\]$", printed, re.MULTILINE) for weight in json.loads(listed)
        ]
    if view == "lens":
        rows = sorted(printed.splitlines(), key=lambda row: [int(word) for word in row.split()[:2]])
        return [math.exp(json.loads(row[row.rindex("[") :])[0]) for row in rows]
    found = re.findall(r"^(\d+) (\d+) (?s:.*?) (-?\d\S*)$", printed, re.MULTILINE)
    return [float(effect) for *_, effect in sorted(found, key=lambda row: (int(row[0]), int(row[1])))]


@given(st.text(min_size=1), st.text(min_size=1).filter(lambda text: "\0" not in text))
def test_any_text_reaches_python_and_the_shell_as_it_is(text, word):
    prompt = sl.Prompt(text)
    recipe = Recipe("A title", Call("score", [prompt], {}), "pass", command=["score", word], rows=[row_of(prompt)])
    snippets = snippets_of([recipe], ModelLocation(servers=["a:1"]), Folder(Path()))
    constants = [node.value for node in ast.walk(ast.parse(snippets.python)) if isinstance(node, ast.Constant)]
    assert constants == ["a:1", text]
    stand_in = "steerline() { printf '%s\\0' \"$2\"; cat; }\n"
    printed = subprocess.run(["bash", "-c", stand_in + snippets.command], capture_output=True).stdout.decode()
    argument, _, row = printed.partition("\0")
    assert argument == word
    assert pl.Series([row]).str.json_decode(pl.Struct({"text": pl.String})).item() == {"text": text}


def test_code_launches_the_model_as_the_page_did():
    recipe = Recipe("A title", Call("info", [], {}), "pass", command=["score"])
    snippets = snippets_of([recipe], ModelLocation("my model", {"dtype": "bfloat16"}), Folder(Path()))
    assert "with sl.launch('my model', dtype='bfloat16') as model:" in snippets.python
    words = shlex.split(snippets.command.replace("\\\n", ""), comments=True)
    assert words == ["steerline", "score", "--model", "my model", "--dtype", "bfloat16"]


def test_a_stored_result(client, tmp_path):
    name = "-it's $(touch injected)"
    client.score(["the cat", "the dog"], [" Yes", " No"], out=tmp_path / name)
    snippets = snippets_to_open(name)
    mean = f"{sl.load(tmp_path / name).summary()['mean'].item():.4f}"
    assert mean in run(tmp_path, [sys.executable], snippets.python)
    assert mean in run(tmp_path, ["bash"], snippets.command)
