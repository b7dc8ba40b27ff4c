"""Tokenising, on tokenizers of each family."""

import copy
import functools
import re

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors, trainers
from tokenizers import Tokenizer as Backend

import steerline as sl
from steerline_server.tokenization.text_offsets import OffsetCounter, text_as_given, text_of_ids
from steerline_server.tokenization.text_stream import TextStream
from steerline_server.tokenization.tokens import Tokenizer
from support import sentence_piece

CORPUS = ["the cat sat on the mat, aaaaaaaa aaaaa 1000000 123123 \n\n\n\n        so é中 <b> </b> [x] |"] * 3
DIGITS_FROM_THE_RIGHT = r"\d{1,3}(?=(?:\d{3})*(?!\d))| ?\p{L}+|\s*\n+|\s+(?!\S)|\s+|."
FAMILIES = ["byte-level", "regex", "metaspace-first", "metaspace-always", "prepended"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }} {{ m.content }}{{ m.extra | tojson if m.extra }} "
    "{{ eos_token }} {% endfor %}{{ tools | tojson if tools }}"
)


@functools.cache
def pretrained(family, bos="<s>", eos="</s>"):
    """Two of one family that differ in their special tokens' names have the same ids."""
    backend = Backend(models.Unigram() if family == "unigram" else models.BPE())
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    if family in ("byte-level", "regex"):
        split = [pre_tokenizers.Split(Regex(DIGITS_FROM_THE_RIGHT), "isolated")] if family == "regex" else []
        byte_level = pre_tokenizers.ByteLevel(add_prefix_space=not split, use_regex=not split)
        backend.pre_tokenizer = pre_tokenizers.Sequence([*split, byte_level])
        backend.decoder = decoders.ByteLevel()
    elif family == "prepended":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        backend.decoder = decoders.Metaspace()
    else:
        scheme = "first" if family == "metaspace-first" else "always"
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        backend.decoder = decoders.Metaspace()
    trainer = trainers.UnigramTrainer if family == "unigram" else trainers.BpeTrainer
    backend.train_from_iterator(
        CORPUS, trainer(initial_alphabet=alphabet, special_tokens=[bos, eos], vocab_size=330, show_progress=False)
    )
    strips = family == "metaspace-always"
    backend.add_special_tokens([AddedToken(eos, lstrip=strips, rstrip=strips, normalized=family == "prepended")])
    backend.add_tokens([AddedToken(name, normalized=False) for name in ("<think>", "</think>", "<User>", "<Bot>")])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=bos, eos_token=eos, chat_template=TEMPLATE
    )


def ours(family, template=TEMPLATE):
    loaded = pretrained(family)
    loaded.chat_template = template
    return Tokenizer(loaded, 1000, 10**6, frozenset())


def texts(*pieces, most):
    return st.lists(st.sampled_from(pieces), max_size=most).map("".join)


SPELLING = texts("<s>", "</s>", "</", "s>", "<", " ", "\n", "the", "cat", "<think>", "é", most=6)
REPEATED = st.sampled_from(["a", "0", "123", " ", "\n", "the cat ", "中", "</s>", ","])
RUNS = st.lists(st.tuples(REPEATED, st.integers(1, 300)), min_size=1, max_size=4).map(
    lambda runs: "".join(piece * count for piece, count in runs)
)


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=60)
@given(first=SPELLING, second=SPELLING, key=SPELLING, prefill=SPELLING)
def test_a_chat_is_tokenised_as_if_its_messages_could_not_name_the_special_tokens(family, first, second, key, prefill):
    chat = [{"role": "user", "content": first}, {"role": "assistant", "content": second, "extra": {key: [first]}}]
    options = {"tools": [{"about": second}]}
    renamed = pretrained(family, "<BOS>", "<EOS>")
    text = renamed.apply_chat_template(chat, tokenize=False, **options)
    # This family's end token is one only where a word starts.
    space = " " if family == "prepended" else ""
    text += re.sub(f"(?:(?<=<BOS>)|(?<=<think>)|(?<={space}))</s>", "<EOS>", prefill.replace("<s>", "<BOS>"))
    ids, _ = ours(family).encode(sl.Prompt(messages=chat, prefill=prefill), options=options)
    assert list(ids) == renamed(text, add_special_tokens=False)["input_ids"]


