"""A tiny Mistral's folder with a small tekken.json, which is the file of Mistral's own tokenizer."""

import base64
import json
import shutil

import transformers as tf
from transformers.integrations.mistral.tokenizer import MistralConverter

from support import tiny

# Its pattern begins a new word at a capital. The tokenizer.json below has one that does not, as some of Mistral's have.
_PATTERN = r" ?\p{Lu}?\p{Ll}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+|."
_OTHER_PATTERN = r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+"
_SPECIAL = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"]
_SPECIAL += ["[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]"]
_PIECES = [bytes([byte]) for byte in range(256)] + [b"eC", b"th", b"the", b"at", b"Cat"]

TEXT = "theCat é"
IDS = [1] + [len(_SPECIAL) + _PIECES.index(piece) for piece in (b"the", b"Cat", b" ", b"\xc3", b"\xa9")]


def save(mistral, folder, with_tokenizer_json):
    shutil.copytree(mistral, folder, ignore=shutil.ignore_patterns("tokenizer*"))
    file = folder / "tekken.json"
    if with_tokenizer_json:
        _write(file, _OTHER_PATTERN)
        converted = MistralConverter(str(file)).converted()
        special = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
        tf.TokenizersBackend(tokenizer_object=converted, **special).save_pretrained(folder)
    _write(file, _PATTERN)
    return folder


def _write(file, pattern):
    size = len(_SPECIAL) + len(_PIECES)
    assert size <= tiny.VOCABULARY
    config = {
        "pattern": pattern,
        "num_vocab_tokens": len(_PIECES),
        "default_vocab_size": size,
        "default_num_special_tokens": len(_SPECIAL),
        "version": "v3",
    }
    vocabulary = [
        {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
        for rank, piece in enumerate(_PIECES)
    ]
    special = [{"rank": rank, "token_str": text, "is_control": True} for rank, text in enumerate(_SPECIAL)]
    file.write_text(json.dumps({"config": config, "vocab": vocabulary, "special_tokens": special}))
