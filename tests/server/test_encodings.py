"""A job tokenises each prompt once: its check brings the tokens back, and its run sends them in place of the text."""

import asyncio
import copy
import re
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import grpc
import numpy as np
import polars as pl
import pytest
import transformers
from polars.testing import assert_frame_equal
from typer.testing import CliRunner

import steerline as sl
from steerline.client import wait
from steerline.runner import corpus, encodings
from steerline.runner.block import PromptBlock
from steerline.v1 import steerline_pb2 as pb
from steerline.v1.steerline_pb2_grpc import SteerlineServiceStub, add_SteerlineServiceServicer_to_server
from steerline_cli.main import app
from steerline_data.specs import ScoreSpec
from steerline_server.calls.common import Backend
from steerline_server.calls.sae_fit import fit_to_model
from steerline_server.calls.vector_sets import VectorSets
from steerline_server.engines.checkpoint import find_checkpoint
from steerline_server.engines.torch.engine import TorchEngine
from steerline_server.limits import Limits
from steerline_server.scheduling.scheduler import Scheduler
from steerline_server.settings import Settings
from steerline_server.tokenization.tokens import Tokenizer
from steerline_server.transport.admission import Admission
from steerline_server.transport.grpc.service import Service
from support import tiny
from support.random_saes import random_sae

YES_NO = [" Yes", " No"]
TEXTS = ["the cat sat on the mat", "the dog ran in the park", "Is it so? the cat ran"]
SOURCES = ["the dog sat on the mat", "the cat ran in the park", "Is it so? the dog ran"]
SPANNED = [sl.Prompt(text, spans={"who": (4, 7)}) for text in TEXTS]
CHATS = [
    sl.Prompt(messages=[{"role": "user", "content": text}], prefill="Answer:", spans={"who": (4, 7)}) for text in TEXTS
]
AT_SPAN = sl.Steer("a", [1], positions="@who[-1]")
WITH_OWN_FIELDS = [
    sl.Prompt(TEXTS[0], id="first", choices=["1", "3"], steers=[AT_SPAN], spans={"who": "cat"}),
    sl.Prompt(TEXTS[1], choices=[[5, 6], [7]], values=[0, 10]),
    sl.Prompt(TEXTS[2] + " on ", choices=["the", "mat"]),  # its last token merges with a choice
]
_SAE = random_sae("resid_post", 1, 64)
WANTS_BOS = sl.Sae(_SAE.weights, _SAE.settings.model_copy(update={"bos": True}), "wants_bos")
CLAMP = sl.Steer(sae=WANTS_BOS, feature=3, op="clamp", alpha=9, positions="@who")
GRID = {"alphas": [1, 2], "layers": [1]}
GREEDY = {"max_tokens": 3, "temperature": 0}

CHECKED = {"skip_too_long": True}  # without it, a score, a sweep or a capture in memory has no check to tokenise for


def collected(results):
    return results.scan().collect()


JOBS = {
    "score": lambda on, sets: on.score(TEXTS, YES_NO, values=[1, 0], **CHECKED),
    "own choices and steers": lambda on, sets: on.score(WITH_OWN_FIELDS, vectors=sets, **CHECKED),
    "sweep at a span": lambda on, sets: on.sweep(CHATS, YES_NO, sets, positions="@who,@prefill", **GRID, **CHECKED),
    "template options": lambda on, sets: on.score(CHATS, YES_NO, template_options={"mood": "High"}, **CHECKED),
    "bos": lambda on, sets: on.score(CHATS, YES_NO, steers=[AT_SPAN], vectors=sets, bos=True, **CHECKED),
    "an SAE that wants a BOS": lambda on, sets: on.score(CHATS, YES_NO, steers=[CLAMP], **CHECKED),
    "its features": lambda on, sets: collected(on.capture(CHATS, encode=WANTS_BOS, positions="@who", **CHECKED)),
    "loss": lambda on, sets: on.loss(SPANNED, vectors=sets, on="@who[-1],-1", per_token=True, **GRID),
    "loss in windows": lambda on, sets: on.loss(TEXTS, window=4),
    "capture in windows": lambda on, sets: collected(
        on.capture(TEXTS, layers=[1], positions="all", window=4, **CHECKED)
    ),
    "patch": lambda on, sets: on.patch(TEXTS, SOURCES, YES_NO, layers=[1], by="layer", positions="last"),
    "complete": lambda on, sets: on.complete(CHATS, vectors=sets, positions="@prefill", **GRID, **GREEDY),
    "extract": lambda on, sets: on.extract(TEXTS, SOURCES, layers=[1]).scores,
}


