"""Variants of a tiny model's folder, as people save them, and what transformers and peft make of them."""

import json
import shutil

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from steerline_server.engines.checkpoint import digests, find_checkpoint
from steerline_server.engines.torch.models.loading import load_model

IDS = [0, 40, 41, 42]
CHOICE = 50


@pytest.fixture(autouse=True)
def short_ticks(monkeypatch):
    """A module that imports this does not wait a second for each folder that it has just written."""
    monkeypatch.setattr(digests, "_CLOCK_TICK_NS", 20_000_000)


def load(folder, dtype="float32"):
    return load_model(find_checkpoint(str(folder)), dtype, "cpu")


def logprob(model):
    with torch.no_grad():
        return model(torch.tensor([IDS])).logits[0, -1].log_softmax(-1)[CHOICE].item()


def plain(folder):
    return tf.AutoModelForCausalLM.from_pretrained(folder)


def served_logprob(client, folder):
    """Returns what `logprob` does, from a server whose tokenizer is `folder`'s."""
    choice = tf.AutoTokenizer.from_pretrained(folder).decode([CHOICE])
    return client.score([IDS], [choice])["logprobs"][0][0]


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def retrained(folder, copy):
    """Saves a copy with other weights in files of the same sizes and times."""
    shutil.copytree(folder, copy)
    weights = load_file(folder / "model.safetensors")
    save_file({name: -weight for name, weight in weights.items()}, copy / "model.safetensors", {"format": "pt"})
    shutil.copystat(folder / "model.safetensors", copy / "model.safetensors")
    assert (copy / "model.safetensors").stat().st_size == (folder / "model.safetensors").stat().st_size
    return copy


def as_bin(folder, copy):
    shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(load_file(folder / "model.safetensors"), copy / "pytorch_model.bin")
    return copy


def in_dtype(folder, copy, dtype):
    """Saves a copy whose weights, and whose config.json, have another dtype."""
    shutil.copytree(folder, copy)
    plain(folder).to(dtype).save_pretrained(copy)
    return copy


def assert_same_logits(model, expected):
    ids = torch.tensor([IDS])
    torch.testing.assert_close(model(ids).logits, expected(ids).logits, atol=1e-4, rtol=0)


def save_adapter(base, folder, vocabulary=None, spread=0.05, auto=tf.AutoModelForCausalLM, **options):
    """Saves a random LoRA adapter of `base` in `folder`. Returns peft's model, unmerged and in float32."""
    import peft

    torch.manual_seed(1)
    model = auto.from_pretrained(base, dtype=torch.float32)
    model.resize_token_embeddings(vocabulary, mean_resizing=False)
    settings = {"r": 4, "target_modules": "all-linear"} | options
    model = peft.get_peft_model(model, peft.LoraConfig(**settings))
    with torch.no_grad():
        for weight in model.parameters():
            noise = torch.randn_like(weight) * spread
            if weight.requires_grad:
                weight += noise
    model.save_pretrained(folder)
    return model.eval()
