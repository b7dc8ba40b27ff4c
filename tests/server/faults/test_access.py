"""Who may call a server, what code it runs, and what it writes down of a call."""

import json
import os
import shutil
import ssl
import subprocess
from contextlib import closing
from http.client import HTTPSConnection
from urllib.parse import urlsplit

import grpc
import pytest
import trustme

import steerline as sl
from steerline.v1 import steerline_pb2 as pb
from steerline.v1.steerline_pb2_grpc import SteerlineServiceStub
from steerline_server.engines.checkpoint import find_checkpoint
from support.serving import COMMAND, metric, serve, until

TOKEN = "open-sesame"
METHODS = list(pb.DESCRIPTOR.services_by_name["SteerlineService"].methods)


@pytest.fixture(scope="module")
def guarded(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(folder / "ca")
    certificate.cert_chain_pems[0].write_to_path(folder / "cert")
    certificate.private_key_pem.write_to_path(folder / "key")
    (folder / "token").write_text(f"{TOKEN}\r\n", encoding="utf-8-sig")
    flags = ["--tls-cert", folder / "cert", "--tls-key", folder / "key", "--token-file", folder / "token"]
    flags += ["--data-dir", folder, "--http-port", 0]
    with (folder / "log").open("w") as log, serve(tiny_model(), *flags, stderr=log) as server:
        server.folder = folder
        yield server


def test_the_sdk_and_the_command_get_in_with_the_certificate_and_the_token(guarded, vectors, tmp_path):
    with sl.connect(guarded.address, token=TOKEN, tls_ca=guarded.folder / "ca") as client:
        assert len(client.score(["a"], ["1"], steers=[sl.Steer("a", [0])], vectors=vectors)) == 1
    (tmp_path / "p.txt").write_text("a")
    environment = os.environ | {"STEERLINE_TOKEN": TOKEN, "STEERLINE_TLS_CA": str(guarded.folder / "ca")}
    command = [COMMAND, "dump", tmp_path / "p.txt", "--server", guarded.address, "--server-out", "mine"]
    subprocess.run(command, env=environment, check=True)
    assert sl.load(guarded.folder / "mine").manifest.rows == 1


def test_a_caller_that_lacks_one_is_told_which(guarded):
    trusting = {"tls_ca": guarded.folder / "ca"}
    for address, given, message in [
        (guarded.address, trusting, "needs a token; set STEERLINE_TOKEN"),
        (guarded.address, trusting | {"token": TOKEN[:-1]}, "the token is wrong"),
        (guarded.address, {"token": TOKEN}, "STEERLINE_TLS_CA trusts"),
        (guarded.address.removeprefix("tls://"), {"token": TOKEN}, "the address is tls://"),
    ]:
        with sl.connect(address, **given) as client, pytest.raises(sl.SteerlineError, match=message):
            client.info()
    assert TOKEN[:-1] not in (guarded.folder / "log").read_text()


@pytest.mark.parametrize("method", METHODS, ids=lambda method: method.name)
def test_every_call_needs_the_token(guarded, method):
    credentials = grpc.ssl_channel_credentials((guarded.folder / "ca").read_bytes())
    request = getattr(pb, method.input_type.name)()
    with grpc.secure_channel(guarded.address.removeprefix("tls://"), credentials) as channel:
        call = getattr(SteerlineServiceStub(channel), method.name)
        with pytest.raises(grpc.RpcError) as caught:
            list(call(iter([request]) if method.client_streaming else request))
    assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_http_has_the_token_and_the_certificate_of_grpc(guarded):
    context = ssl.create_default_context(cafile=guarded.folder / "ca")

    def status(method, path, token=None):
        headers = {"Content-Type": "application/json"}
        if token:
            headers["Authorization"] = f"Bearer {token}"
        body = json.dumps({"prompt": "a", "max_tokens": 2}) if method == "POST" else None
        with closing(HTTPSConnection(urlsplit(guarded.url).netloc, context=context, timeout=60)) as connection:
            connection.request(method, path, body, headers)
            return connection.getresponse().status

    assert [status("POST", "/v1/completions", token) for token in (TOKEN, TOKEN[:-1], None)] == [200, 401, 401]
    assert [status("POST", path) for path in ("/v1/chat/completions", "/tokenize", "/detokenize")] == [401] * 3
    assert [status("GET", path) for path in ("/v1/models", "/v1/models/a", "/tokenizer_info")] == [401] * 3
    assert status("GET", "/health") == 200

    log = (guarded.folder / "log").read_text()
    calls = [json.loads(line) for line in log.splitlines() if line.startswith("{")]
    outcomes = [call["outcome"] for call in calls if call["method"] == "/v1/completions"]
    assert outcomes == ["OK", "UNAUTHENTICATED", "UNAUTHENTICATED"]
    assert TOKEN[:-1] not in log


def test_listening_beyond_loopback_takes_a_token_or_a_flag(steerline, tmp_path):
    (tmp_path / "empty").touch()
    # An address that is reserved for documentation: a server that gets past the check still cannot listen on it.
    for flags, message in [
        ([], "or say --allow-unauthenticated"),
        (["--token-file", tmp_path / "empty"], "the token is empty"),
        (["--allow-unauthenticated"], "cannot listen on 192.0.2.1"),
    ]:
        assert message in steerline("serve", tmp_path, "--host", "192.0.2.1", *flags).stderr


def test_a_models_own_code_runs_only_when_asked_for(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    (folder / "own.py").write_text(
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\nimport transformers as t\n"
        "class Config(t.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(t.LlamaForCausalLM):\n    config_class = Config\n"
    )
    own_code = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | own_code))
    with pytest.raises(sl.SteerlineError, match=r"has code of its own.*--trust-remote-code"):
        find_checkpoint(str(folder))
    assert not (tmp_path / "ran").exists()
    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    with serve(folder, "--trust-remote-code", env=environment) as server, sl.connect(server.address) as client:
        assert client.info().path == "plain"
        assert len(client.score(["a"], ["1"])) == 1
    assert (tmp_path / "ran").exists()


