"""Template options reach the server from every job, and are part of the request that a folder records."""

import json
import shutil

import polars as pl
import pytest

import steerline as sl
from support.forked import forked_server

CHATS = [[{"role": "user", "content": "Is it so?"}]]
OPTIONS = {"tools": [{"name": "a", "about": "b"}]}


def test_every_job_sends_and_records_its_template_options(tiny_model, steerline, vectors, tmp_path):
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    template = model / "chat_template.jinja"
    template.write_text("{% if tools %}{{ tools | tojson }}{% endif %}" + template.read_text())
    asked = {"template_options": OPTIONS}
    choices = ["1", "2"]
    with (
        forked_server(model, "--data-dir", tmp_path) as server,
        sl.connect(server.address) as client,
    ):
        [plain] = client.tokenize(CHATS)
        [tokens] = client.tokenize(CHATS, pieces=True, **asked)
        assert tokens.count > plain.count
        expected = client.score([tokens.token_ids], choices)["expected"][0]
        assert client.score(CHATS, choices)["expected"][0] != pytest.approx(expected, abs=1e-3)
        for table in (
            client.score(CHATS, choices, **asked),
            client.sweep(CHATS, choices, vectors, alphas=[1], **asked),
            client.capture(CHATS, choices=choices, **asked).scores,
            client.dump_scores(CHATS, choices, tmp_path / "scores", **asked).scan().collect(),
            client.dump_sweep(CHATS, choices, vectors, tmp_path / "sweep", alphas=[1], **asked).scan().collect(),
        ):
            assert table["expected"][0] == pytest.approx(expected, abs=1e-3)

        client.dump_on_server(CHATS, "there", **asked)
        there = sl.load(tmp_path / "there")
        here = client.dump(CHATS, tmp_path / "here", **asked)
        assert here.manifest == there.manifest
        assert here.manifest.request["template_options"] == OPTIONS
        for results in (here, there):
            assert set(results.scan().collect()["position"]) == {tokens.count - 1}
        for other in (None, {"tools": [{"about": "b", "name": "a"}]}):
            with pytest.raises(sl.SteerlineError, match=r"different request \(template_options"):
                client.dump(CHATS, tmp_path / "here", template_options=other)

        (tmp_path / "p.txt").write_text("Is it so?")
        flags = ["--chat", "--template-option", f"tools={json.dumps(OPTIONS['tools'])}", "--temperature", 0]
        steerline("generate", tmp_path / "p.txt", *flags, "--server", server.address, "--out", tmp_path / "g.parquet")
        continued = [token.token_id for token in client.generate(tokens.token_ids, temperature=0)]
        assert pl.read_parquet(tmp_path / "g.parquet")["token_ids"].to_list() == [continued]
        assert [token.token_id for token in client.generate(CHATS[0], temperature=0, **asked)] == continued
