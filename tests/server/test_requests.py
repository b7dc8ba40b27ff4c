"""The service as a caller without our SDK sees it."""

import json
import math
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pyarrow as pa
import pytest
import transformers
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_status import rpc_status

import steerline as sl
from conformance.scores import TEXTS
from steerline.v1 import steerline_pb2 as pb
from steerline_server.tokenization.tokens import Tokenizer
from support import tiny
from support.pieces import assert_chat_has_the_templates_ids
from support.reference import assert_scores_equal, assert_states_equal

YES_NO = [" Yes", " No"]
HELD = {"vector": "held", "layers": [1]}


def score(text=TEXTS[0], choices=YES_NO, **fields):
    return pb.ScoreRequest(**{"prompts": [{"text": text, "id": "mine"}], "choices": choices} | fields)


def refusal(call, *args):
    with pytest.raises(grpc.RpcError) as caught:
        reply = call(*args)
        if isinstance(reply, grpc.Call):  # a stream fails only when it is read
            list(reply)
    return caught.value


BAD_SCORES = {
    "vector 'nope' is unknown; known vectors: 'held'": score(steers=[HELD | {"vector": "nope"}]),
    "layer 4 is out of range; this model's layers are 0-3": score(steers=[HELD | {"layers": [4]}]),
    "a whole number counted from 0, not -1": score(steers=[HELD | {"layers": [-1]}]),
    "layers is empty": score(steers=[{"vector": "held"}]),
    "no row at layer 0; its layers are 1-2": score(steers=[HELD | {"layers": [0]}]),
    "no row at layer 3": score(steers=[HELD | {"from_layer": 3}]),
    "alpha must be a finite number": score(steers=[HELD | {"alpha": math.nan}]),
    "op 'ablate' is unknown": score(steers=[HELD | {"op": "ablate"}]),
    "has no meaning for op 'project_out'": score(steers=[HELD | {"op": "project_out", "scale": "relative"}]),
    "positions 'first' is not understood": score(steers=[HELD | {"positions": "first"}]),
    "(id 'mine'): steer 0: position 99 is out of range": score(steers=[HELD | {"positions": "99"}]),
    "select nothing": score(steers=[HELD | {"positions": "99:"}]),
    "when must be": score(steers=[HELD | {"when": {"vector": "held"}}]),
    "when: vector 'nope' is unknown": score(steers=[HELD | {"when": {"vector": "nope", "above": 0}}]),
    "has 257 steers and the limit is 256": score(steers=[HELD] * 257),
    "(id 'mine'): the prompt is empty": score(""),
    "and the limit is 1024": score("~" * 2000),
    "prompts is empty": score(prompts=[]),
    "several forms": score(prompts=[{"text": "a", "token_ids": [1]}]),
    "token id 384 is outside": score(prompts=[{"token_ids": [1, 384]}]),
    "needs messages": score(prompts=[{"text": "a", "prefill": "b"}]),
    "it has no choices": score(choices=[]),
    "choice '' has no tokens": score(choices=["a", ""]),
    "' No' begin those of choice ' No way'": score(choices=[" No way", " Yes", " No"]),
    "1 values for 2 choices": score(values=[1]),
    "values must be finite": score(values=[1, math.inf]),
}


@pytest.mark.parametrize("message", BAD_SCORES)
def test_a_bad_request_names_its_cause(stub, message):
    error = refusal(stub.Score, BAD_SCORES[message])
    assert error.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert message in error.details()


def test_bad_requests_and_overflows_harm_no_request_that_runs_beside_them(stub, reference):
    overflow = score(steers=[HELD | {"alpha": 3e38}])
    futures = [[stub.Score.future(request) for request in (score(), overflow, bad)] for bad in BAD_SCORES.values()]
    expected = reference.logprobs(TEXTS[0], YES_NO)
    for good, overflowed, bad in futures:
        np.testing.assert_allclose(good.result().results[0].logprobs, expected, atol=1e-3)
        assert overflowed.code() == grpc.StatusCode.OUT_OF_RANGE
        assert bad.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_an_unknown_binary_field_is_refused_at_any_depth(stub):
    request = score(prompts=[{"text": "a", "steers": [HELD]}])
    request.prompts[0].steers[0].MergeFromString(b"\xf8\x01\x01")  # field 31
    assert "does not know" in refusal(stub.Score, request).details()


