"""Finds a model: its files, configuration and tokenizer, and a name and revision to record."""

import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import transformers
from pydantic import JsonValue
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from steerline_server.engines.checkpoint.errors import cannot_load, loading
from steerline_server.engines.checkpoint.model_files import ADAPTER_CONFIG, ModelFiles, find_files
from steerline_server.engines.checkpoint.tokenizer import load_tokenizer

# The revision of a model with an adapter is the adapter's, a plus, and its base's, or "lora" if they are together.
_WITH_ADAPTER = re.compile(r"(?P<adapter>[0-9a-f]{40}|sha256-[0-9a-f]+)\+(?P<base>.+)")
_TOGETHER = "lora"
_UNSTATED_MAX_TOKENS = 1 << 15  # for state-space and ALiBi models, which state no limit of their own


@dataclass(frozen=True)
class Checkpoint:
    name: str
    revision: str
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    stop_tokens: frozenset[int]
    trust_remote_code: bool
    base: ModelFiles  # which has the configuration and the weights
    adapter: ModelFiles | None  # a LoRA adapter to merge into them
    generation_config: dict[str, JsonValue]  # what generation_config.json sets; an adapter's overrides its base's

    @property
    def max_tokens(self) -> int:
        stated = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        return int(stated or _UNSTATED_MAX_TOKENS)

    @property
    def quantization(self) -> dict[str, JsonValue] | None:
        for config in (self.config, self.config.get_text_config()):
            settings: dict[str, JsonValue] | None = getattr(config, "quantization_config", None)
            if settings:
                return settings
        return None

    def check_unchanged(self) -> None:
        """Refuses if the files have changed. Call it when the weights have been read, so that `revision` is theirs."""
        with loading(self.name):
            self.base.check_unchanged()
            if self.adapter and self.adapter is not self.base:
                self.adapter.check_unchanged()


def find_checkpoint(model: str, trust_remote_code: bool = False, revision: str | None = None) -> Checkpoint:
    """Reads all of a model but its weights.

    `model` is a folder or a name on the hub. `revision` is a branch, a tag, a commit, or the `revision` of an earlier
    Checkpoint.
    """
    if not sys.stderr.isatty():
        transformers.utils.logging.disable_progress_bar()
    base_revision = None
    if both := _WITH_ADAPTER.fullmatch(revision or ""):
        revision, base_revision = both["adapter"], both["base"]

    with loading(model):
        named = find_files(model, revision, trust_remote_code)
        if adapter_config := named.file(ADAPTER_CONFIG):
            adapter = named
            base = _base_of(adapter, adapter_config, base_revision, trust_remote_code)
        else:
            adapter = None
            base = named
        config = transformers.AutoConfig.from_pretrained(
            base.name, revision=base.commit, trust_remote_code=trust_remote_code
        )
    # A fine-tune may have brought its own tokens and chat template.
    tokenizer_files = adapter if adapter and adapter.has("tokenizer_config.json") else base
    tokenizer = load_tokenizer(tokenizer_files, config, trust_remote_code)
    with loading(model):
        generation_configs = _generation_configs(base, adapter)
        stop_tokens = _stop_tokens(generation_configs, config, tokenizer)
        generation_config = _merged(generation_configs)

    checkpoint = Checkpoint(
        name=named.name,
        revision=_revision(base, adapter),
        config=config,
        tokenizer=tokenizer,
        stop_tokens=stop_tokens,
        trust_remote_code=trust_remote_code,
        base=base,
        adapter=adapter,
        generation_config=generation_config,
    )
    if adapter and checkpoint.quantization:
        reason = f"an adapter cannot be merged into quantised weights; name an unquantised base in its {ADAPTER_CONFIG}"
        raise cannot_load(model, reason)
    return checkpoint


def _base_of(adapter: ModelFiles, adapter_config: Path, revision: str | None, trust_remote_code: bool) -> ModelFiles:
    """Returns the files of the adapter's base model: those beside it, or else those that its configuration names."""
    settings = json.loads(adapter_config.read_bytes())
    kind = settings.get("peft_type")
    if kind != "LORA":
        raise cannot_load(adapter.name, f"its adapter is {kind}, not LoRA; merge it with peft, and give the result")
    if adapter.has_weights():
        return adapter
    name = settings.get("base_model_name_or_path", "")
    advice = f"its base model {name!r} was not found; set base_model_name_or_path in its {ADAPTER_CONFIG}"
    with loading(adapter.name, advice):
        base = find_files(name, revision or settings.get("revision"), trust_remote_code)
    if base.file(ADAPTER_CONFIG):
        raise cannot_load(adapter.name, f"its base model {name!r} has an adapter too; merge that one with peft first")
    return base


def _revision(base: ModelFiles, adapter: ModelFiles | None) -> str:
    if adapter is None:
        return base.revision
    base_revision = _TOGETHER if base is adapter else base.revision
    return f"{adapter.revision}+{base_revision}"


def _generation_configs(base: ModelFiles, adapter: ModelFiles | None) -> list[dict[str, JsonValue]]:
    """Reads the base's generation_config.json and then the adapter's, where they have one."""
    paths = [base.file("generation_config.json")]
    if adapter and adapter is not base:
        paths.append(adapter.file("generation_config.json"))
    return [json.loads(path.read_bytes()) for path in paths if path]


def _merged(generation_configs: list[dict[str, JsonValue]]) -> dict[str, JsonValue]:
    """Returns each setting's last value that is not null."""
    merged: dict[str, JsonValue] = {}
    for settings in generation_configs:
        merged |= {name: value for name, value in settings.items() if value is not None}
    return merged


def _stop_tokens(
    generation_configs: list[dict[str, JsonValue]], config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase
) -> frozenset[int]:
    """Returns every end token that is named anywhere. A chat model may name the end of a turn in only one place."""
    named = [getattr(holder, "eos_token_id", None) for holder in (tokenizer, config, config.get_text_config())]
    named += [settings.get("eos_token_id") for settings in generation_configs]
    tokens: set[int] = set()
    for ids in named:  # each is one id, a list of them, or None
        if isinstance(ids, int):
            tokens.add(ids)
        elif ids:
            tokens.update(ids)
    return frozenset(tokens)
