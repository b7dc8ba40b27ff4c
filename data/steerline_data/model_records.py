"""The metadata by which a vector set says which model it was made on."""

import re
import warnings
from collections.abc import Mapping

from steerline_data.readers.vectors.gguf_files import MODEL_HINT, NO_HINT

_MODEL_KEYS = ("model", "architecture", "model_layers", MODEL_HINT, "bos")


def model_record(metadata: Mapping[str, str]) -> dict[str, str]:
    """Returns the part of a set's metadata that stays true of whatever is computed from the set."""
    record = {key: metadata[key] for key in _MODEL_KEYS if key in metadata}
    if record.get(MODEL_HINT) == NO_HINT:
        del record[MODEL_HINT]
    return record


def without_model(metadata: Mapping[str, str]) -> dict[str, str]:
    """Returns the metadata less all that says which model it is of."""
    of_the_model = ("model", "revision", "architecture", "model_layers", MODEL_HINT)
    return {key: value for key, value in metadata.items() if key not in of_the_model}


def joined_record(first: Mapping[str, str], second: Mapping[str, str]) -> dict[str, str]:
    """Returns the record of a set that is made of two. It has room for one model, so it warns if they name two."""
    if "architecture" in second and "architecture" not in first:  # the fuller record is the one to keep
        first, second = second, first
    if "architecture" not in second:  # else the caller can compare them exactly
        first_name = first.get("model")
        second_name = second.get("model")
        first_type = first.get("architecture") or first.get(MODEL_HINT)
        second_type = second.get(MODEL_HINT)
        if first_name and second_name and first_name != second_name:
            _warn_of_two_models(first_name, second_name)
        elif first_type and second_type and not same_family(first_type, second_type):
            _warn_of_two_models(first_type, second_type)
    return {**second, **first}


def same_family(model_type: str, other: str) -> bool:
    """Compares the letters before the first digit, since tools differ in case, punctuation and version numbers.

    So Qwen2.5 is of qwen2's family and gptoss of gpt_oss's, while gpt2 is not of gpt_neox's.
    """
    return _family(model_type) == _family(other)


def _family(model_type: str) -> str:
    before_digits = re.sub("[0-9].*", "", model_type.lower())
    return re.sub("[^a-z]", "", before_digits)


def _warn_of_two_models(kept: str, dropped: str) -> None:
    warnings.warn(
        f"one set was made on {kept} and the other on {dropped}, and the result records only the first; unless one "
        "is a fine-tune of the other, a part of it means nothing in either model",
        stacklevel=1,
    )
