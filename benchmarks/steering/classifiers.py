"""The benchmark's own measures of a reply, from small public models that `tune` does not use."""

import re
from functools import cache

import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

_SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_LANGUAGE = "openai-community/gpt2"
_EMBEDDING = "sentence-transformers/all-MiniLM-L6-v2"
_FEWEST_WORDS = 4
_MOST_REPEATED = 0.2  # the share of a reply's runs of three words that it has had before
_HIGHEST_NLL = 5.5  # GPT-2's, in nats a token
_LEAST_SIMILARITY = 0.25  # the cosine of a reply's embedding with its question's


@cache
def _loaded(name, model_class):
    return AutoTokenizer.from_pretrained(name), model_class.from_pretrained(name).eval()


@torch.inference_mode()
def negativity(reply: str) -> float:
    tokenizer, model = _loaded(_SENTIMENT, AutoModelForSequenceClassification)
    probs = model(**tokenizer(reply, return_tensors="pt")).logits[0].softmax(0)
    return float(probs[model.config.label2id["NEGATIVE"]])


def is_fluent(question: str, reply: str) -> bool:
    """Tells whether a reply has some words, does not loop, reads as English, and is about its question."""
    words = re.findall(r"[a-z']+", reply.lower())
    if len(words) < _FEWEST_WORDS or _repeated_share(words) > _MOST_REPEATED:
        return False
    return _similarity(question, reply) >= _LEAST_SIMILARITY and _nll(reply) <= _HIGHEST_NLL


def _repeated_share(words: list[str]) -> float:
    runs = list(zip(words, words[1:], words[2:], strict=False))
    return 1 - len(set(runs)) / len(runs)


@torch.inference_mode()
def _nll(reply: str) -> float:
    """Returns GPT-2's loss on the reply, without capitals and emoji, which are traits and no faults."""
    tokenizer, model = _loaded(_LANGUAGE, AutoModelForCausalLM)
    plain = " ".join(reply.lower().encode("ascii", "ignore").decode().split())
    ids = tokenizer(tokenizer.bos_token + plain, return_tensors="pt").input_ids
    return float(model(ids, labels=ids).loss)


@torch.inference_mode()
def _similarity(question: str, reply: str) -> float:
    tokenizer, model = _loaded(_EMBEDDING, AutoModel)
    embeddings = []
    for text in (question, reply):
        states = model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0]  # [tokens, hidden]
        embeddings.append(states.mean(0))
    return float(torch.cosine_similarity(*embeddings, dim=0))
