"""A trait's file: a `Trait`'s fields as YAML or JSON, or the JSON of the persona-vectors paper (Chen et al. 2025)."""

import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from steerline_data.errors import SteerlineError, error_context
from steerline_data.readers.formats.cells import check_characters
from steerline_data.readers.formats.limits import MIB, measure, too_deep
from steerline_data.readers.formats.yaml_files import read_yaml
from steerline_data.trait import Example, Trait

_ENDINGS = (".json", ".yaml", ".yml")
_MOST_MIB = 1
_FIELDS = [field.name for field in dataclasses.fields(Trait)]
_PERSONA_KEYS = ("instruction", "eval_prompt")  # besides `questions`, which a Trait has too
_SIDES = ("pos", "neg")
_INSTRUCTION = '{"pos": SYSTEM PROMPT, "neg": SYSTEM PROMPT}'
_NO_VALUE = (None, "", "null", "~")  # our YAML loader leaves a null as the text that was written


def as_trait(given: str | os.PathLike[str] | Trait) -> Trait:
    """Returns the trait that a caller means.

    A path is a trait file, and so is a string that names a file or ends as a trait file does. Any other string
    describes the trait.
    """
    if isinstance(given, Trait):
        return given
    if isinstance(given, os.PathLike):
        return read_trait(given)
    if not isinstance(given, str):
        raise SteerlineError(f"a trait is a sentence, a Trait or the path of a trait file; not {given!r:.60}")
    # Path.is_file would fail on a sentence that is too long for a file's name.
    if given.strip().lower().endswith(_ENDINGS) or os.path.isfile(given):  # noqa: PTH113
        return read_trait(given)
    return Trait(given)


def read_trait(path: str | os.PathLike[str]) -> Trait:
    """Reads a file that ends in .json as JSON, and any other as YAML."""
    path = Path(path)
    try:
        if path.stat().st_size > _MOST_MIB * MIB:
            raise SteerlineError(f"{path} is larger than the {_MOST_MIB} MiB of a trait file; give fewer examples")
        document = _read_json(path) if path.suffix.lower() == ".json" else read_yaml(path)
    except OSError as error:
        raise SteerlineError(f"cannot read the trait file {path}: {error.strerror}") from None
    with error_context(str(path)):
        if not isinstance(document, dict):
            raise SteerlineError(
                'a trait file has keys, as in "description: talks like a pirate" in YAML; '
                f"this one holds {'nothing' if document is None else repr(document):.60}"
            )
        check_characters(document)
        if "instruction" in document:
            document = _from_persona(document, path)
        return trait_from_fields(document)


def trait_from_fields(given: Mapping[str, object]) -> Trait:
    """Makes a trait from a JSON object."""
    fields = _with_values(given, _FIELDS, "a trait")
    if "description" not in fields:
        raise SteerlineError('a trait needs a description, such as "talks like a pirate"')
    if isinstance(examples := fields.get("examples"), list):
        fields["examples"] = [_example_texts(example, number) for number, example in enumerate(examples)]
    return Trait(**fields)


def _read_json(path: Path) -> object:
    with error_context(str(path)):
        try:
            document = json.loads(path.read_bytes(), object_pairs_hook=_each_key_once)
        except RecursionError:
            raise too_deep() from None
        except UnicodeDecodeError as error:
            raise SteerlineError(f"it cannot be decoded at byte {error.start}; save it as UTF-8") from None
        except ValueError as error:
            raise SteerlineError(f"it is not valid JSON ({error})") from None
        measure(document)  # refuses a value that is nested too deeply
        return document


def _each_key_once(pairs: Sequence[tuple[str, object]]) -> dict[str, object]:
    members: dict[str, object] = {}
    for key, value in pairs:
        if key in members:
            raise SteerlineError(f"{key!r:.60} is given twice")
        members[key] = value
    return members


def _from_persona(document: Mapping[str, object], path: Path) -> dict[str, object]:
    """Returns a `Trait`'s fields for the paper's layout, which has neither a name nor a description.

    The file gives its name, and the first instruction to act the trait describes it. `eval_prompt` is the prompt of
    the paper's own judge, and is not used.
    """
    if "positive" in document or "negative" in document:
        raise SteerlineError("give either instruction, or positive and negative")
    instructions = document["instruction"]
    if not isinstance(instructions, list) or not instructions:
        raise SteerlineError(f"instruction must be a list of {_INSTRUCTION}, not {instructions!r:.60}")
    for number, instruction in enumerate(instructions):
        texts = _with_values(instruction, _SIDES, f"instruction {number}") if isinstance(instruction, dict) else {}
        if not all(isinstance(texts.get(side), str) for side in _SIDES):
            raise SteerlineError(f"instruction {number} must be {_INSTRUCTION}, not {instruction!r:.60}")
    derived = {
        "description": instructions[0]["pos"],
        "name": path.stem,
        "positive": [instruction["pos"] for instruction in instructions],
        "negative": [instruction["neg"] for instruction in instructions],
    }
    return derived | {key: value for key, value in document.items() if key not in _PERSONA_KEYS}


def _example_texts(example: object, number: int) -> object:
    """Returns an example as a list of its texts, whether it came as one or as an object. `Trait` checks the texts."""
    if isinstance(example, dict):
        texts = _with_values(example, Example._fields, f"example {number}")
        return [texts.get(key) for key in Example._fields]
    if isinstance(example, list) and len(example) == len(Example._fields) and example[-1] in _NO_VALUE:
        return example[:-1]
    return example


def _with_values(given: Mapping[str, object], keys: Sequence[str], subject: str) -> dict[str, Any]:
    """Returns the members that have a value, whose types are not yet checked. It refuses any but the `keys`."""
    if unknown := [key for key in given if key not in keys]:
        raise SteerlineError(f"{subject} has no key {unknown[0]!r:.60}; its keys are {', '.join(keys)}")
    return {key: value for key, value in given.items() if value not in _NO_VALUE}
