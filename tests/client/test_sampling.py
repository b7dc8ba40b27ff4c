"""Seeds, several samples, and the penalties, through the SDK and the command."""

import grpc
import numpy as np
import polars as pl
import pytest

import steerline as sl
from steerline.v1 import steerline_pb2 as pb
from steerline.v1.steerline_pb2_grpc import SteerlineServiceStub
from support.forked import forked_server

ASKED = {"max_tokens": 8, "ignore_eos": True}


def samples(table):
    return [tuple(ids) for ids in table["token_ids"].to_list()]


def test_two_seeds_share_no_sample_over_rows_or_over_n(client):
    def draw(seed):
        return samples(client.complete(["the cat"] * 4, n=3, seed=seed, **ASKED))

    drawn = draw(seed=0)
    assert len({*drawn, *draw(seed=1)}) == 24
    assert draw(seed=0) == drawn


def test_the_cases_of_one_row_share_their_seed_and_the_first_row_has_the_seed_itself(client):
    table = client.complete(["the cat"] * 2, cases={"no dose": [sl.Steer("held", [1], alpha=0)]}, seed=5, **ASKED)
    first, first_again, second, second_again = samples(table)
    assert first == first_again != second == second_again
    assert tuple(token.token_id for token in client.generate("the cat", seed=5, **ASKED)) == first


def test_each_sample_is_a_row_and_the_summary_counts_prompts(client):
    table = client.complete(["the cat", "a dog"], n=3, seed=0, **ASKED)
    assert table.select("row", "sample").rows() == [(row, sample) for row in range(2) for sample in range(3)]
    assert sl.summary(table).select("prompts", "tokens", "length").rows() == [(2, 8.0, 1.0)]
    tokens = list(client.generate("the cat", n=3, seed=0, **ASKED))
    streamed = [tuple(token.token_id for token in tokens if token.sample == sample) for sample in range(3)]
    assert streamed == samples(table)[:3]
    assert "sample" not in client.complete(["the cat"], **ASKED).columns


@pytest.mark.parametrize("penalty", ["repetition_penalty", "presence_penalty", "frequency_penalty"])
def test_a_penalty_gives_the_greedy_tokens_of_its_definition(client, reference, penalty):
    prompt = reference.encode("the cat sat on the mat")
    answer = []
    amount = 0.2 if penalty == "repetition_penalty" else -2  # each favours repeats, which a random model seldom has
    for _ in range(12):
        logits = reference.logits(prompt + answer)[-1].astype(float)
        counts = np.bincount(answer, minlength=len(logits))
        if penalty == "repetition_penalty":
            seen = list({*prompt, *answer})
            logits[seen] = np.where(logits[seen] > 0, logits[seen] / amount, logits[seen] * amount)
        elif penalty == "frequency_penalty":
            logits -= amount * counts
        else:
            logits[counts > 0] -= amount
        answer.append(int(logits.argmax()))
    asked = {"max_tokens": 12, "temperature": 0, "ignore_eos": True}
    assert samples(client.complete([prompt], **asked, **{penalty: amount})) == [tuple(answer)]
    assert samples(client.complete([prompt], **asked)) != [tuple(answer)]


def test_a_min_p_of_one_leaves_only_the_likeliest_token(client):
    greedy = samples(client.complete(["the cat"], temperature=0, **ASKED))
    assert samples(client.complete(["the cat"], min_p=1, **ASKED)) == greedy


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"n": 0}, "n must be"),
        ({"n": 10**6}, "limit of 1024"),
        ({"min_p": 2}, "min_p must be from 0 to 1"),
        ({"repetition_penalty": 0}, "repetition_penalty must be"),
    ],
)
def test_a_bad_setting_is_named(client, asked, message):
    with pytest.raises(sl.SteerlineError, match=message):
        client.complete(["the cat"], **asked)


def test_the_command_has_every_field(steerline, server, client, tmp_path):
    (tmp_path / "p.txt").write_text("the cat\na dog\n")
    asked = {"n": 2, "seed": 3, "min_p": 0.1, "repetition_penalty": 1.2, "presence_penalty": 1, "frequency_penalty": 1}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in asked.items()]
    command = ["generate", tmp_path / "p.txt", "--server", server.address, "--ignore-eos", *flags]
    assert "Wrote 4 texts" in steerline(*command, "--out", tmp_path / "out").stdout
    expected = client.complete(["the cat", "a dog"], ignore_eos=True, **asked)
    assert samples(pl.read_parquet(tmp_path / "out/*.parquet")) == samples(expected)
    assert asked.items() <= sl.load(tmp_path / "out").manifest.request.items()


def test_each_sample_counts_against_the_limit_of_streams(tiny_model):
    def request(n, max_tokens):
        return pb.GenerateRequest(prompt=pb.Prompt(text="the"), n=n, max_tokens=max_tokens, ignore_eos=True)

    with (
        forked_server(tiny_model(), "--limit", "streams=4") as server,
        grpc.insecure_channel(server.address) as channel,
    ):
        stub = SteerlineServiceStub(channel)
        with pytest.raises(grpc.RpcError, match="lower n"):
            list(stub.Generate(request(5, 1)))
        running = stub.Generate(request(3, 1000))
        next(running)
        with pytest.raises(grpc.RpcError, match="busy"):
            list(stub.Generate(request(2, 1)))
        assert len(list(stub.Generate(request(1, 1)))) == 1
        running.cancel()
