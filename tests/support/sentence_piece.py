"""A tiny tokenizer of Llama 2's kind, and the plain way to spell a token of either tiny tokenizer."""

import json
import shutil

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from support import tiny

_SPECIAL = ["<s>", "</s>", "<unk>"]
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
_CORPUS = "the cat sat on the mat and the dog ran in the park, quickly. Is it so? Yes No Answer: a short one is slept"


def tokenizer():
    """Returns a tokenizer that marks spaces with ▁, falls back to bytes, and strips the first space when it decodes."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    reserved = _SPECIAL + _BYTES
    trainer = trainers.BpeTrainer(vocab_size=tiny.VOCABULARY, special_tokens=reserved, show_progress=False)
    learner.train_from_iterator([_CORPUS], trainer)
    learnt = json.loads(learner.to_str())["model"]

    merges = [tuple(merge) for merge in learnt["merges"]]
    backend = Tokenizer(models.BPE(learnt["vocab"], merges, unk_token="<unk>", byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", unk_token="<unk>"
    )


def copy_model(source, folder):
    """Copies a tiny model, with this tokenizer in place of its own."""
    shutil.copytree(source, folder)
    replacement = tokenizer()
    replacement.chat_template = transformers.AutoTokenizer.from_pretrained(source).chat_template
    replacement.save_pretrained(folder)
    return folder


def token_bytes(tokenizer, id):
    """Returns a token's bytes from its name in the vocabulary, without the tokenizer's decoder."""
    name = tokenizer.convert_ids_to_tokens(int(id)) or ""  # the model has more rows than the vocabulary has tokens
    if name in _BYTES:
        return bytes([_BYTES.index(name)])
    if tokenizer.backend_tokenizer.model.byte_fallback:
        return name.replace("▁", " ").encode()
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    return bytes(byte_of[character] for character in name)


def token_text(tokenizer, id):
    return token_bytes(tokenizer, id).decode(errors="replace")


def generated_text(tokenizer, ids):
    """Returns the text of generated tokens: without special ones, or a last character that is cut short."""
    ordinary = [token_bytes(tokenizer, id) for id in ids if id not in tokenizer.all_special_ids]
    return b"".join(ordinary).decode(errors="replace").rstrip("\ufffd")