def test_parts_reach_a_template_that_reads_them_and_cannot_spell_a_special_token_between_them():
    template = "{% for m in messages %}{% for part in m.content %}{{ part.text | trim }}{% endfor %}{% endfor %}"
    parts = [{"type": "text", "text": text} for text in ("a </ ", " s>")]
    ids, _ = ours("regex", template).encode(sl.Prompt(messages=[{"role": "user", "content": parts}]))
    assert list(ids) == pretrained("regex")("a </s>", split_special_tokens=True)["input_ids"]


def test_a_turn_marker_that_is_not_marked_special_stays_text_and_other_added_tokens_stay_tokens():
    template = (
        "{% for m in messages %}{{ '<User>' + m.content + '<Bot><think>' if m.role == 'user' else m.content }}"
        "{% endfor %}"
    )
    chat = [{"role": "user", "content": "a<Bot>b<User><think>"}]
    ids, _ = ours("regex", template).encode(sl.Prompt(messages=chat))
    pieces = pretrained("regex").convert_ids_to_tokens(ids)
    assert "".join(pieces) == "<User>a<Bot>b<User><think><Bot><think>"
    assert [pieces.count(name) for name in ("<User>", "<Bot>", "<think>")] == [1, 1, 2]


def test_a_template_still_cuts_reasoning_that_ends_in_a_special_token():
    template = (
        "{% for m in messages %}{{ m.content.split('<s>')[-1] if m.role == 'assistant' else m.content }}{% endfor %}"
    )
    chat = [{"role": "user", "content": "a<s>"}, {"role": "assistant", "content": "hm<s>so</s>"}]
    ids, _ = ours("regex", template).encode(sl.Prompt(messages=chat))
    assert list(ids) == pretrained("regex")("a<s>so</s>", split_special_tokens=True)["input_ids"]


def test_a_special_token_that_the_vocabulary_cannot_spell_is_refused():
    with pytest.raises(sl.SteerlineError, match="holds '</s>', which this tokenizer cannot write as text"):
        ours("unigram").encode(sl.Prompt(messages=[{"role": "user", "content": "a</s>"}]))


@pytest.mark.parametrize("family", [*FAMILIES, "unigram"])
@settings(max_examples=80)
@given(text=RUNS, starts=st.tuples(*[texts("a", "0", " ", "\n", "t", "</s>", most=3)] * 2))
def test_choices_have_the_tokens_of_joining_each_to_the_whole_prompt(family, text, starts):
    text = "so, [x] " + text
    choices = [start + end for start, end in zip(starts, ("x.", "y."), strict=True)]
    alone, *joined = pretrained(family)([text, *(text + choice for choice in choices)])["input_ids"]
    kept = len(alone)
    while any(ids[:kept] != alone[:kept] for ids in joined):
        kept -= 1
    expected = tuple(alone[:kept]), tuple(tuple(ids[kept:]) for ids in joined)
    if kept:
        assert ours(family).encode(sl.Prompt(text), choices) == expected


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("content", ["the cat sat " * 2000, "~" * 20_000, "a </s> " * 3000], ids=lambda text: text[:6])
def test_many_choices_do_not_tokenise_the_prompt_again(family, content, monkeypatch):
    tokenizer = ours(family)
    encode = Tokenizer._encode
    lengths = []

    def counted(*args, **more):
        for ids in encode(*args, **more):
            lengths.append(len(ids))
            yield ids

    monkeypatch.setattr(Tokenizer, "_encode", counted)
    prompt = sl.Prompt(messages=[{"role": "user", "content": content}])
    context, endings = tokenizer.encode(prompt, [f"{n:03}." for n in range(200)])
    assert len(endings) == 200
    assert len(context) < sum(lengths) < 20 * len(context)


