"""Every place where a token becomes text, with a byte-level tokenizer and with one of SentencePiece's kind."""

from itertools import accumulate
from types import SimpleNamespace

import numpy as np
import openai
import pytest

import steerline as sl
from conformance.http_api import IDS, MESSAGES, steered_by
from conformance.scores import TEXTS
from support import sentence_piece, tiny
from support.forked import forked_server
from support.pieces import assert_chat_has_the_templates_ids, assert_span_is_found_in_the_message, chat, spelled
from support.reference import Reference
from support.sentence_piece import generated_text, token_bytes, token_text

BOS, EOS = 0, 1  # in both tokenizers


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def server(request, tiny_model, tmp_path_factory):
    folder = tiny_model()
    if request.param == "sentencepiece":
        folder = sentence_piece.copy_model(folder, tmp_path_factory.mktemp("sentencepiece") / "model")
    with forked_server(folder, "--http-port", 0) as process:
        process.model = str(folder)
        process.first_space = " " if request.param == "sentencepiece" else ""  # which it puts before every text
        yield process


@pytest.fixture(scope="module")
def client(server):
    with sl.connect(server.address) as connected:
        yield connected


@pytest.fixture(scope="module")
def api(server):
    with openai.OpenAI(base_url=server.url, api_key="none", max_retries=0) as connected:
        yield connected


@pytest.fixture(scope="module")
def reference(server):
    return Reference(server.model)


@pytest.fixture(scope="module")
def tokenizer(reference):
    return reference.tokenizer


def towards(reference, token):
    """Returns the steer after which the model says this token, for the SDK and for HTTP, and its vector."""
    head = (reference.model.lm_head.weight[token] / reference.model.model.norm.weight).detach().numpy()
    steer = {"vector": "token", "layers": [3], "alpha": 1e3}
    vectors = sl.Vectors({"token": {3: head}})
    return SimpleNamespace(
        sdk={"steers": [sl.Steer(**steer)], "vectors": vectors},
        http=steered_by([steer], vectors={"token": {3: head.tolist()}}),
        vectors=vectors,
    )


@pytest.fixture(scope="module")
def says_dog(reference):
    return towards(reference, reference.encode("the dog")[-1])


def test_pieces_keep_their_spaces(server, client, api):
    expected = ["<s>", f"{server.first_space}the", " cat", " sat"]
    assert client.tokenize(["the cat sat"], pieces=True)[0].pieces == expected
    body = {"prompt": "the cat sat", "return_token_strs": True}
    assert api.post(server.url.replace("/v1", "/tokenize"), body=body, cast_to=object)["token_strs"] == expected


def test_every_token_of_the_vocabulary_has_its_own_text(client, tokenizer):
    ids = list(range(tiny.VOCABULARY))
    assert client.tokenize([ids], pieces=True)[0].pieces == [token_text(tokenizer, token_id) for token_id in ids]


def test_the_lens_keeps_spaces(client, tokenizer, says_dog):
    of_states = client.capture(TEXTS[:1], lens=3, **says_dog.sdk).scan().collect()
    for table in (of_states, client.lens(says_dog.vectors, 3)):
        assert table["top_tokens"][-1][0] == " dog"
        for ids, texts in table.select("top_ids", "top_tokens").rows():
            assert texts == [token_text(tokenizer, token_id) for token_id in ids]


def test_the_warning_of_a_low_mass_shows_the_space_that_the_choices_lack(client, says_dog):
    with pytest.warns(sl.LowMassWarning, match="would have said ' dog'"):
        client.score([[0, 5]], ["~", "^"], **says_dog.sdk)


def test_a_patch_names_its_tokens_with_their_spaces(client):
    table = client.patch(["the dog ran"], ["the cat sat"], ["1", "2"], layers=[1], by="position", positions="2:")
    assert table["token"].drop_nulls().to_list() == [" dog", " ran"]


def test_the_command_shows_tokens_with_their_spaces(steerline, server, tmp_path):
    (tmp_path / "p.txt").write_text("the cat sat")
    shown = steerline("score", tmp_path / "p.txt", "--choices", " Yes, No", "--show-tokens", "--server", server.address)
    assert "' cat'\n" in shown.stdout


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        (sl.Prompt(TEXTS[0], spans={"a": "dog ran", "b": "sa"}), {"a": " dog ran", "b": " sat"}),
        (sl.Prompt("<s>é😀 the cat", spans={"a": "cat"}), {"a": " cat"}),
        (chat("the cat", "No", "the dog", spans={"a": (4, 7), "b": "No"}), {"a": " dog", "b": " No"}),
        (
            chat("the </s> cat", prefill="a dog ", spans={"a": "cat"}),
            {"a": " cat", "prefill": "a dog ", "reply": "a dog "},
        ),
    ],
)
def test_the_pieces_of_a_span_spell_it(client, prompt, expected):
    assert spelled(client, prompt) == expected


