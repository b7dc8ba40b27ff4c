"""Checks on the pieces that a prompt is tokenised into, which hold for any kind of tokenizer."""

from itertools import cycle

import steerline as sl


def spelled(client, prompt, choices=()):
    """Returns the text that the tokens of each of the prompt's spans spell."""
    [tokens] = client.tokenize([prompt], choices, pieces=True)
    return {name: "".join(tokens.pieces[span.start : span.stop]) for name, span in tokens.spans.items()}


def chat(*contents, **fields):
    """Returns a prompt in which the user and the assistant say these in turn."""
    roles = cycle(["user", "assistant"])
    messages = [{"role": role, "content": content} for role, content in zip(roles, contents, strict=False)]
    return sl.Prompt(messages=messages, **fields)


def assert_span_is_found_in_the_message(client):
    """Checks a span whose word, "user", the chat template writes too."""
    [tokens] = client.tokenize([chat("x user", spans={"a": "user"})], pieces=True)
    assert "".join(tokens.pieces[: tokens.spans["a"].start]).rstrip().endswith("[user] x")


def assert_chat_has_the_templates_ids(client, reference):
    """Checks that a chat has the template's own ids, and that its prefill is not trimmed."""
    messages = [{"role": "user", "content": "Is it so?"}]
    from_template = reference.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    plain, prefilled = client.tokenize([messages, sl.Prompt(messages=messages, prefill="Answer: ")], pieces=True)
    assert plain.token_ids == from_template
    assert from_template.count(0) == 1
    assert "".join(prefilled.pieces) == "".join(plain.pieces) + "Answer: "