def test_each_call_leaves_one_log_line_and_its_metrics_and_no_prompt(server, stub):
    def figures():
        names = ["tokens_computed_total", "tokens_saved_total", "batch_tokens_count", "request_seconds_count"]
        values = {name: metric(server, name) for name in names}
        for outcome in ("OK", "INVALID_ARGUMENT"):
            values[outcome] = metric(server, "requests_total", method="Score", outcome=outcome)
        return values

    until(lambda: metric(server, "active_calls") == 0)
    before = figures()
    start = len(server.log.read_text())
    usage = stub.Score(pb.ScoreRequest(prompts=[{"text": "my secret"}] * 3, choices=["1"])).usage
    with pytest.raises(grpc.RpcError, match="secret"):
        stub.Score(pb.ScoreRequest(prompts=[{"text": "my secret", "id": "secret"}], choices=["secret", "secret"]))
    until(lambda: server.log.read_text()[start:].count("\n") >= 2)
    lines = [json.loads(line) for line in server.log.read_text()[start:].splitlines()]
    seen = [(line["method"], line["outcome"], line["tokens"], line["computed_tokens"]) for line in lines]
    assert seen == [("Score", "OK", usage.tokens, usage.computed_tokens), ("Score", "INVALID_ARGUMENT", 0, 0)]
    assert 0 < usage.computed_tokens <= usage.tokens / 3
    assert "secret" not in server.log.read_text()
    changes = {name: value - before[name] for name, value in figures().items()}
    expected = {
        "tokens_computed_total": usage.computed_tokens,
        "tokens_saved_total": usage.tokens - usage.computed_tokens,
        "batch_tokens_count": 1,
        "request_seconds_count": 2,
        "OK": 1,
        "INVALID_ARGUMENT": 1,
    }
    assert changes == pytest.approx(expected)
