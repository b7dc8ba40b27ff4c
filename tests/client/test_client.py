"""The two clients: their methods, their arguments, and a server that they launch."""

import asyncio
import subprocess
import sys

import numpy as np
import pandas as pd
import psutil
import pytest

import steerline as sl
from conformance.scores import TEXTS
from support.reference import assert_scores_equal


def test_the_async_client_has_the_same_methods_and_the_blocking_one_works_inside_a_loop(server, reference):
    def public(kind):
        return {name for name in dir(kind) if not name.startswith("_")}

    async def main():
        async with sl.AsyncClient(server.address) as client:
            awaited = await client.score(TEXTS, ["1", "2"])
        with sl.connect(server.address) as client:
            return awaited, client.score(TEXTS, ["1", "2"])

    assert public(sl.AsyncClient) - {"launch"} == public(sl.Client)
    for table in asyncio.run(main()):
        assert table.columns == ["row", "id", "probs", "logprobs", "mass", "expected"]
        assert_scores_equal(table.row(1, named=True), reference.logprobs(TEXTS[1], ["1", "2"]))


def test_a_job_larger_than_a_message_is_split_and_keeps_its_order(client):
    prompts = [sl.Prompt(f"cat {row % 3}", id=f"{row}{'x' * 5000}") for row in range(1100)]
    table = client.score(prompts, ["1", "2"])
    assert table["row"].to_list() == list(range(1100))
    assert table["id"].to_list() == [prompt.id for prompt in prompts]
    np.testing.assert_allclose(table["expected"][3:], table["expected"][:-3], atol=1e-4)


def test_a_vector_set_larger_than_a_message_is_uploaded(client, reference):
    rng = np.random.default_rng(1)
    many = sl.Vectors({f"v{index}": rng.normal(size=(4, 64)) for index in range(5000)})
    steers = [sl.Steer("v4999", "all", alpha=0.1)]
    row = client.score(TEXTS[:1], ["1", "2"], steers=steers, vectors=many).row(0, named=True)
    assert_scores_equal(row, reference.logprobs(TEXTS[0], ["1", "2"], steers, many))


def test_a_sweep_covers_the_layers_at_which_a_vector_has_a_row(client):
    table = client.sweep(TEXTS[:1], ["1", "2"], ["held"], alphas=[0.1])
    assert table.select("vector", "layer", "alpha").rows() == [(None, None, None), ("held", 1, 0.1), ("held", 2, 0.1)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompts": "one text"}, "prompts must be a list"),
        ({"prompts": pd.DataFrame({"text": ["a"]})}, "prompts must be a list"),
        ({"choices": {"A", "B"}}, "choices must be a list"),
        ({"prompts": [sl.Prompt("a", choices=["2", "1"])], "values": [0, 1]}, "give it values too"),
        ({"choices": "AB"}, "choices must be a list"),
        ({"prompts": ["a", None]}, "prompt 1"),
        ({"prompts": ["\ud800"]}, "not valid Unicode"),
        ({"prompts": [sl.Prompt("a", id="x"), sl.Prompt("b", id="x")]}, "2 prompts have the id 'x'"),
        ({"steers": [{"vector": "held"}]}, "list of Steer objects"),
        ({"labels": {"mass": [1]}}, "the output has its own"),
        ({"labels": {"x": [1, 2]}}, "2 values for 1 prompts"),
    ],
)
def test_a_mistake_in_the_arguments_is_named(client, arguments, message):
    with pytest.raises(sl.SteerlineError, match=message):
        client.score(**{"prompts": ["a"], "choices": ["1", "2"]} | arguments)


LAUNCH_AND_WAIT = """
import sys, time, steerline

model = steerline.launch(sys.argv[1])
print("launched", flush=True)
time.sleep(99)
"""


def test_a_launched_server_dies_with_its_parent(tiny_model):
    with subprocess.Popen([sys.executable, "-c", LAUNCH_AND_WAIT, tiny_model()], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        [child] = psutil.Process(parent.pid).children()
        parent.kill()
    psutil.wait_procs([child], timeout=5)
    assert not child.is_running() or child.status() == psutil.STATUS_ZOMBIE


def test_a_model_that_cannot_load_says_why(tmp_path):
    with pytest.raises(sl.SteerlineError, match=r"cannot load .*causal language model"):
        sl.launch(tmp_path)


def test_the_server_and_the_sdk_import_no_slow_library_until_it_is_needed():
    script = (
        "import sys, steerline_server.transport.server, steerline_cli.main;"
        "from steerline import run_study;"
        "assert not {'polars', 'statsmodels', 'torch', 'steerline_analysis'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_a_call_from_inside_a_call_is_refused_and_does_not_hang(client):
    with pytest.raises(sl.SteerlineError, match="progress callback"):
        client.score(["a"], ["1", "2"], progress=lambda *_: client.info())


def test_rows_captured_at_some_layers_are_not_silently_taken_for_the_first(client):
    [states_at_layer_2] = client.capture(["a"], layers=[2]).to_numpy()
    with pytest.warns(UserWarning, match="taken for layers 0-0"):
        client.sweep(["a"], ["1", "2"], sl.Vectors({"v": states_at_layer_2}), alphas=[1])