class CountingTokenizer:
    """Notes every text that reaches a tokenizer, by either of the two ways that `Tokenizer` has to it."""

    def __init__(self, pretrained, counts):
        self._pretrained = pretrained
        self._counts = counts

    def __getattr__(self, name):
        return getattr(self._pretrained, name)

    def __call__(self, texts, **options):
        self._counts.update([texts] if isinstance(texts, str) else texts)
        return self._pretrained(texts, **options)

    @property
    def backend_tokenizer(self):
        return CountingTokenizer(self._pretrained.backend_tokenizer, self._counts)

    def encode_batch_fast(self, texts, **options):
        self._counts.update(texts)
        return self._pretrained.encode_batch_fast(texts, **options)


class Replicas:
    """Two servers of one model in this process, so that a test can see what their tokenizers are given."""

    def __init__(self, folder, data_dir):
        self.tokenised = Counter()
        self.checkpoint = find_checkpoint(str(folder))
        self.data_dir = data_dir
        self.limits = Limits(prompt_tokens=tiny.MAX_TOKENS)

    async def start(self):
        self.scheduler = Scheduler(TorchEngine(self.checkpoint, "float32", None), self.limits)
        self.servers = [grpc.aio.server(), grpc.aio.server()]
        self.addresses = []
        for server in self.servers:
            admission = Admission(Settings(model="tiny", log_calls=False))
            admission.backend.set_result(self._backend())
            add_SteerlineServiceServicer_to_server(Service(admission), server)
            self.addresses.append(f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}")
            await server.start()

    async def stop(self):
        for server in self.servers:
            await server.stop(None)
        await asyncio.to_thread(self.scheduler.close)

    def _backend(self):
        model = self.scheduler.engine.info
        pretrained = copy.deepcopy(self.checkpoint.tokenizer)
        tokenizer = Tokenizer(pretrained, model.vocabulary, tiny.MAX_TOKENS, self.checkpoint.stop_tokens)
        tokenizer.pretrained = CountingTokenizer(pretrained, self.tokenised)
        sets = VectorSets(model, [], 1 << 20, lambda sae: fit_to_model(sae, self.scheduler, tokenizer))
        return Backend(model, tokenizer, self.scheduler, sets, self.limits, self.data_dir, generation_config={})


