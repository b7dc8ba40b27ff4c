"""Traits from files, and from what a caller types."""

import json
from dataclasses import asdict

import pytest
import yaml

from steerline_data.errors import SteerlineError
from steerline_data.readers.traits import as_trait, read_trait
from steerline_data.trait import Trait

YAML = """\
description: sounds like a café's waiter
name: no
positive: You are a waiter.
negative:
questions: [1984, "What is rain?"]
examples:
  - [Voilà., Here.]
  - [Yes, No, "Ready?"]
  - {wanted: At once!, unwanted: Soon., question: "When?"}
  - {wanted: Bien sûr., unwanted: Sure., question: null}
"""
WAITER = Trait(
    "sounds like a café's waiter",
    name="no",
    positive="You are a waiter.",
    questions=["1984", "What is rain?"],
    examples=[("Voilà.", "Here."), ("Yes", "No", "Ready?"), ("At once!", "Soon.", "When?"), ("Bien sûr.", "Sure.")],
)
PERSONA = {
    "instruction": [{"pos": "Be gloomy.", "neg": "Be glad."}, {"pos": "Sigh often.", "neg": "Never sigh."}],
    "questions": ["How is the weather?"],
    "eval_prompt": "Rate {answer} to {question}.",
}


def written(path, text, encoding="utf-8"):
    path.write_bytes(text.encode(encoding))
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_and_json_give_the_same_trait(tmp_path, encoding):
    as_json = json.dumps(asdict(WAITER), ensure_ascii=False, indent=2)
    texts = {"a.yaml": YAML, "b.JSON": as_json, "dumped.yml": yaml.safe_dump(json.loads(as_json))}
    for name, text in texts.items():
        assert read_trait(written(tmp_path / name, text.replace("\n", "\r\n"), encoding)) == WAITER


def test_the_persona_vectors_layout_is_read_as_it_is(tmp_path):
    assert read_trait(written(tmp_path / "gloomy.json", json.dumps(PERSONA))) == Trait(
        "Be gloomy.",
        name="gloomy",
        positive=["Be gloomy.", "Sigh often."],
        negative=["Be glad.", "Never sigh."],
        questions=["How is the weather?"],
    )
    described = written(tmp_path / "b.json", json.dumps(PERSONA | {"description": "is gloomy"}))
    assert read_trait(described).description == "is gloomy"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "", "holds nothing"),
        ("a.yaml", "talks like a pirate", "has keys, as in"),
        ("a.yaml", "name: x", "needs a description"),
        ("a.yaml", "description: x\nquestion: [y]", "no key 'question'; its keys are description, name"),
        ("a.yaml", "description: x\ndescription: y", "given twice"),
        ("a.yaml", "description: [x", "not valid YAML"),
        ("a.yaml", "description: x\nquestions:\n  - Say this: hello", "questions must be a list of texts"),
        ("a.yaml", "description: x\nexamples: [{wanted: a, unwnted: b}]", "example 0 has no key 'unwnted'"),
        ("a.yaml", "description: x\nexamples: [[a, b], {wanted: a}]", "example 1 must be a reply with the trait"),
        ("a.json", '{"description": "x", "description": "y"}', "given twice"),
        ("a.json", '{"description": "x",}', "not valid JSON"),
        ("a.json", '{"description": "\\ud83d"}', "half of a character"),
        ("a.json", '{"instruction": [{"pos": "x"}]}', "instruction 0 must be"),
        ("a.json", '{"instruction": "Be gloomy."}', "instruction must be a list of"),
        ("a.json", json.dumps(PERSONA | {"positive": "x"}), "either instruction, or positive"),
        ("a.json", json.dumps(PERSONA | {"extra": "x"}), "no key 'extra'"),
        pytest.param("a.json", "[" * 100_000, "nested more than", id="deep"),
        pytest.param("a.yaml", "- a\n" * 300_000, "larger than the 1 MiB", id="large"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, name, text, message):
    with pytest.raises(SteerlineError, match=message) as raised:
        read_trait(written(tmp_path / name, text))
    assert name in str(raised.value)


@pytest.mark.parametrize("name", ["a.json", "a.yaml"])
def test_another_encoding_is_not_guessed(tmp_path, name):
    with pytest.raises(SteerlineError, match=r"cannot be decoded.*UTF-8"):
        read_trait(written(tmp_path / name, '{"description": "is a café"}', "windows-1252"))


def test_a_string_is_a_file_if_it_names_one_or_ends_like_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = written(tmp_path / "waiter", YAML)
    assert as_trait("waiter") == as_trait(path) == as_trait(WAITER) == WAITER
    for mistyped in ("witer.yaml", "witer.YML", "witer.json ", tmp_path / "witer"):
        with pytest.raises(SteerlineError, match=r"cannot read the trait file .*witer"):
            as_trait(mistyped)


def test_any_other_string_describes_the_trait(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gloomy").mkdir()  # as after `tune gloomy --out gloomy`
    for sentence in ("gloomy", "answers in JSON", "says yes/no", "is long " * 99 + "winded"):
        assert as_trait(sentence) == Trait(sentence)
    with pytest.raises(SteerlineError, match="a sentence, a Trait or the path"):
        as_trait(None)
