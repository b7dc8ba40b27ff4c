"""Models as users have them, through the command and the SDK."""

import re
import shutil
from pathlib import Path
from typing import NamedTuple

import grpc
import psutil
import pytest

import steerline as sl
from steerline.v1 import steerline_pb2 as pb
from steerline.v1.steerline_pb2_grpc import SteerlineServiceStub
from support import tiny
from support.checkpoints import as_bin, edit_json, logprob, plain, retrained, save_adapter, served_logprob
from support.hub import running_hub
from support.serving import serve

CLOSE = {"abs": 1e-4}
SHARD_ROWS = 256


class Launched(NamedTuple):
    client: sl.Client
    folder: Path
    process: psutil.Process


@pytest.fixture(scope="module")
def launched(tiny_model, tmp_path_factory):
    """A launched copy of the tiny model, which a test may spoil, and the process that serves it."""
    folder = shutil.copytree(tiny_model(), tmp_path_factory.mktemp("launched") / "model")
    (folder / "trainer_state.json").write_text("{}")
    (folder / "optimizer.safetensors").write_text("moments")
    before = psutil.Process().children()
    with sl.launch(folder) as client:
        [process] = set(psutil.Process().children()) - set(before)
        yield Launched(client, folder, process)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with running_hub(monkeypatch, tmp_path / "cache") as running:
        yield running


def test_a_launched_server_answers_only_with_its_token(launched):
    client = launched.client
    with grpc.insecure_channel(client.address) as channel, pytest.raises(grpc.RpcError) as refusal:
        SteerlineServiceStub(channel).Info(pb.InfoRequest())
    assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED
    assert len(client.token) >= 32
    assert client.token not in " ".join(launched.process.cmdline())
    with sl.connect(client.address, token=client.token) as second:
        assert second.info() == client.info()


def test_a_loaded_model_does_not_depend_on_its_files(launched, tiny_model, tmp_path):
    client = launched.client
    folder = launched.folder
    expected = pytest.approx(logprob(plain(tiny_model())), **CLOSE)
    other = retrained(tiny_model(), tmp_path / "other")
    assert logprob(plain(other)) != expected
    shutil.copyfile(other / "model.safetensors", folder / "model.safetensors")
    assert served_logprob(client, tiny_model()) == expected
    (folder / "model.safetensors").write_bytes(b"")  # as in the middle of a copy
    assert served_logprob(client, tiny_model()) == expected


@pytest.mark.skipif(not psutil.LINUX, reason="reads the peak from /proc")
def test_loading_peaks_near_the_size_of_the_weights(launched, tmp_path):
    def peak(process):
        status = Path(f"/proc/{process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) * 1024

    tiny.save("llama", tmp_path, intermediate_size=1 << 15, num_hidden_layers=16)
    with serve(tmp_path, "--device", "cpu") as server:
        assert peak(server) - peak(launched.process) < 1.4 * (tmp_path / "model.safetensors").stat().st_size


def test_equal_copies_have_one_revision_and_other_weights_another(launched, client, tiny_model, tmp_path):
    with sl.launch(retrained(tiny_model(), tmp_path / "other")) as other:
        assert other.info().revision != client.info().revision
    assert launched.client.info().revision == client.info().revision


def test_an_adapter_beside_its_base_is_merged(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    expected = pytest.approx(logprob(save_adapter(tiny_model(), folder)), **CLOSE)
    assert logprob(plain(tiny_model())) != expected
    with sl.launch(folder) as client:
        assert served_logprob(client, folder) == expected
        assert client.info().path == "shared"


def test_a_hub_model_loads_from_one_commit_while_its_branch_moves(hub, tiny_model, tmp_path):
    """Its weights are a .bin file, for which transformers would look for a conversion in another revision."""
    other = retrained(tiny_model(), tmp_path / "other")
    hub.push("us/model", other)
    commit = hub.push("us/model", as_bin(tiny_model(), tmp_path / "bin"), "v1")
    hub.after_download = lambda name: hub.push("us/model", other, "v1")
    with sl.launch("us/model", revision="v1") as client:
        assert client.info().revision == commit != hub.commits["us/model", "v1"]
        assert served_logprob(client, other) == pytest.approx(logprob(plain(tiny_model())), **CLOSE)


def test_a_first_download_from_a_mirror_tells_a_missing_file_from_one_out_of_reach(hub, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "tuned")
    save_adapter(tiny_model(), folder)
    hub.push("us/tuned", folder)
    hub.push("us/model", as_bin(tiny_model(), tmp_path / "bin"))
    hub.is_mirror = True
    hub.forbidden = ["adapter_config.json"]
    with sl.launch("us/model") as client:
        assert served_logprob(client, tiny_model()) == pytest.approx(logprob(plain(tiny_model())), **CLOSE)
    with pytest.raises(sl.SteerlineError, match="hub cannot be reached"):
        sl.launch("us/tuned").close()


def test_a_dump_resumes_on_the_commits_of_the_adapter_and_base_that_it_began_with(hub, steerline, tiny_model, tmp_path):
    adapter = tmp_path / "adapter"
    save_adapter(tiny_model(), adapter)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="us/base")
    adapter_commit = hub.push("us/adapter", adapter)
    base_commit = hub.push("us/base", tiny_model())
    (tmp_path / "prompts.txt").write_text("a\n" * (SHARD_ROWS + 1))
    command = ["dump", tmp_path / "prompts.txt", "--model", "us/adapter", "--out", tmp_path / "acts"]
    result = steerline(*command)
    assert result.returncode == 0, result.stderr
    whole = sl.load(tmp_path / "acts")
    assert whole.manifest.revision == f"{adapter_commit}+{base_commit}"
    states = whole.to_numpy()
    _, shard = sorted((tmp_path / "acts").glob("*.parquet"))
    shard.unlink()
    hub.push("us/base", retrained(tiny_model(), tmp_path / "other"))
    hub.push("us/adapter", tiny_model())
    result = steerline(*command)
    assert result.returncode == 0, result.stderr
    assert sl.load(tmp_path / "acts").to_numpy() == pytest.approx(states, **CLOSE)


def test_generation_stops_at_the_end_token_of_the_top_level_config(tiny_model, tmp_path, monkeypatch, capfd):
    """Gemma-3 4B names the end of a turn there. The same server shows that a C++ compiler builds no kernels."""
    folder = shutil.copytree(tiny_model("gemma3-vision"), tmp_path / "model")
    (folder / "generation_config.json").unlink()
    edit_json(folder / "config.json", eos_token_id=list(range(tiny.VOCABULARY)))
    monkeypatch.setenv("CC", "g++")
    with sl.launch(folder) as client:
        assert len(list(client.generate("the cat", max_tokens=8, temperature=0))) == 1
    assert "without compiled kernels" in capfd.readouterr().err


def test_a_folder_without_a_tokenizer_is_refused(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("gemma3"), tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(sl.SteerlineError, match="tokenizer is missing"):
        sl.launch(folder).close()


def test_a_quantised_model_says_what_to_install_in_one_line(steerline, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    edit_json(folder / "config.json", quantization_config={"quant_method": "awq", "bits": 4})
    (tmp_path / "prompts.txt").write_text("the cat\n")
    [line] = steerline("score", tmp_path / "prompts.txt", "--choices", "a,b", "--model", folder).stderr.splitlines()
    assert "quantised with awq" in line
    assert "pip install" in line