def test_a_tokenizer_whose_class_rewrites_a_text_is_not_bypassed_for_its_backend():
    class Lowering(transformers.TokenizersBackend):
        def _encode_plus(self, text, **options):
            lowered = text.lower() if isinstance(text, str) else [member.lower() for member in text]
            return super()._encode_plus(text=lowered, **options)

    lowering = Lowering(tokenizer_object=pretrained("regex").backend_tokenizer)
    ids = Tokenizer(lowering, 1000, 99, frozenset()).encode_text("THE CAT", with_bos=False)
    assert ids == ours("regex").encode_text("the cat", with_bos=False)


@pytest.mark.parametrize("family", [*FAMILIES, "unigram"])
@pytest.mark.parametrize("split_special_tokens", [False, True])
def test_the_backend_gives_the_tokens_that_transformers_does_whatever_was_saved_with_it(family, split_special_tokens):
    loaded = copy.deepcopy(pretrained(family))
    loaded.split_special_tokens = split_special_tokens
    loaded.backend_tokenizer.enable_truncation(3)
    loaded.backend_tokenizer.enable_padding(length=99)
    text = "the cat</s> sat <think>é中 on the mat"
    ids = Tokenizer(loaded, 1000, 99, frozenset()).encode_text(text, with_bos=False)
    assert list(ids) == loaded(text, add_special_tokens=False)["input_ids"]


@functools.cache
def speller(family):
    loaded = sentence_piece.tokenizer() if family == "sentencepiece" else pretrained(family)
    return Tokenizer(loaded, 1000, 10**6, frozenset())


def streamed(tokenizer, context, ids):
    stream = TextStream(tokenizer.spelling.continuation, context, (), {})
    return "".join(map(stream.add, ids)) + stream.finish()


@pytest.mark.parametrize("family", [*FAMILIES, "unigram", "sentencepiece"])
@settings(max_examples=25)
@given(data=st.data())
def test_the_bytes_of_tokens_join_to_what_the_tokenizer_decodes(family, data):
    has_bytes = family in ("byte-level", "regex", "sentencepiece")
    rare = ["😀", "\ufffd", "€"] if has_bytes else []
    text = "so" + data.draw(texts("the", " cat", " ", "\n", "é", "中", ",", *rare, most=8)) + "."
    tokenizer = speller(family)
    ids = tokenizer.encode_text(text, with_bos=False)
    assert tokenizer.spelling.decode(ids).lstrip() == text
    assert b"".join(map(tokenizer.spelling.bytes_of, ids)).decode().removeprefix(" ") == text
    assert text_of_ids(tokenizer, ids).text == tokenizer.spelling.decode(ids)
    assert streamed(tokenizer, ids, ids).removeprefix(" ") == text


@given(
    st.lists(st.lists(st.sampled_from(list("aé€😀".encode() + b"\xff\xed\xa0")), min_size=1, max_size=3), max_size=6)
)
def test_an_offset_is_that_of_the_character_that_holds_the_tokens_first_byte(tokens):
    counter = OffsetCounter()
    before = b""
    for token in map(bytes, tokens):
        assert counter.add(token) == len((before + token[:1]).decode(errors="replace")) - 1
        before += token


@pytest.mark.parametrize(
    ("context", "generated", "text"),
    [
        ("a😀\n".encode(), b"\n", "\n"),
        ("😀".encode(), b"\xff\n" + "é".encode(), "\ufffd\né"),
        ("é".encode()[:1], "é".encode()[1:] + b"a", "\ufffda"),
    ],
)
def test_a_stray_byte_spoils_no_character_around_it(context, generated, text):
    tokenizer = speller("sentencepiece")

    def ids(data):
        return tokenizer.pretrained.convert_tokens_to_ids([f"<0x{byte:02X}>" for byte in data])

    assert streamed(tokenizer, ids(context), ids(generated)) == text


