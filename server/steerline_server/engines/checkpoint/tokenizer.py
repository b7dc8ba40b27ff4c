"""Loads a checkpoint's tokenizer, which is the same whatever optional packages are installed."""

import json
from pathlib import Path
from typing import Any

import transformers
from tokenizers import Regex, pre_tokenizers

from steerline_server.engines.checkpoint.errors import cannot_load, loading
from steerline_server.engines.checkpoint.model_files import Source

_ADVICE = "its tokenizer is missing or damaged; put tokenizer.json and tokenizer_config.json beside the weights"


def load_tokenizer(
    source: Source, config: transformers.PreTrainedConfig, trust_remote_code: bool
) -> transformers.PreTrainedTokenizerBase:
    tokenizer: transformers.PreTrainedTokenizerBase
    with loading(source.name, _ADVICE):
        if tekken := source.file("tekken.json"):
            tokenizer = _load_tekken(source, tekken)
        else:
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                source.name, revision=source.commit, config=config, trust_remote_code=trust_remote_code
            )
    # Without files, transformers makes up a tokenizer that has special tokens and at most a mark for spaces.
    if len(tokenizer) - len(tokenizer.added_tokens_decoder) < 2:
        raise cannot_load(source.name, _ADVICE)
    return tokenizer


def _load_tekken(source: Source, tekken: Path) -> transformers.TokenizersBackend:
    """Loads Mistral's tokenizer, Tekken, so that it gives the tokens that Mistral's own library gives.

    Where mistral_common is installed, as it is beside vLLM, AutoTokenizer would return a wrapper of that library,
    which has neither offsets nor a chat template.
    """
    options: dict[str, Any] = {"revision": source.commit, "fix_mistral_regex": False}
    if not source.file("tokenizer.json"):  # transformers then converts tekken.json, and leaves these out
        options |= {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
    tokenizer: transformers.TokenizersBackend = transformers.TokenizersBackend.from_pretrained(source.name, **options)
    # Some of Mistral's tokenizer.json files split a text into words by another pattern than the model was trained
    # with. transformers' `fix_mistral_regex` mends only some, and asks the hub which; tekken.json has the right one.
    pattern = json.loads(tekken.read_bytes())["config"]["pattern"]
    into_words = pre_tokenizers.Split(Regex(pattern), behavior="isolated")
    into_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence([into_words, into_bytes])
    return tokenizer
