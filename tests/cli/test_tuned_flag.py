"""`--tuned DIR`, in the commands that steer and in `serve`."""

import json

import numpy as np
import polars as pl
import pytest
import typer.main
from openai import BadRequestError, OpenAI

import steerline as sl
from steerline_cli.main import app
from steerline_data.errors import SteerlineError
from support.forked import forked_server
from support.made_up_tuned import made_up_tuned, never_tried

PIRATE = made_up_tuned("pirate", layer=1, alpha=3.0)
POET = made_up_tuned("poet", layer=2, alpha=-2.0, outcome="no steer works", reason="It loops.")
PROMPT = "The moon is"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("tuned")
    for name, tuned in {"pirate": PIRATE, "poet": POET, "none": never_tried()}.items():
        tuned.save(root / name)
    return root


def test_every_command_with_steer_has_tuned():
    commands = typer.main.get_command(app).commands
    flags = {name: {flag.name for flag in command.params} for name, command in commands.items()}
    with_steer = {name for name in flags if "steer" in flags[name]}
    assert with_steer >= {"score", "loss", "patch", "dump", "generate"}
    assert all("tuned" in flags[name] for name in with_steer)


def test_compare_writes_the_baseline_and_the_steer(run, folders, client, tmp_path):
    flags = ["--tuned", folders / "pirate", "--temperature", 0, "--max-tokens", 8]
    run("generate", "--prompt", PROMPT, *flags, "--compare", "--out", tmp_path / "texts")
    expected = client.complete(
        [PROMPT], cases={"steered": PIRATE.steers}, vectors=PIRATE.vectors, temperature=0, max_tokens=8
    )
    written = sl.load(tmp_path / "texts").scan().collect()
    assert written["case"].to_list() == [None, "steered"]
    assert written["token_ids"].to_list() == expected["token_ids"].to_list()


def test_folders_add_their_steers_and_vectors_to_the_others(run, folders, client, vectors, tmp_path):
    vectors.save(tmp_path / "v.safetensors")
    own = {"vector": "a", "layers": [0]}
    flags = ["--tuned", folders / "pirate", "--tuned", folders / "poet"]
    flags += ["--vectors", tmp_path / "v.safetensors", "--steer", json.dumps(own)]
    with pytest.warns(UserWarning, match="poet was not shown to work: It loops") as warned:
        run("score", "--prompt", PROMPT, "--choices", " a, b", *flags, "--out", tmp_path / "s.parquet")
    assert sum("shown to work" in str(warning.message) for warning in warned) == 1

    def logprobs(steers):
        scores = client.score([PROMPT], [" a", " b"], steers=steers, vectors=PIRATE.vectors | POET.vectors | vectors)
        return scores["logprobs"][0].to_numpy()

    steers = [*PIRATE.steers, *POET.steers, sl.Steer(**own)]
    found = pl.read_parquet(tmp_path / "s.parquet")["logprobs"][0].to_numpy()
    np.testing.assert_allclose(found, logprobs(steers), atol=1e-4)
    for left_out in steers:
        assert abs(found - logprobs([steer for steer in steers if steer != left_out])).max() > 1e-2


def test_folders_that_cannot_be_used_are_refused_before_a_model_loads(invoke, folders, tmp_path):
    pirate = ["--tuned", folders / "pirate"]
    with pytest.raises(SteerlineError, match=r"holds no steer \(cannot act\): Told to"):
        invoke("generate", "--prompt", PROMPT, "--tuned", folders / "none", "--model", tmp_path)
    with pytest.raises(SteerlineError, match="as is that of an earlier --tuned"):
        invoke("generate", "--prompt", PROMPT, *pirate, *pirate, "--model", tmp_path)
    (tmp_path / "p.jsonl").write_text('{"case": "pirate", "steers": []}')
    with pytest.raises(SteerlineError, match="has a preset 'pirate'"):
        invoke("serve", tmp_path, "--port", 0, "--http-port", 0, "--presets", tmp_path / "p.jsonl", *pirate)


def test_a_server_has_the_steer_as_a_preset_and_holds_its_vector(tiny_model, folders, client):
    def text(client, **steering):
        return "".join(token.text for token in client.generate(PROMPT, max_tokens=8, temperature=0, **steering))

    expected = text(client, steers=PIRATE.steers, vectors=PIRATE.vectors)
    assert expected != text(client)
    with (
        forked_server(tiny_model(), "--http-port", 0, "--tuned", folders / "pirate") as server,
        sl.connect(server.address) as over_grpc,
        OpenAI(base_url=server.url, api_key="none") as api,
    ):
        assert [model.id for model in api.models.list()] == [str(tiny_model()), "pirate"]
        completion = api.completions.create(model="pirate", prompt=PROMPT, max_tokens=8, temperature=0)
        assert completion.choices[0].text == expected
        with pytest.raises(BadRequestError, match="preset 'pirate'"):
            api.completions.create(model="pirate", prompt=PROMPT, max_tokens=0, echo=True, logprobs=1)
        assert text(over_grpc, steers=PIRATE.steers) == expected
        assert text(over_grpc) == text(client)


def test_a_server_without_http_holds_the_vector(tiny_model, folders):
    with forked_server(tiny_model(), "--tuned", folders / "pirate") as server, sl.connect(server.address) as client:
        assert client.info().vectors == {"pirate": [1]}