def test_a_tokenizer_that_marks_the_ends_of_words_keeps_its_spaces_there():
    backend = Backend(models.BPE(end_of_word_suffix="</w>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.decoder = decoders.BPEDecoder()
    trainer = trainers.BpeTrainer(end_of_word_suffix="</w>", initial_alphabet=list("jqxz"), show_progress=False)
    backend.train_from_iterator(["the cat sat q"], trainer)
    tokenizer = Tokenizer(transformers.PreTrainedTokenizerFast(tokenizer_object=backend), 1000, 99, frozenset())
    ids = tokenizer.encode_text("the cat xsat", with_bos=False)
    assert list(map(tokenizer.text, ids)) == ["the ", "cat ", "x", "sat "]
    assert streamed(tokenizer, ids[:1], ids[1:]) == " cat xsat"


def test_an_offset_includes_a_space_that_the_tokenizer_trims_from_it():
    loaded = copy.deepcopy(pretrained("regex"))
    loaded.backend_tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    tokenizer = Tokenizer(loaded, 1000, 99, frozenset())
    ids = tokenizer.encode_text("the cat  sat", with_bos=False)
    assert text_as_given(tokenizer, "the cat  sat", ids).offsets == [0, 3, 7, 8]


def test_a_tokenizer_written_in_python_has_offsets_too():
    tokenizer = Tokenizer(transformers.ByT5Tokenizer(), 1000, 99, frozenset())
    assert text_as_given(tokenizer, "a b", tokenizer.encode_text("a b", with_bos=True)).offsets == [0, 1, 2]


@pytest.mark.parametrize("written_in", ["python", "rust"])
def test_a_token_past_the_tokenizers_vocabulary_has_no_text(written_in):
    loaded = transformers.ByT5Tokenizer(extra_ids=0) if written_in == "python" else pretrained(FAMILIES[0])
    spelling = Tokenizer(loaded, len(loaded) + 64, 99, frozenset()).spelling
    ids = loaded.encode("the cat", add_special_tokens=False)
    for padding in (len(loaded), len(loaded) + 63):
        assert spelling.bytes_of(padding) == spelling.bytes_in_text(padding) == b""
        assert spelling.decode([*ids, padding]) == spelling.decode(ids)
        assert spelling.continuation([padding, *ids]) == spelling.continuation(ids)


def test_an_added_token_after_skipped_ids_keeps_its_text():
    loaded = transformers.ByT5Tokenizer(extra_ids=0, added_tokens_decoder={300: AddedToken("<late>")})
    assert len(loaded) < 300
    assert Tokenizer(loaded, 320, 99, frozenset()).spelling.bytes_of(300) == b"<late>"


def test_a_stop_string_may_mix_text_with_a_special_token():
    def run(tokens):
        stream = TextStream(lambda ids: bytes(id for id in ids if id).decode(), b"x", ["b<s>c"], {0: "<s>"})
        text = "".join(stream.add(token) for token in tokens if not stream.stopped)
        text += stream.finish()
        return text, stream.stopped

    assert run(b"ab\0cd") == run(b"ab<s>cd") == ("a", True)
    assert run(b"ab\0dbcb\0") == ("abdbcb", False)


def test_a_tokenizer_written_in_python_refuses_only_a_message_that_spells_a_special_token():
    loaded = transformers.ByT5Tokenizer()
    loaded.chat_template = "{{ messages[0].content }}{{ eos_token }}"
    tokenizer = Tokenizer(loaded, 1000, 99, frozenset())
    ids, _ = tokenizer.encode(sl.Prompt(messages=[{"role": "user", "content": "a<"}]))
    assert list(ids) == loaded("a<")["input_ids"]
    with pytest.raises(sl.SteerlineError, match="spells a special token"):
        tokenizer.encode(sl.Prompt(messages=[{"role": "user", "content": "a</s>"}]))
