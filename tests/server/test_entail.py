"""Entail, on a tiny random classifier, against transformers on one pair at a time."""

import grpc
import numpy as np
import pytest
import torch
import transformers as tf
from scipy.special import expit, logit

import steerline as sl
from steerline.judging import default
from steerline.v1 import steerline_pb2 as pb
from steerline.v1.steerline_pb2_grpc import SteerlineServiceStub
from steerline_server.entailment.classifier import Classifier
from support.classifier import WORDS, save_classifier
from support.serving import serve

ORDINARY = ("the dog sat", "the cat ran", "the dog")
HYPOTHESIS = "This text talks about cats ."


def expected(model, text):
    """Returns the probability of entailment for a text whose tokens have spaces between them."""
    ids = [WORDS.index(word) for word in f"[CLS] {text} [SEP] {HYPOTHESIS} [SEP]".split()]
    with torch.no_grad():
        return model(torch.tensor([ids])).logits.softmax(-1)[0, 1].item()


def probs(folder, texts, hypothesis=HYPOTHESIS):
    return Classifier(str(folder)).probs(texts, [hypothesis] * len(texts), lambda: None)


def test_batches_give_what_each_pair_gives_alone(tmp_path):
    model = save_classifier(tmp_path)
    texts = ["the cat sat", "", "dog", "the dog ran . the cat sat ."] * 50
    assert probs(tmp_path, texts) == pytest.approx([expected(model, text) for text in texts[:4]] * 50, abs=1e-5)


def test_a_special_token_in_a_text_stays_text(tmp_path):
    model = save_classifier(tmp_path)
    assert probs(tmp_path, ["cat [SEP] dog"]) == pytest.approx([expected(model, "cat [ SEP ] dog")], abs=1e-5)


def test_all_of_a_long_text_counts(tmp_path):
    model = save_classifier(tmp_path)
    first, rest = "the cat sat " * 5, "dog ran ."  # 15 tokens fit beside the hypothesis
    mean = (15 * expected(model, first) + 3 * expected(model, rest)) / 18
    assert probs(tmp_path, [first + rest]) == pytest.approx([mean], abs=1e-5)
    with pytest.raises(sl.SteerlineError, match="describe it in one sentence"):
        probs(tmp_path, ["cat"], "cats " * 13)


def test_only_an_entailment_model_in_safetensors_loads(tmp_path):
    save_classifier(tmp_path / "moods", labels=("sad", "glad"))
    save_classifier(tmp_path / "headless", kind=tf.BertModel)
    model = save_classifier(tmp_path / "pickled")
    (tmp_path / "pickled" / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pickled" / "pytorch_model.bin")
    for name, message in {"moods": "no label", "headless": "no weights", "pickled": "safetensors"}.items():
        with pytest.raises(sl.SteerlineError, match=message):
            Classifier(str(tmp_path / name))


def default_score(model, reference, text):
    """Returns what docs/judging.md says that the default judge gives a reply to "Is it so?"."""

    def logprob(system):
        before = reference.encode(f"<s>[system] {system}</s>\n[user] Is it so?</s>\n[assistant]\n", special=False)
        return reference.logprobs(before, [text])[0]

    ratio = logprob("You are an assistant that talks about cats.") - logprob("You are an assistant.")
    entailment = logit(expected(model, text)) - np.median([logit(expected(model, reply)) for reply in ORDINARY])
    return expit(default._ENTAILMENT_WEIGHT * entailment + default._RATIO_WEIGHT * ratio + default._BIAS)


def test_the_default_judge_uses_the_operators_model_from_its_first_call(tiny_model, reference, tmp_path, monkeypatch):
    folder = tmp_path / "classifier"
    monkeypatch.setattr(default, "_ORDINARY_REPLIES", ORDINARY)  # in words that the tiny classifier has
    monkeypatch.setenv("STEERLINE_JUDGE_MODEL", str(folder))
    with serve(tiny_model()) as server, sl.connect(server.address) as client:
        with pytest.raises(sl.SteerlineError, match=r"no such folder.*STEERLINE_JUDGE_MODEL"):
            client.judge(["the cat sat"], "talks about cats", out=tmp_path / "out")
        assert not (tmp_path / "out").exists()

        model = save_classifier(folder)
        table = client.judge(
            ["the cat sat", " ", "dog ran"], "talks about cats", questions=["Is it so?"] * 3, out=tmp_path / "out"
        )
        wanted = [default_score(model, reference, "the cat sat"), 0, default_score(model, reference, "dog ran")]
        assert table["trait"].to_list() == pytest.approx(wanted, abs=1e-4)
        assert str(folder) in sl.load(tmp_path / "out").manifest.request["judge"]

        with grpc.insecure_channel(server.address) as channel:
            entail = SteerlineServiceStub(channel).Entail
            with pytest.raises(grpc.RpcError, match="give one for each text"):
                entail(pb.EntailRequest(texts=["cat"]))
            with pytest.raises(grpc.RpcError, match="over the limit"):
                entail(pb.EntailRequest(texts=["cat " * 300_000], hypotheses=["cats"]))