def test_alpha_zero_differs_from_unset(stub):
    def first_logprob(*steers):
        return stub.Score(score(steers=steers)).results[0].logprobs[0]

    unsteered = first_logprob()
    at_one = pytest.approx(first_logprob(HELD | {"alpha": 1}), abs=1e-4)
    assert first_logprob(HELD | {"alpha": 0}) == pytest.approx(unsteered, abs=1e-4)
    assert first_logprob(HELD) == at_one
    assert unsteered != at_one


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (sl.Vectors({"v": np.ones((4, 63))})._to_bytes(), "width 63"),
        (sl.Vectors({"v": np.ones((5, 64))})._to_bytes(), "has 5 layers"),
        (sl.Vectors({"v": np.ones((4, 64))})._to_bytes()[:-4] + np.float32("nan").tobytes(), "layer 3 holds NaN"),
        (b"\x80\x04pickle", "not a safetensors file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_vector_set_is_refused(stub, data, message):
    assert message in refusal(stub.PutVectors, iter([pb.PutVectorsRequest(chunk=data)])).details()


def test_a_forgotten_set_has_its_own_reason_and_a_clash_of_names_is_an_error(stub, client):
    error = refusal(stub.Score, score(vector_sets=["gone"]))
    assert error.code() == grpc.StatusCode.NOT_FOUND
    assert b"VECTOR_SET_NOT_FOUND" in rpc_status.from_call(error).details[0].value
    with pytest.raises(sl.SteerlineError, match="two vector sets have a vector named 'held'"):
        client.score(TEXTS, YES_NO, vectors=sl.Vectors({"held": np.ones((4, 64))}))


def test_a_set_that_the_server_started_with_does_not_clash_with_itself(client):
    same = sl.Vectors({"held": {1: np.arange(64), 2: np.ones(64)}})
    steers = [sl.Steer("held", [1], alpha=2)]
    given = client.score(TEXTS, YES_NO, steers=steers, vectors=same)["probs"]
    left_out = client.score(TEXTS, YES_NO, steers=steers)["probs"]
    np.testing.assert_allclose(np.stack(given), np.stack(left_out), atol=1e-6)


def test_a_token_that_merges_with_a_choice_leaves_the_context(stub, client, reference, vectors):
    text = "the cat sat on "
    choices = ["the", "mat"]
    context, _ = reference.split(text, choices)
    assert stub.Score(score(text, choices)).results[0].context_tokens == len(context) == len(reference.encode(text)) - 1
    steers = [sl.Steer("a", [1], positions="last")]
    row = client.score([text], choices, steers=steers, vectors=vectors).row(0, named=True)
    assert_scores_equal(row, reference.logprobs(text, choices, steers, vectors))


def test_chat_has_the_templates_own_ids_and_an_untrimmed_prefill(client, reference):
    assert_chat_has_the_templates_ids(client, reference)


def test_a_chat_template_is_given_a_fixed_date(tiny_model):
    pretrained = transformers.AutoTokenizer.from_pretrained(tiny_model())
    pretrained.chat_template = "{{ strftime_now('%d %b %Y, ' ~ '%-m') }}{{ messages[0].content }}"
    tokenizer = Tokenizer(pretrained, tiny.VOCABULARY, 99, frozenset())
    tokens = tokenizer.encode(sl.Prompt(messages=[{"role": "user", "content": ""}]))
    assert pretrained.decode(tokens.context) == "26 Jul 2024, 7"


def test_expected_weighs_values_which_default_to_numeric_choices(client):
    prompts = [sl.Prompt("a", choices=["1", "3"]), sl.Prompt("a", choices=["x", "y"], values=[0, 10]), "a"]
    numeric, given, neither = client.score(prompts, YES_NO).to_dicts()
    assert numeric["expected"] == pytest.approx(np.dot(numeric["probs"], [1, 3]))
    assert given["expected"] == pytest.approx(10 * given["probs"][1])
    assert neither["expected"] is None


def test_a_low_mass_warns_with_what_the_model_would_have_said(client, reference):
    ids = reference.encode(TEXTS[0])
    _, logprobs = reference.run(ids, len(ids))
    likeliest = reference.tokenizer.decode([logprobs[-1].argmax()])
    with pytest.warns(sl.LowMassWarning) as caught:
        client.score(TEXTS[:1], [" zzz", " qqq"])
    assert f"would have said {likeliest!r}" in str(caught[0].message)


def test_a_client_with_default_options_receives_over_64_mb(stub, reference):
    ids = np.random.default_rng(0).integers(2, 300, tiny.MAX_TOKENS).tolist()
    replies = list(stub.Capture(pb.CaptureRequest(prompts=[{"token_ids": ids}] * 64, positions="all")))
    table = pa.concat_tables(pa.ipc.open_stream(reply.arrow).read_all() for reply in replies)
    states = table["activation"].combine_chunks().flatten().to_numpy().reshape(64, len(ids), 4, 64)
    assert states.nbytes >= 64 << 20
    assert_states_equal(states[-1].swapaxes(0, 1), reference.states(ids))
    assert replies[-1].prompts_done == 64


def test_concurrent_callers_with_different_steers_each_get_their_own_answer(client, reference, vectors):
    def steers_of(caller):
        vector = "b" if caller % 2 else "a"
        positions = "all" if caller % 3 else "last"
        return [sl.Steer(vector, [caller % 4], alpha=caller / 8, positions=positions)]

    def call(caller):
        return client.score(TEXTS[:1], YES_NO, steers=steers_of(caller), vectors=vectors)

    with ThreadPoolExecutor(24) as pool:
        tables = list(pool.map(call, range(24)))
    for caller, table in enumerate(tables):
        expected = reference.logprobs(TEXTS[0], YES_NO, steers_of(caller), vectors)
        assert_scores_equal(table.row(0, named=True), expected)


def test_usage_counts_the_work_that_was_saved(stub):
    request = pb.SweepRequest(
        prompts=[{"token_ids": range(340, 380)}], choices=YES_NO, vectors=["held"], alphas=[1, 2], positions="last"
    )
    *_, reply = stub.Sweep(request)  # of a prompt that no other test leaves in the cache
    assert reply.usage.tokens == 5 * 2 * 40  # the baseline and four steers, for each of two choices
    assert reply.usage.computed_tokens == 40 + 2 * (2 / 4 + 1 / 4)
    assert reply.usage.compute_seconds > 0


@pytest.mark.parametrize("positions", ["all", "-9:"])
def test_a_grid_of_several_batches_keeps_its_order_and_steers_a_common_prefix_once(
    stub, client, reference, vectors, positions
):
    common = list(range(2, 42))
    prompts = [[*common, 50], [*common, 51], [*common, 52, 53], [99, 98] * 6, [*common, 54], [*common, 55]]
    alphas = np.linspace(0.1, 2, 400).tolist()
    table = client.sweep(prompts, YES_NO, vectors, alphas=alphas, layers=[0, 2], positions=positions)
    grid = [(None, None)] + [(name, layer) for name in vectors for layer in (0, 2) for _ in alphas]
    assert table.select("row", "vector", "layer").rows() == [(row, *point) for row in range(6) for point in grid]
    for row in table[1::67].to_dicts():
        steer = sl.Steer(row["vector"], [row["layer"]], alpha=row["alpha"], positions=positions)
        assert_scores_equal(row, reference.logprobs(prompts[row["row"]], YES_NO, [steer], vectors))

    def computed(count):
        asked = {"choices": YES_NO, "vectors": ["held"], "alphas": alphas, "positions": positions}
        replies = stub.Sweep(pb.SweepRequest(prompts=[{"token_ids": ids} for ids in prompts[:count]], **asked))
        return list(replies)[-1].usage.computed_tokens

    assert computed(2) < 1.2 * computed(1)


def test_a_sweep_of_every_position_repeats_little_work(stub):
    prompts = [{"token_ids": [*range(341, 381), *[filler] * 20]} for filler in range(50, 74)]
    asked = {"choices": YES_NO, "vectors": ["held"], "alphas": range(1, 41), "positions": "all"}
    usage = list(stub.Sweep(pb.SweepRequest(prompts=prompts, **asked)))[-1].usage
    # The common 40 tokens and each prompt's 20: once unsteered, and above layers 1 and 2 for each of 40 alphas.
    least = (40 + 24 * 20) * (1 + 40 * (2 / 4 + 1 / 4))
    assert least <= usage.computed_tokens < 1.15 * least


def test_health_says_serving(server):
    with grpc.insecure_channel(server.address) as channel:
        for name in ("", "steerline.v1.SteerlineService"):
            reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=name))
            assert reply.status == health_pb2.HealthCheckResponse.SERVING


def test_grpcurl_calls_score_by_reflection(server, reference):
    body = json.dumps({"prompts": [{"text": TEXTS[0]}], "choices": YES_NO})
    command = ["grpcurl", "-plaintext", "-d", body, server.address, "steerline.v1.SteerlineService/Score"]
    [result] = json.loads(subprocess.check_output(command))["results"]
    assert_scores_equal(result, reference.logprobs(TEXTS[0], YES_NO))
