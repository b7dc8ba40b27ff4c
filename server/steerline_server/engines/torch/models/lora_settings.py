"""Reads a LoRA adapter's settings, and refuses those under which the merged model would not be the trained one."""

import dataclasses
import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import peft

from steerline_server.engines.checkpoint.errors import cannot_load, loading
from steerline_server.engines.checkpoint.model_files import ADAPTER_CONFIG
from steerline_server.engines.torch.memory import memory_errors

# Settings under which no single set of weights does what the adapter does, each with the reason.
_UNMERGEABLE = {
    "alora_invocation_tokens": "acts only after certain tokens",
    "arrow_config": "chooses among adapters for each token",
    "use_qalora": "pools a quantised layer's inputs",
    "layer_replication": "gives one layer's weights several updates",
}
# These initialisations change the base's weights in a way that loading cannot repeat, as it can PiSSA's and OLoRA's:
# they depend on random numbers, on the training data or on a quantiser.
_UNREPEATABLE = ("pissa_niter", "corda", "astra", "lora_ga", "loftq")

# Patterns for the start of peft's warnings: first those that say that it ignores a setting, which become errors.
_IGNORED_SETTING = (
    r"The following \w+_pattern keys did not match",
    r"target_(modules|parameters)=.* were set but no",
    r"`\w+_config` specified but will be ignored",
    r"You have requested `ensure_weight_tying`, but no tied modules were found",
    r"ensure_weight_tying=True but the model does not",
    r"The configuration file contains a `runtime_config`",
)
# And those about what we have seen to, which are not shown.
_HARMLESS = (
    # lora.py unties the embedding from the head before it merges an update of either.
    r"Model has `tie_word_embeddings=True` and a tied layer",
    r"Model with `tie_word_embeddings=True` and the tied_target_modules",
    r"Input and output embeddings are no longer tied",
    # Where it merges no such update, they stay tied, as this setting asks.
    r"You have requested `ensure_weight_tying`, but no tied modules are added",
    # It merges each layer itself, and then has peft unwrap them.
    r"All adapters are already merged",
    # `read_settings` has found these unset.
    r"Unexpected keyword arguments \['",
)


def read_settings(name: str, folder: Path) -> peft.LoraConfig:
    """Returns the settings in `folder`, for the adapter that the user calls `name`."""
    given = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    # Each release of peft writes all the settings that it has, and most of them as unset.
    used = [setting for setting, value in given.items() if not _is_unset(value)]
    known = {field.name for field in dataclasses.fields(peft.LoraConfig)}
    unknown = [setting for setting in used if setting not in known]
    if unknown:
        raise cannot_load(
            name,
            f"its {ADAPTER_CONFIG} sets {', '.join(unknown)}, which peft {peft.__version__} would ignore; "
            "upgrade peft, or merge the adapter with the program that trained it",
        )
    for setting in used:
        if reason := _UNMERGEABLE.get(setting):
            raise cannot_load(
                name,
                f"its {ADAPTER_CONFIG} sets {setting}, so it {reason}, and cannot be merged into its base's weights; "
                "use an adapter that was trained without that",
            )
    initialisation = str(given.get("init_lora_weights"))
    if initialisation.startswith(_UNREPEATABLE):
        raise cannot_load(
            name,
            f"it was trained on weights that init_lora_weights={initialisation!r} had changed; save it with peft's "
            "path_initial_model_for_weight_conversion, or name those weights as its base and set that setting to true",
        )
    settings: peft.LoraConfig = peft.LoraConfig.from_pretrained(str(folder))
    return settings


@contextmanager
def running_peft(name: str) -> Iterator[None]:
    """Makes one line of peft's errors, and of its warnings that it ignores a setting. Other warnings are shown."""
    with loading(name, "its adapter does not fit its base model, or cannot be merged"), warnings.catch_warnings():
        for pattern in _HARMLESS:
            warnings.filterwarnings("ignore", pattern)
        for pattern in _IGNORED_SETTING:
            warnings.filterwarnings("error", pattern)
        try:
            with memory_errors():  # or `loading` would take a lack of memory for a misfit
                yield
        except Warning as warning:
            advice = f"peft would ignore part of its {ADAPTER_CONFIG}; correct that, or remove it if training did too"
            raise cannot_load(name, f"{advice}. ({warning})") from None


def _is_unset(value: object) -> bool:
    return value is None or value is False or value in ([], {})
