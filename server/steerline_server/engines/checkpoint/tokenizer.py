"""Loads a checkpoint's tokenizer, which is the same whatever optional packages are installed."""

import json
from pathlib import Path
from typing import TypedDict

import transformers
from tokenizers import Regex, pre_tokenizers

from steerline_server.engines.checkpoint.errors import cannot_load, loading
from steerline_server.engines.checkpoint.model_files import ModelFiles

_ADVICE = "its tokenizer is missing or damaged; put tokenizer.json and tokenizer_config.json beside the weights"


class _SpecialTokens(TypedDict, total=False):
    bos_token: str
    eos_token: str
    add_bos_token: bool


def load_tokenizer(
    files: ModelFiles, config: transformers.PreTrainedConfig, trust_remote_code: bool
) -> transformers.PreTrainedTokenizerBase:
    tokenizer: transformers.PreTrainedTokenizerBase
    with loading(files.name, _ADVICE):
        if tekken := files.file("tekken.json"):
            tokenizer = _load_tekken(files, tekken)
        else:
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                files.name, revision=files.commit, config=config, trust_remote_code=trust_remote_code
            )
    # Without files, transformers makes up a tokenizer that has special tokens and at most a mark for spaces.
    ordinary_tokens = len(tokenizer) - len(tokenizer.added_tokens_decoder)
    if ordinary_tokens < 2:
        raise cannot_load(files.name, _ADVICE)
    return tokenizer


def _load_tekken(files: ModelFiles, tekken: Path) -> transformers.TokenizersBackend:
    """Loads Mistral's tokenizer, Tekken, so that it gives the tokens that Mistral's own library gives.

    Where mistral_common is installed, as it is beside vLLM, AutoTokenizer would return a wrapper of that library,
    which has neither offsets nor a chat template.
    """
    special: _SpecialTokens = {}
    if not files.file("tokenizer.json"):  # transformers then converts tekken.json, and leaves these out
        special = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
    tokenizer: transformers.TokenizersBackend = transformers.TokenizersBackend.from_pretrained(
        files.name, revision=files.commit or "main", fix_mistral_regex=False, **special
    )
    # Some of Mistral's tokenizer.json files split a text into words by another pattern than the model was trained
    # with. transformers' `fix_mistral_regex` mends only some, and asks the hub which; tekken.json has the right one.
    pattern = json.loads(tekken.read_bytes())["config"]["pattern"]
    into_words = pre_tokenizers.Split(Regex(pattern), behavior="isolated")
    into_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence([into_words, into_bytes])
    return tokenizer