def test_the_pieces_of_a_chat_spell_it(client, reference):
    assert_span_is_found_in_the_message(client)
    assert_chat_has_the_templates_ids(client, reference)


def test_a_completions_first_word_keeps_its_space(client, says_dog):
    assert client.complete(["the"], max_tokens=2, temperature=0, **says_dog.sdk)["text"].to_list() == [" dog dog"]


def test_a_stop_string_and_the_end_of_text_token_end_a_generation(client, reference):
    free = list(client.generate(TEXTS[0], max_tokens=30, temperature=0))
    text = "".join(token.text for token in free)
    assert text == generated_text(reference.tokenizer, [token.token_id for token in free])
    stop = next(token.text for token in free[3:] if token.text)
    stopped = list(client.generate(TEXTS[0], max_tokens=30, temperature=0, stop=stop))
    assert "".join(token.text for token in stopped) == text[: text.index(stop)]
    assert stopped[-1].finish_reason == "stop"

    to_eos = towards(reference, EOS).sdk | {"temperature": 0}
    [only] = client.generate("a", **to_eos)
    assert (only.token_id, only.text, only.finish_reason) == (EOS, "", "stop")
    assert len(list(client.generate("a", **to_eos, ignore_eos=True))) == 16


def test_a_stop_string_may_spell_a_special_token(client, reference):
    to_bos = towards(reference, BOS).sdk | {"temperature": 0}
    for stop, count, reason in (("<s>", 1, "stop"), ("<s><s>", 2, "stop"), ("s>", 4, "length"), ("<s>a", 4, "length")):
        tokens = list(client.generate("a", stop=stop, max_tokens=4, **to_bos))
        assert [(token.token_id, token.text) for token in tokens] == [(BOS, "")] * count
        assert tokens[-1].finish_reason == reason


