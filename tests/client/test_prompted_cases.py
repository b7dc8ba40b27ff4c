"""Cases that have a system prompt, and grids that have bands."""

import json

import grpc
import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

import steerline as sl
from steerline.v1 import steerline_pb2 as pb
from steerline_cli.main import app
from support.forked import forked_client
from support.pieces import chat

pytestmark = pytest.mark.filterwarnings("ignore:.*of the probability")
CHOICES = [" Yes", " No"]
SYSTEM = "the park and the cat"
PROMPTED = {"prompted": {"system": SYSTEM}}


def led_by(system, prompt):
    messages = [{"role": "system", "content": system}, *prompt.messages]
    return sl.Prompt(messages=messages, prefill=prompt.prefill)


def command(server, *args):
    result = CliRunner().invoke(app, [*map(str, args), "--server", server.address], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


@pytest.mark.parametrize("prompt", [chat("the dog"), led_by("No", chat("the dog"))], ids=["none", "its own"])
def test_complete_puts_the_system_prompt_first_or_in_place_of_the_chats_own(client, prompt):
    greedy = {"temperature": 0, "max_tokens": 4}
    texts = client.complete([prompt], cases=PROMPTED, **greedy)
    by_hand = client.complete([prompt, led_by(SYSTEM, chat("the dog"))], **greedy)
    assert texts["case"].to_list() == [None, "prompted"]
    columns = ["token_ids", "prompt_ids", "question"]
    assert texts.select(columns).equals(by_hand.select(columns))


def test_a_span_counts_in_the_cases_own_tokens_though_the_system_prompt_has_its_text(client, vectors):
    prompt = chat("a cat sat", spans={"who": "cat"})
    cases = {"both": {"system": SYSTEM, "steers": [sl.Steer("a", [1], positions="@who")]}}
    swept = client.sweep([prompt], CHOICES, vectors, cases=cases)
    own = sl.Prompt(messages=led_by(SYSTEM, prompt).messages, spans={"who": "a cat"})
    scored = client.score([own], CHOICES, steers=[sl.Steer("a", [1], positions="@who[-1]")], vectors=vectors)
    np.testing.assert_allclose(swept["logprobs"][1], scored["logprobs"][0], atol=1e-4)


def test_a_loss_over_other_tokens_than_the_baselines_has_no_kl(client, vectors):
    prompt = chat("the dog", "the cat sat")
    cases = PROMPTED | {"steered": [sl.Steer("a", [1])]}
    losses = client.loss([prompt], cases=cases, vectors=vectors)
    alone = client.loss([prompt, led_by(SYSTEM, prompt)])
    assert losses["kl"].is_null().to_list() == [False, True, False]
    assert losses["tokens"][:2].equals(alone["tokens"])
    np.testing.assert_allclose(losses["nll"][:2], alone["nll"], atol=1e-4)
    sl.plot(losses)
    with pytest.raises(sl.SteerlineError, match="cannot be compared token by token"):
        sl.summary(client.loss([prompt], cases=PROMPTED, per_token=True), by="position")


def test_many_prompts_keep_their_order_in_a_folder(client, vectors, tmp_path):
    prompts = [chat(f"the cat {number}", prefill="the dog " * (1 + number % 3)) for number in range(40)]
    cases = {"steered": [sl.Steer("a", [1], positions="reply")], **PROMPTED, "other": {"system": "No"}}
    losses = client.loss(prompts, on="@reply", cases=cases, vectors=vectors, out=tmp_path)
    assert losses.select("row", "case").rows() == [(row, case) for row in range(40) for case in (None, *cases)]
    alone = client.loss([led_by("No", prompt) for prompt in prompts], on="@reply")
    np.testing.assert_allclose(losses.filter(case="other")["nll"], alone["nll"], atol=1e-4)
    with pytest.raises(sl.SteerlineError, match="holds a different request"):
        client.loss(prompts, on="@reply", cases=cases | {"other": {"system": "Yes"}}, vectors=vectors, out=tmp_path)


def test_in_half_precision_it_has_noise_where_it_counts_the_baselines_tokens(tiny_model):
    prompts = [chat(text, prefill="the dog ran") for text in ("the cat", "the park", "No")]
    with forked_client(tiny_model(), "--dtype", "bfloat16") as client:
        assert sl.summary(client.sweep(prompts, CHOICES, cases=PROMPTED))["noise"][1] > 0
        assert sl.summary(client.loss(prompts, on="@reply", cases=PROMPTED))["noise"][1] > 0
        for per_token in (False, True):
            assert sl.summary(client.loss(prompts, cases=PROMPTED, per_token=per_token))["noise"][1] is None


def test_a_prompt_that_is_no_chat_is_refused_before_any_work(client, tmp_path):
    prompts = [chat("the cat"), "the dog"]
    for call in (
        lambda: client.complete(prompts, cases=PROMPTED, out=tmp_path / "out"),
        lambda: client.loss(prompts, cases=PROMPTED),
        lambda: client.sweep(prompts, CHOICES, cases=PROMPTED),
    ):
        with pytest.raises(sl.SteerlineError, match=r"case 'prompted'.*1.*it is no chat"):
            call()
    assert not (tmp_path / "out").exists()


def test_an_encoding_cannot_take_a_system_prompt(stub):
    prompt = pb.Prompt(encoding=pb.Encoding(context=[5, 6, 7]))
    with pytest.raises(Exception, match="send the chat's messages"):
        list(stub.Loss(pb.LossRequest(prompts=[prompt], cases=[pb.Case(name="a", system="No")])))


def test_a_small_request_that_stands_for_too_much_text_is_refused(stub):
    cases = [pb.Case(name=str(number), system=f"{number} " + "cat " * 2048) for number in range(64)]
    prompts = [pb.Prompt(messages=[pb.ChatMessage(role="user", content="the dog")])] * 1024
    for call, request in ((stub.Loss, pb.LossRequest), (stub.Sweep, pb.SweepRequest)):
        with pytest.raises(grpc.RpcError, match="bytes of chats under system prompts are over the limit") as refused:
            list(call(request(prompts=prompts, cases=cases)))
        assert refused.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_a_job_is_split_to_fit_that_limit_unless_one_prompt_is_over_it(client):
    def large(text):  # in bytes, and not in tokens, since the template does not write this key
        return [{"role": "user", "content": text, "note": "x" * 500_000}]

    texts = ["the cat", "the dog", "the park"]
    cases = {str(number): {"system": f"No {number}"} for number in range(17)}
    few = dict(list(cases.items())[:6])
    split = client.loss(map(large, texts), cases=few)
    np.testing.assert_allclose(split["nll"], client.loss(map(chat, texts), cases=few)["nll"], atol=1e-4)
    with pytest.raises(sl.SteerlineError, match=r"id '1' takes .* give fewer system prompts"):
        client.loss([chat("the cat"), large("the dog")], cases=cases)


def test_a_row_that_the_system_prompt_makes_too_long_is_skipped(client):
    [short] = client.tokenize([chat("the")])
    nearly_full = chat("the" + " the" * (client.info().limits["prompt_tokens"] - short.count - 1))
    with pytest.warns(UserWarning, match="id '0'; skipping"):
        losses = client.loss([nearly_full, chat("the")], cases=PROMPTED, skip_too_long=True)
    assert losses["row"].to_list() == [1, 1]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"cases": {"a": {"sytem": "x"}}}, "a dict of system and steers"),
        ({"cases": {"a": {"system": 3}}}, "case 'a': system must be a string"),
        ({"cases": {"a": {"system": "x", "steers": "y"}}}, "steers must be a list"),
        ({"cases": PROMPTED, "window": 4}, "leave the window out"),
        ({"alphas": [1], "layers": ["1-2", "2,1"]}, "twice"),
        ({"alphas": [1], "layers": ["2-9"]}, "layer 9 is out of range"),
        ({"alphas": [1], "layers": ["all"]}, "cannot be all"),
    ],
)
def test_a_bad_case_is_refused(client, vectors, options, cause):
    with pytest.raises(sl.SteerlineError, match=cause):
        client.loss([chat("the cat")], vectors=vectors, **options)


