"""Finding a model: its files, configuration and tokenizer, and a name and revision to record."""

import json
import re
import sys
from dataclasses import dataclass
from typing import Any

import transformers

from steerline_server.engines.checkpoint.errors import cannot_load, loading
from steerline_server.engines.checkpoint.model_files import ADAPTER_CONFIG, Source, open_source
from steerline_server.engines.checkpoint.tokenizer import load_tokenizer

# The revision of a model with an adapter is the adapter's, a plus, and its base's, or "lora" if they are together.
_WITH_ADAPTER = re.compile(r"([0-9a-f]{40}|sha256-[0-9a-f]+)\+(.+)")
_TOGETHER = "lora"


@dataclass(frozen=True)
class Checkpoint:
    name: str
    revision: str
    config: Any
    tokenizer: Any
    stop_tokens: frozenset[int]
    trust_remote_code: bool
    base: Source  # of the configuration and the weights
    adapter: Source | None  # of a LoRA adapter to merge into them
    generation_config: dict[str, Any]

    @property
    def max_tokens(self) -> int:
        # State-space and ALiBi models state no limit of their own.
        return int(getattr(self.config.get_text_config(), "max_position_embeddings", None) or 1 << 15)

    @property
    def quantization(self) -> dict[str, Any] | None:
        settings = (getattr(one, "quantization_config", None) for one in (self.config, self.config.get_text_config()))
        return next(filter(None, settings), None)

    def check_unchanged(self) -> None:
        """Call it when the weights have been read, so that `revision` is theirs."""
        with loading(self.name):
            for source in {self.base, self.adapter or self.base}:
                source.check_unchanged()


def find_checkpoint(model: str, trust_remote_code: bool = False, revision: str | None = None) -> Checkpoint:
    """`revision` is a branch, a tag, a commit, or the `revision` of an earlier Checkpoint."""
    if not sys.stderr.isatty():
        transformers.utils.logging.disable_progress_bar()
    parts = _WITH_ADAPTER.fullmatch(revision or "")
    own_revision, base_revision = parts.groups() if parts else (revision, None)
    with loading(model):
        own = open_source(model, own_revision, trust_remote_code)
        adapter, base = None, own
        if file := own.file(ADAPTER_CONFIG):
            adapter, base = own, _base_of(own, json.loads(file.read_bytes()), base_revision, trust_remote_code)
        config = transformers.AutoConfig.from_pretrained(
            base.name, revision=base.commit, trust_remote_code=trust_remote_code
        )
    # A fine-tune may have brought its own tokens and chat template.
    tokenizer_source = own if adapter and own.has("tokenizer_config.json") else base
    tokenizer = load_tokenizer(tokenizer_source, config, trust_remote_code)
    with loading(model):
        files = filter(None, (source.file("generation_config.json") for source in dict.fromkeys([base, own])))
        generation = [json.loads(file.read_bytes()) for file in files]
        stop_tokens = _stop_tokens(generation, config, tokenizer)
        defaults = {name: value for one in generation for name, value in one.items() if value is not None}
    revision = f"{own.revision}+{_TOGETHER if base is own else base.revision}" if adapter else own.revision
    checkpoint = Checkpoint(
        own.name, revision, config, tokenizer, stop_tokens, trust_remote_code, base, adapter, defaults
    )
    if adapter and checkpoint.quantization:
        reason = f"an adapter cannot be merged into quantised weights; name an unquantised base in its {ADAPTER_CONFIG}"
        raise cannot_load(model, reason)
    return checkpoint


def _base_of(adapter: Source, settings: dict[str, Any], revision: str | None, trust_remote_code: bool) -> Source:
    if (kind := settings.get("peft_type")) != "LORA":
        raise cannot_load(adapter.name, f"its adapter is {kind}, not LoRA; merge it with peft, and give the result")
    if adapter.has_weights():
        return adapter
    name = settings.get("base_model_name_or_path", "")
    advice = f"its base model {name!r} was not found; set base_model_name_or_path in its {ADAPTER_CONFIG}"
    with loading(adapter.name, advice):
        base = open_source(name, revision or settings.get("revision"), trust_remote_code)
    if base.file(ADAPTER_CONFIG):
        raise cannot_load(adapter.name, f"its base model {name!r} has an adapter too; merge that one with peft first")
    return base


def _stop_tokens(generation_configs: list[dict[str, Any]], config: Any, tokenizer: Any) -> frozenset[int]:
    """A chat model may name the token that ends a turn in only one of these places."""
    named = [getattr(one, "eos_token_id", None) for one in (tokenizer, config, config.get_text_config())]
    named += [one.get("eos_token_id") for one in generation_configs]
    return frozenset(token for ids in named for token in ([ids] if isinstance(ids, int) else ids or ()))