def test_a_stream_has_the_whole_replys_text_which_a_stop_string_ends(server, api, tokenizer):
    asked = {"model": server.model, "messages": MESSAGES, "temperature": 0, "max_tokens": 20, "extra_body": IDS}
    whole = api.chat.completions.create(**asked, logprobs=True, top_logprobs=3)
    [choice] = whole.choices
    text = choice.message.content
    assert text == generated_text(tokenizer, choice.token_ids)
    assert [len(entry.top_logprobs) for entry in choice.logprobs.content] == [3] * 20
    *chunks, last = api.chat.completions.create(**asked, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * 19 + ["length"]
    assert (chunks[0].choices[0].delta.role, last.usage) == ("assistant", whole.usage)

    stop = next(character for character in text[len(text) // 2 :] if character.isascii())
    [stopped] = api.chat.completions.create(**asked, stop=stop).choices
    assert (stopped.message.content, stopped.finish_reason) == (text[: text.index(stop)], "stop")


@pytest.mark.parametrize("as_ids", [False, True])
def test_a_chats_bytes_join_to_its_text(server, api, tokenizer, as_ids):
    body = {"return_token_ids": True, "return_tokens_as_token_ids": as_ids}
    asked = {"messages": MESSAGES, "n": 8, "seed": 0, "max_tokens": 30, "logprobs": True, "extra_body": body}
    for choice in api.chat.completions.create(model=server.model, **asked).choices:
        joined = b"".join(bytes(entry.bytes) for entry in choice.logprobs.content)
        assert joined.decode(errors="replace").rstrip("\ufffd") == choice.message.content
        assert choice.message.content == generated_text(tokenizer, choice.token_ids)
        names = [f"token_id:{token_id}" if as_ids else token_text(tokenizer, token_id) for token_id in choice.token_ids]
        assert [entry.token for entry in choice.logprobs.content] == names


def test_a_part_of_a_character_has_its_own_byte_and_the_end_token_has_none(server, api, reference):
    asked = {"model": server.model, "messages": MESSAGES, "max_tokens": 1, "temperature": 0, "logprobs": True}
    first_of_four_bytes = reference.encode("😀")[-4]
    for token, expected in [(first_of_four_bytes, [0xF0]), (EOS, [])]:
        reply = api.chat.completions.create(**asked, top_logprobs=1, extra_body=towards(reference, token).http)
        [entry] = reply.choices[0].logprobs.content
        assert entry.bytes == entry.top_logprobs[0].bytes == expected


def complete(api, stream, **asked):
    """Returns the text and the logprobs of a completion's one choice."""
    reply = api.completions.create(stream=stream, **asked)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    lists = ("tokens", "text_offset", "token_logprobs", "top_logprobs")
    joined = {name: [entry for choice in choices for entry in getattr(choice.logprobs, name)] for name in lists}
    return SimpleNamespace(text="".join(choice.text for choice in choices), **joined)


@pytest.mark.parametrize("stream", [False, True])
def test_offsets_point_into_an_echo_and_what_follows_it(server, api, reference, says_dog, stream):
    asked = {"model": server.model, "echo": True, "logprobs": 1, "max_tokens": 2, "temperature": 0}
    text = "the😀 cat</s> sat"
    for prompt, start in [
        (text, ""),
        (reference.encode(text, special=False), ""),
        (reference.encode(text), f"<s>{server.first_space}"),
    ]:
        completion = complete(api, stream, prompt=prompt, extra_body=says_dog.http, **asked)
        assert completion.text == f"{start}{text} dog dog"
        assert completion.tokens[-9:] == [*["\ufffd"] * 4, " cat", "</s>", " sat", " dog", " dog"]
        assert completion.text_offset[-9:] == [len(start) + offset for offset in (3, 3, 3, 3, 4, 8, 12, 16, 20)]
        assert completion.text_offset[0] == 0
        as_ids = says_dog.http | {"return_tokens_as_token_ids": True}
        assert complete(api, stream, prompt=prompt, extra_body=as_ids, **asked).text_offset == completion.text_offset


@pytest.mark.parametrize("stream", [False, True])
def test_offsets_point_into_a_text_of_stray_bytes(server, api, tokenizer, stream):
    asked = {"model": server.model, "prompt": "a", "seed": 0, "max_tokens": 60, "logprobs": 0, "extra_body": IDS}
    ids = api.completions.create(**asked).choices[0].token_ids
    pieces = [b"" if token_id in tokenizer.all_special_ids else token_bytes(tokenizer, token_id) for token_id in ids]
    completion = complete(api, stream, **asked)
    for piece, so_far, offset in zip(pieces, accumulate(pieces), completion.text_offset, strict=True):
        if piece:
            to_its_first_byte = so_far[: len(so_far) - len(piece) + 1]
            assert offset == min(len(to_its_first_byte.decode(errors="replace")) - 1, len(completion.text))


@pytest.mark.parametrize("stream", [False, True])
def test_the_tokens_of_a_stop_string_stand_at_the_end_of_the_text(server, api, says_dog, stream):
    asked = {"prompt": "a", "logprobs": 0, "temperature": 0, "stop": "og dog dog", "extra_body": says_dog.http}
    completion = complete(api, stream, model=server.model, **asked)
    assert (completion.text, completion.text_offset) == (" d", [0, 2, 2])


def test_a_tokens_name_finds_its_own_logprob_among_others_that_are_spelt_alike(server, api, reference):
    ids = reference.encode("😀é中" * 3)
    completion = complete(api, False, model=server.model, prompt=ids, echo=True, logprobs=20, max_tokens=0)
    expected = reference.run(ids, len(ids))[1][np.arange(len(ids) - 1), ids[1:]]
    by_name = [top[name] for name, top in zip(completion.tokens[1:], completion.top_logprobs[1:], strict=True)]
    assert by_name == pytest.approx(expected, abs=1e-3)
    assert min(map(len, completion.top_logprobs[1:])) >= 20


def test_prompt_logprobs_keep_spaces(server, api):
    reply = api.completions.create(model=server.model, prompt="the cat sat", extra_body={"prompt_logprobs": 0})
    last_two = reply.choices[0].prompt_logprobs[-2:]
    assert [entry["decoded_token"] for listed in last_two for entry in listed.values()] == [" cat", " sat"]


@pytest.mark.parametrize("prompt", [TEXTS[0], " the cat", "<s>[user] a</s>"])
def test_an_echo_starts_with_the_prompt(server, api, prompt):
    asked = {"model": server.model, "prompt": prompt, "temperature": 0}
    [plain] = api.completions.create(**asked).choices
    [echoed] = api.completions.create(**asked, echo=True).choices
    [alone] = api.completions.create(**asked, echo=True, max_tokens=0).choices
    assert (echoed.text, alone.text, alone.finish_reason) == (prompt + plain.text, prompt, "length")


def test_the_tokenizers_routes_are_those_that_lm_eval_probes(server, api, reference):
    root = server.url.removesuffix("/v1")
    ids = api.post(f"{root}/tokenize", body={"prompt": "the cat", "add_special_tokens": False}, cast_to=object)
    assert ids["tokens"] == reference.encode("the cat", special=False)
    assert api.post(f"{root}/detokenize", body={"tokens": ids["tokens"]}, cast_to=object) == {"prompt": "the cat"}
    assert api.get(f"{root}/tokenizer_info", cast_to=object)["eos_token"] == reference.tokenizer.eos_token