@pytest.fixture(scope="module")
def replicas(tiny_model, tmp_path_factory):
    """Their tokenizer leads a text with a BOS, and their chat template does not. So only the server adds an SAE's."""
    folder = shutil.copytree(tiny_model(), tmp_path_factory.mktemp("encodings") / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = tokenizer.chat_template.replace("{{ bos_token }}", "{{ mood | default('') }}")
    tokenizer.save_pretrained(folder)
    replicas = Replicas(folder, folder.parent / "data")
    wait(replicas.start())
    yield replicas
    wait(replicas.stop())


@pytest.fixture
def both(replicas):
    replicas.tokenised.clear()
    with sl.connect(replicas.addresses) as client:
        yield client


@pytest.fixture
def plain_stub(replicas):
    with grpc.insecure_channel(replicas.addresses[0]) as channel:
        yield SteerlineServiceStub(channel)


def times_tokenised(replicas, text):
    """Counts the encodings of a text or a chat that holds `text`, but not of that with a choice joined to it."""
    is_joined = (*YES_NO, "1", "3", "on the", "on mat")
    return sum(count for seen, count in replicas.tokenised.items() if text in seen and not seen.endswith(is_joined))


def send_as_text(monkeypatch):
    """Makes a checked task send text, as it does when its server gives no encodings."""
    monkeypatch.setattr(encodings.Encodings, "get", lambda self, row: None)


@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_a_job_tokenises_each_prompt_once_and_gives_what_its_text_gives(both, replicas, vectors, job, monkeypatch):
    from_tokens = job(both, vectors)
    assert [times_tokenised(replicas, text) for text in TEXTS] == [1, 1, 1]
    assert set(replicas.tokenised.values()) == {1}  # which holds the sources and the choices too
    send_as_text(monkeypatch)
    from_text = job(both, vectors)
    assert min(times_tokenised(replicas, text) for text in TEXTS) >= 3  # one more check, and a run
    assert_frame_equal(from_tokens, from_text, abs_tol=1e-4)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_job_of_many_shards_on_two_replicas_tokenises_each_prompt_once(
    both, replicas, tmp_path, streamed, monkeypatch
):
    monkeypatch.setattr(corpus, "BLOCK_ROWS", 256)
    texts = [f"the cat sat {number}." for number in range(600)]
    results = both.dump(pl.LazyFrame({"text": texts}) if streamed else texts, tmp_path, layers=[0])
    assert results.manifest.streamed == streamed
    assert len(results.manifest.shards()) > 1
    assert replicas.tokenised == Counter(texts)


def test_calibrate_tokenises_each_text_once(both, replicas, vectors):
    texts = [f"the cat sat {number}." for number in range(40)]
    positive = [number % 2 == 0 for number in range(40)]
    both.calibrate(texts, positive, sl.Monitor("a", 1), positions="1:", false_alarm_rate=0.3, vectors=vectors)
    assert replicas.tokenised == Counter(texts)


@pytest.mark.parametrize(
    ("block_rows", "size"), [(1024, r"600 prompts \([\d,]+ tokens\) x"), (512, "The first 512 prompts x")]
)
def test_the_command_says_a_sweeps_size_without_tokenising_again(
    replicas, vectors, tmp_path, monkeypatch, block_rows, size
):
    monkeypatch.setattr(corpus, "BLOCK_ROWS", block_rows)
    monkeypatch.setattr("steerline.runner.shard_size._SHARD_SCORES", 512)  # so that a block holds whole shards
    monkeypatch.chdir(tmp_path)
    texts = [f"the cat sat {number}." for number in range(600)]
    Path("texts.txt").write_text("\n".join(texts))
    vectors.save("v.safetensors")
    replicas.tokenised.clear()
    flags = ["--choices", "1,3", "--vectors", "v.safetensors", "--alphas", "1", "--layers", "1", "--out", "out"]
    result = CliRunner().invoke(app, ["sweep", "texts.txt", *flags, "--server", replicas.addresses[0]])
    assert re.search(size, result.output), result.output
    assert {replicas.tokenised[text] for text in texts} == {1}


def test_extract_and_calibrate_name_every_text_that_is_too_long_before_any_runs(both, vectors):
    texts = [*(f"the cat sat {number}." for number in range(38)), "~" * 5000, "~" * 5001]
    refusal = "over the limit of 1024 tokens: id '38', '39'; shorten them$"
    with pytest.raises(sl.SteerlineError, match=refusal):
        both.extract(texts[:20], texts[20:])
    with pytest.raises(sl.SteerlineError, match=refusal):
        both.calibrate(
            texts, [True, False] * 20, sl.Monitor("a", 1), positions="1:", false_alarm_rate=0.3, vectors=vectors
        )


def test_a_dump_on_the_server_tokenises_each_prompt_once(replicas):
    replicas.tokenised.clear()
    with sl.connect(replicas.addresses[0]) as client:
        client.dump_on_server(TEXTS, "once", layers=[0], labels={"odd": [0, 1, 0]})
    assert replicas.tokenised == Counter(TEXTS)
    assert collected(sl.load(replicas.data_dir / "once"))["odd"].to_list() == [0, 1, 0]


def test_a_folder_has_the_manifest_that_its_text_gives(both, tmp_path, monkeypatch):
    from_tokens = both.dump(CHATS, tmp_path / "tokens", layers=[0])
    send_as_text(monkeypatch)
    assert both.dump(CHATS, tmp_path / "text", layers=[0]).manifest == from_tokens.manifest


def test_tokens_that_would_take_far_more_memory_than_their_text_are_not_held(both, replicas, monkeypatch):
    texts = [f"a{number}" for number in range(20)]
    choices = [f" {letter}~~~~~~~~~~" for letter in "bcdefgh"]
    held = both.score(texts, choices, **CHECKED)
    monkeypatch.setattr(encodings, "_SPARE_BYTES", 500)
    replicas.tokenised.clear()
    assert_frame_equal(both.score(texts, choices, **CHECKED), held, abs_tol=1e-4)
    assert {replicas.tokenised[text] for text in texts} == {1, 2}


def test_a_full_reply_leaves_encodings_out_and_their_prompts_run_from_text(both, replicas, plain_stub, monkeypatch):
    texts = [f"{number}" + "~" * 900 for number in range(5)]
    whole = both.score(texts, YES_NO, **CHECKED)
    monkeypatch.setattr("steerline_server.transport.grpc.tokenizing._REPLY_BYTES", 2500)
    reply = plain_stub.Tokenize(pb.TokenizeRequest(prompts=[{"text": text} for text in texts]))
    assert reply.ByteSize() <= 2500
    assert [result.HasField("encoding") for result in reply.results] == [True, True, False, False, False]
    assert_frame_equal(both.score(texts, YES_NO, **CHECKED), whole, abs_tol=1e-4)


def test_a_copy_of_a_checked_task_with_other_prompts_does_not_run_on_its_tokens(both):
    task = wait(both.runner.checked_task(ScoreSpec(choices=YES_NO), PromptBlock.of(TEXTS), None, None, False))
    assert replace(task, progress=print).encodings is task.encodings is not None
    assert replace(task, block=PromptBlock.of(SOURCES)).encodings is None
    assert replace(task, spec=ScoreSpec(choices=["1", "2"])).encodings is None


def test_a_caller_without_the_sdk_scores_what_tokenize_gave(plain_stub):
    as_text = [{"text": text} for text in TEXTS]
    checked = plain_stub.Tokenize(pb.TokenizeRequest(prompts=as_text, choices=YES_NO))
    as_tokens = [pb.Prompt(encoding=result.encoding) for result in checked.results]

    def logprobs(prompts):
        reply = plain_stub.Score(pb.ScoreRequest(prompts=prompts, choices=YES_NO))
        return [list(result.logprobs) for result in reply.results]

    np.testing.assert_allclose(logprobs(as_tokens), logprobs(as_text), atol=1e-4)


def encoded(**fields):
    return {"encoding": {"context": [0, 5, 6], "choices": [{"ids": [7]}, {"ids": [8]}]} | fields}


BAD_PROMPTS = {
    "token id 384 is outside": encoded(context=[0, 384]),
    "token id -1 is outside": encoded(choices=[{"ids": [-1]}, {"ids": [8]}]),
    "the prompt has no tokens": encoded(context=[]),
    "2000 tokens and the limit is 1024": encoded(context=[5] * 2000),
    "has tokens for 1 choices, and it has 2": encoded(choices=[{"ids": [7]}]),
    "choice ' No' has no tokens": encoded(choices=[{"ids": [7]}, {}]),
    "' Yes' begin those of choice ' No'": encoded(choices=[{"ids": [7]}, {"ids": [7, 8]}]),
    "span 'who' of its encoding is not within its 3 tokens": encoded(spans=[{"name": "who", "start": 1, "stop": 4}]),
    "needs a name of its own": encoded(spans=[{"name": "who", "text": "cat"}]),
    "takes the place of text": encoded() | {"text": "the cat"},
    "values must be finite": encoded() | {"values": [1, float("nan")]},
    "position 3 is out of range": encoded() | {"steers": [{"op": "zero", "layers": [1], "positions": "3"}]},
}


@pytest.mark.parametrize("cause", BAD_PROMPTS)
def test_an_encoding_is_checked_as_text_is(plain_stub, cause):
    with pytest.raises(grpc.RpcError) as refusal:
        plain_stub.Score(pb.ScoreRequest(prompts=[BAD_PROMPTS[cause]], choices=YES_NO))
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert cause in refusal.value.details()


@pytest.mark.parametrize("prompt", [encoded() | {"source": {"text": "a"}}, {"text": "a", "source": encoded()}])
def test_a_pair_is_encoded_whole_or_not_at_all(plain_stub, prompt):
    with pytest.raises(grpc.RpcError, match="for both a prompt and its source, or for neither"):
        list(plain_stub.Patch(pb.PatchRequest(prompts=[prompt], choices=YES_NO)))