def test_the_command_takes_a_file_of_such_cases(server, client, tmp_path):
    lines = [{"case": "prompted", "system": SYSTEM}, {"case": "held", "steers": [{"vector": "held", "layers": [1]}]}]
    file = tmp_path / "cases.jsonl"
    file.write_text("\n".join(map(json.dumps, lines)))
    cases = sl.read_cases(file)
    assert cases == {"prompted": {"system": SYSTEM, "steers": []}, "held": [sl.Steer("held", [1])]}
    flags = ["--prompt", "the cat", "--chat", "--cases", file]
    command(server, "sweep", *flags, "--choices", " Yes, No", "--out", tmp_path / "sweep")
    expected = client.sweep([chat("the cat")], CHOICES, cases=cases)
    np.testing.assert_allclose(pl.read_parquet(tmp_path / "sweep/*.parquet")["kl"], expected["kl"], atol=1e-4)

    file.write_text(json.dumps(lines[0]))
    shown = command(server, "generate", *flags, "--temperature", 0, "--max-tokens", 2)
    assert "baseline" in shown and "prompted" in shown


def test_a_band_is_one_case_and_a_range_as_a_string_is_several(client, vectors):
    grid = {"vectors": [vectors, "a"], "alphas": [1, 2]}
    swept = client.sweep(["the cat"], CHOICES, layers=["0-2", 3], **grid)
    names = [f"a layer={layer} alpha={alpha}" for layer in ("0-2", 3) for alpha in (1.0, 2.0)]
    assert swept.select("case", "layer").rows() == list(zip([None, *names], [None, None, None, 3, 3], strict=True))
    scored = client.score(["the cat"], CHOICES, steers=[sl.Steer("a", [0, 1, 2], alpha=2)], vectors=vectors)
    np.testing.assert_allclose(swept["logprobs"][2], scored["logprobs"][0], atol=1e-4)
    assert client.complete(["the cat"], layers=["0-2", 3], max_tokens=1, **grid)["case"].to_list() == [None, *names]
    assert len(client.sweep(["the cat"], CHOICES, layers="0-2", **grid)) == 1 + 3 * 2


def test_the_command_sweeps_bands_and_says_which_token_the_kl_is_of(server, tmp_path):
    flags = ["--prompt", "the cat", "--choices", " Yes, No", "--alphas=-1,1", "--out", tmp_path]
    command(server, "sweep", *flags, "--layers", 1, "--band", "1-2")
    shown = CliRunner().invoke(app, ["show", str(tmp_path)]).output
    assert "held layer=1-2 alpha=1.0" in shown and "held layer=1 alpha=1.0" in shown
    assert "The kl is of the one token after the prompt" in shown
    by_alpha, against_kl = sl.load(tmp_path).plot().axes
    assert [text.get_text().strip() for text in by_alpha.get_legend().get_texts()] == ["1", "1-2"]
    assert "the one token after the prompt" in against_kl.get_xlabel()
