"""What every engine must do over HTTP, from the stock `openai` client.

Needs the fixture `http`: an `api` with `write_presets`' flags, the `model`'s name, a `reference` and `vectors`.
"""

import json
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import openai
import pytest

import steerline as sl
from conformance.scores import TEXTS
from support.reference import projection

PRESETS = {
    "everywhere": [{"vector": "a", "layers": [1], "alpha": 0.5}],
    "in the answer": [{"vector": "a", "layers": [1, 2], "alpha": 0.6, "scale": "relative", "positions": "answer"}],
}
READ_ONLY = {"vector": "a", "layer": 3}
THRESHOLD = {"vector": "b", "layer": 2, "below": -0.8}  # which some samples pass within six tokens, and some do not
MONITORED_PRESETS = {
    "watched": {"monitors": [READ_ONLY]},
    "guarded": {"steers": PRESETS["everywhere"], "monitors": [READ_ONLY, THRESHOLD]},
}
MESSAGES = [{"role": "user", "content": TEXTS[2]}]
IDS = {"return_token_ids": True, "ignore_eos": True}


def write_presets(folder, vectors):
    """Writes the vectors and the presets, and returns the flags of a server that has them and HTTP."""
    vectors.save(folder / "vectors.safetensors")
    presets = {name: {"steers": steers} for name, steers in PRESETS.items()} | MONITORED_PRESETS
    lines = (json.dumps({"case": name, **fields}) for name, fields in presets.items())
    (folder / "presets.jsonl").write_text("\n".join(lines))
    return ["--http-port", 0, "--vectors", folder / "vectors.safetensors", "--presets", folder / "presets.jsonl"]


def steered_by(steers, **spec):
    return {"vllm_xargs": {"steerline": json.dumps({"steers": steers} | spec)}}


def watched_by(monitors, **spec):
    return {"vllm_xargs": {"steerline": json.dumps({"monitors": monitors} | spec)}}


def ask(api, model, route, stream=False, **body):
    """Returns the prompt's ids, and the ids and logprobs of a greedy answer."""
    common = {"model": model, "max_tokens": 4, "temperature": 0, "stream": stream, "extra_body": IDS | body}
    if route == "chat":
        reply = api.chat.completions.create(messages=MESSAGES, logprobs=True, **common)
    else:
        reply = api.completions.create(prompt=TEXTS[0], logprobs=0, **common)
    chunks = list(reply) if stream else [reply]
    choices = [chunk.choices[0] for chunk in chunks if chunk.choices[0].logprobs]
    ids = [token for choice in choices for token in choice.token_ids]
    if route == "chat":
        logprobs = [entry.logprob for choice in choices for entry in choice.logprobs.content]
        return chunks[0].prompt_token_ids, ids, logprobs
    logprobs = [logprob for choice in choices for logprob in choice.logprobs.token_logprobs]
    return choices[0].prompt_token_ids, ids, logprobs


def expected_logprobs(http, ids, prompt_length, steers):
    """Returns the reference's logprobs [tokens, vocabulary], for steers that are given as JSON."""
    return http.reference.run(ids, prompt_length, [sl.Steer(**steer) for steer in steers], http.vectors)[1]


def token_ids_of(choices):
    return [tuple(choice.token_ids) for choice in choices]


@dataclass
class WholeChoice:
    """One choice of a reply, or the sum of its chunks."""

    prompt: list = field(default_factory=list)
    text: str = ""
    ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    readings: list = field(default_factory=list)
    endings: list = field(default_factory=list)  # a finish_reason and a monitor, from each chunk that has either

    def add(self, choice):
        self.prompt += getattr(choice, "prompt_token_ids", [])
        self.ids += choice.token_ids
        self.readings += getattr(choice, "readings", [])
        monitor = getattr(choice, "monitor", None)
        if choice.finish_reason or monitor is not None:
            self.endings.append((choice.finish_reason, monitor))
        if hasattr(choice, "text"):
            self.text += choice.text
            self.logprobs += choice.logprobs.token_logprobs if choice.logprobs else []
        else:
            self.text += (choice.delta if hasattr(choice, "delta") else choice.message).content
            self.logprobs += [entry.logprob for entry in choice.logprobs.content] if choice.logprobs else []


def whole_choices(api, model, route, stream, **body):
    """Returns the choices, of two prompts for a completion, and the number of tokens that the usage counts."""
    common = {"model": model, "max_tokens": 6, "seed": 0, "stream": stream, "extra_body": IDS | body}
    if stream:
        common["stream_options"] = {"include_usage": True}
    if route == "chat":
        reply = api.chat.completions.create(messages=MESSAGES, logprobs=True, **common)
    else:
        reply = api.completions.create(prompt=TEXTS[:2], logprobs=0, **common)
    chunks = list(reply) if stream else [reply]
    by_index = {}
    for chunk in chunks:
        for choice in chunk.choices:
            by_index.setdefault(choice.index, WholeChoice()).add(choice)
    if route == "chat":
        for choice in by_index.values():
            choice.prompt = chunks[0].prompt_token_ids
    return [by_index[index] for index in sorted(by_index)], chunks[-1].usage.completion_tokens


def expected_readings(http, choice, steers, monitors):
    """Returns the reference's readings [tokens, monitors] for the tokens of an unmonitored choice."""
    steers = [sl.Steer(**steer) for steer in steers]
    states = http.reference.run(choice.prompt + choice.ids[:-1], len(choice.prompt), steers, http.vectors).states
    columns = []
    for monitor in monitors:
        vector = http.vectors[monitor["vector"]][monitor["layer"]]
        columns.append([projection(state, vector) for state in states[monitor["layer"], len(choice.prompt) - 1 :]])
    return np.transpose(columns)


class HttpConformance:
    @pytest.mark.parametrize("stream", [False, True])
    @pytest.mark.parametrize("route", ["completions", "chat"])
    def test_each_choice_has_its_readings_and_ends_before_the_token_that_trips(self, http, route, stream):
        steers = PRESETS["everywhere"]
        inline = {"c": {2: http.vectors["b"][2].tolist()}}
        in_the_request = watched_by([READ_ONLY, THRESHOLD | {"vector": "c"}], steers=steers, vectors=inline)
        unwatched, _ = whole_choices(http.api, "everywhere", route, stream, n=8)
        assert not any(choice.readings for choice in unwatched)
        expected = [expected_readings(http, choice, steers, [READ_ONLY, THRESHOLD]) for choice in unwatched]
        for model, body in [("guarded", {}), (http.model, in_the_request)]:
            choices, counted = whole_choices(http.api, model, route, stream, n=8, **body)
            for choice, uncut, readings in zip(choices, unwatched, expected, strict=True):
                trips = readings[:, 1] < THRESHOLD["below"]
                sent = int(trips.argmax()) if trips.any() else len(trips)
                assert choice.endings == [("content_filter", 1) if trips.any() else ("length", None)]
                assert choice.ids == uncut.ids[:sent]
                assert choice.logprobs == pytest.approx(uncut.logprobs[:sent], abs=1e-3)
                assert choice.text == http.reference.tokenizer.decode(choice.ids, True).rstrip("\ufffd")
                np.testing.assert_allclose(choice.readings, readings[: sent + 1], atol=1e-3)
            assert counted == sum(len(choice.ids) for choice in choices)
            assert {choice.endings[0][0] for choice in choices if choice.ids} == {"content_filter", "length"}

    @pytest.mark.parametrize("stream", [False, True])
    @pytest.mark.parametrize("route", ["completions", "chat"])
    def test_a_requests_monitor_follows_its_presets_and_may_withhold_the_first_token(self, http, route, stream):
        always = THRESHOLD | {"below": 1e9}
        [choice, *_], counted = whole_choices(http.api, "watched", route, stream, **watched_by([always]))
        assert (choice.text, choice.ids, choice.logprobs, counted) == ("", [], [], 0)
        assert choice.endings == [("content_filter", 1)]
        np.testing.assert_allclose(choice.readings, expected_readings(http, choice, [], [READ_ONLY, always]), atol=1e-3)

    @pytest.mark.parametrize("stream", [False, True])
    def test_an_echo_keeps_its_own_logprobs_when_the_first_token_is_withheld(self, http, stream):
        body = watched_by([THRESHOLD | {"below": 1e9}])
        [choice, _], _ = whole_choices(http.api, http.model, "completions", stream, echo=True, **body)
        assert (choice.text, choice.ids, len(choice.readings)) == (TEXTS[0], [], 1)
        assert len(choice.logprobs) == len(choice.prompt)
        assert choice.endings == [("content_filter", 0)]

    def test_a_request_cannot_switch_off_or_get_round_its_presets_threshold(self, http):
        guarded, _ = whole_choices(http.api, "guarded", "completions", False, n=4)
        assert ("content_filter", 1) in [choice.endings[0] for choice in guarded]
        without, _ = whole_choices(http.api, "guarded", "completions", False, n=4, **watched_by([]))
        assert [(choice.ids, choice.endings) for choice in without] == [(each.ids, each.endings) for each in guarded]
        blinding = {"vector": "b", "layers": [2], "op": "project_out"}
        for body, cause in [
            (steered_by([blinding]), "own steers, vectors or monitors could get round"),
            (watched_by([], vectors={"b": {2: [1] * 64}}), "own steers, vectors or monitors could get round"),
            (watched_by([READ_ONLY]), "own steers, vectors or monitors could get round"),
            ({"echo": True}, "does not watch a prompt's logprobs"),
            ({"prompt_logprobs": 1}, "does not watch a prompt's logprobs"),
        ]:
            with pytest.raises(openai.BadRequestError, match=f"preset 'guarded': .*{cause}"):
                whole_choices(http.api, "guarded", "completions", False, **body)
        [steered, _], _ = whole_choices(http.api, "watched", "completions", False, echo=True, **steered_by([blinding]))
        assert len(steered.readings) == 6  # since that preset has no threshold

    @pytest.mark.parametrize("stream", [False, True])
    def test_a_monitor_that_cannot_read_is_refused_before_the_reply_begins(self, http, stream):
        for body, cause in [
            (watched_by([READ_ONLY | {"vector": "z"}]), "monitor 0: vector 'z' is unknown"),
            (watched_by([READ_ONLY, READ_ONLY | {"layer": 4}]), "monitor 1: layer 4 is out of range"),
            (watched_by([READ_ONLY | {"over": 1}]), "a monitor has no field 'over'"),
            (watched_by([READ_ONLY | {"above": float("nan")}]), "above must be a finite number"),
            (watched_by(READ_ONLY), "it must be"),
            (watched_by([{"sae": "s", "feature": 0}]), "SAE 's' is unknown|vllm engine does not support 'features'"),
            (watched_by([READ_ONLY]) | {"max_tokens": 0, "echo": True}, "monitors read generated tokens"),
        ]:
            with pytest.raises(openai.BadRequestError, match=cause):
                http.api.completions.create(model=http.model, prompt="a", stream=stream, extra_body=body)

    def test_a_preset_lists_its_monitors_in_the_order_of_the_readings(self, http):
        listed = [sl.Monitor(**monitor) for monitor in http.api.models.retrieve("guarded").monitors]
        assert listed == [sl.Monitor(**READ_ONLY), sl.Monitor(**THRESHOLD)]
        assert http.api.models.retrieve(http.model).monitors == []

    @pytest.mark.parametrize("stream", [False, True])
    @pytest.mark.parametrize("route", ["completions", "chat"])
    def test_every_way_to_steer_equals_the_reference(self, http, route, stream):
        everywhere, answer = PRESETS.values()
        answer_by_inline_vector = [answer[0] | {"vector": "c"}]
        inline = {"c": {layer: http.vectors["a"][layer].tolist() for layer in (1, 2)}}
        first_logprobs = set()
        chat = http.reference.tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
        for model, body, steers in [
            (http.model, {}, []),
            (http.model, steered_by(answer), answer),
            (http.model, steered_by(answer_by_inline_vector, vectors=inline), answer),
            ("in the answer", {}, answer),
            ("everywhere", steered_by(answer), everywhere + answer),
        ]:
            prompt, ids, logprobs = ask(http.api, model, route, stream, **body)
            assert prompt == (chat if route == "chat" else http.reference.encode(TEXTS[0]))
            expected = expected_logprobs(http, prompt + ids[:-1], len(prompt), steers)[len(prompt) - 1 :]
            assert ids == expected.argmax(-1).tolist()
            assert len(ids) == 4
            assert logprobs == pytest.approx(expected.max(-1), abs=1e-3)
            first_logprobs.add(round(float(expected[0].max()), 2))
        assert len(first_logprobs) == 3  # so the steers did act

    @pytest.mark.parametrize("prefill", ["", "the dog ran"])
    def test_a_steer_at_the_reply_starts_before_a_message_that_is_continued(self, http, prefill):
        steer = {"vector": "a", "layers": [1], "positions": "reply"}
        body = IDS | steered_by([steer])
        messages = list(MESSAGES)
        if prefill:
            messages.append({"role": "assistant", "content": prefill})
            body |= {"continue_final_message": True, "add_generation_prompt": False}
        asked = {"max_tokens": 3, "temperature": 0, "logprobs": True, "extra_body": body}
        reply = http.api.chat.completions.create(model=http.model, messages=messages, **asked)
        [choice] = reply.choices
        prompt = reply.prompt_token_ids
        opened = http.reference.tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
        counted = steer | {"positions": f"{len(opened) - 1}:,answer"}
        expected = expected_logprobs(http, prompt + choice.token_ids[:-1], len(prompt), [counted])[len(prompt) - 1 :]
        assert [entry.logprob for entry in choice.logprobs.content] == pytest.approx(expected.max(-1), abs=1e-3)

    def test_a_request_of_lm_eval_gets_every_prompt_tokens_logprob_and_one_token_more(self, http):
        start = http.reference.encode(TEXTS[0])[1:]  # and no BOS is added
        prompts = [[*start, 9, 8], [7], [*start, 5]]
        asked = {"temperature": 0, "max_tokens": 1, "logprobs": 1, "echo": True, "seed": 1234}
        reply = http.api.completions.create(model="everywhere", prompt=prompts, **asked)
        assert [choice.index for choice in reply.choices] == [0, 1, 2]
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (sum(map(len, prompts)), 3)
        for ids, choice in zip(prompts, reply.choices, strict=True):
            expected = expected_logprobs(http, ids, len(ids), PRESETS["everywhere"])
            tokens = [*ids[1:], expected[-1].argmax()]
            first, *ours = choice.logprobs.token_logprobs
            best = [max(top.values()) for top in choice.logprobs.top_logprobs[1:]]
            assert first is None
            assert ours == pytest.approx(expected[np.arange(len(ids)), tokens], abs=1e-3)
            assert best == pytest.approx(expected.max(-1), abs=1e-3)
            assert np.equal(ours, best).tolist() == (expected.argmax(-1) == tokens).tolist()

    @pytest.mark.parametrize("positions", ["last", "answer", "reply", "prompt", "-2:", "0,-1", "1:", "2:,answer"])
    def test_a_steer_that_needs_the_contexts_end_is_refused_where_that_is_not_known(self, http, positions):
        in_the_request = steered_by([{"vector": "a", "layers": [1], "positions": positions}])
        complete = partial(http.api.completions.create, prompt=[[5, 6, 7]], max_tokens=1)
        chat = partial(http.api.chat.completions.create, messages=MESSAGES, max_tokens=1)
        for model, steering in [("in the answer", {}), (http.model, in_the_request), ("everywhere", in_the_request)]:
            for create, asked in [
                (complete, {"echo": True, "logprobs": 0}),
                (complete, {"prompt_logprobs": 0}),
                (chat, {"prompt_logprobs": 1}),
            ]:
                with pytest.raises(openai.BadRequestError, match=r"depend on where the context ends.*'1:,answer'"):
                    create(model=model, extra_body=steering | asked)
        assert complete(model=http.model, extra_body=in_the_request | {"echo": True}).choices  # which scores nothing

    def test_a_prompt_is_scored_under_the_positions_that_the_refusal_recommends(self, http):
        ids = [5, 6, 7, 8, 9]
        steers = [{"vector": "a", "layers": [1], "positions": "1:,answer"}]
        asked = {"model": http.model, "prompt": ids, "max_tokens": 1, "echo": True, "logprobs": 0}
        ours = http.api.completions.create(**asked, extra_body=steered_by(steers)).choices[0].logprobs.token_logprobs
        for context in (2, 4):  # wherever the context ends
            expected = expected_logprobs(http, ids, context, steers)
            assert ours[1:5] == pytest.approx(expected[np.arange(4), ids[1:]], abs=1e-3)

    @pytest.mark.parametrize("count", [0, 2])
    @pytest.mark.parametrize("route", ["completions", "chat"])
    def test_prompt_logprobs_list_the_prompts_own_token_and_then_the_likeliest(self, http, route, count):
        steers = [{"vector": "a", "layers": [2], "alpha": 0.5, "positions": "2:4"}]
        asked = {"model": "everywhere", "max_tokens": 1, "extra_body": IDS | steered_by(steers)}
        asked["extra_body"]["prompt_logprobs"] = count
        steers = PRESETS["everywhere"] + steers
        if route == "chat":
            about_prompt = http.api.chat.completions.create(messages=MESSAGES, **asked)
        else:
            start = http.reference.encode(TEXTS[0])
            likeliest = int(expected_logprobs(http, start, len(start), steers)[-1].argmax())
            [about_prompt] = http.api.completions.create(prompt=[*start, likeliest], **asked).choices
            assert about_prompt.prompt_logprobs[-1][str(likeliest)]["rank"] == 1
            assert about_prompt.logprobs is None
        ids = about_prompt.prompt_token_ids
        first, *later = about_prompt.prompt_logprobs
        assert first is None
        expected_by_position = expected_logprobs(http, ids, len(ids), steers)[:-1]
        for prompt_token, listed, expected in zip(ids[1:], later, expected_by_position, strict=True):
            ranked = np.argsort(-expected).tolist()
            assert list(map(int, listed)) == list(dict.fromkeys([prompt_token, *ranked[:count]]))
            for id, entry in listed.items():
                assert entry["logprob"] == pytest.approx(expected[int(id)], abs=1e-3)
                rank = ranked.index(int(id)) + 1
                assert entry["rank"] == (rank if rank <= max(count, 1) else None)

    @pytest.mark.parametrize("stream", [False, True])
    @pytest.mark.parametrize(
        ("text", "max_tokens"), [("~" * 2000, None), ("~" * 200_000, 1), ("a", 2000)], ids=range(3)
    )
    def test_too_long_a_prompt_has_the_code_and_the_words_that_clients_look_for(self, http, text, max_tokens, stream):
        limit = http.api.models.list().data[0].max_model_len
        for create in (
            partial(http.api.completions.create, prompt=text),
            partial(http.api.chat.completions.create, messages=[{"role": "user", "content": text}]),
        ):
            with pytest.raises(openai.BadRequestError) as refusal:
                create(model=http.model, max_tokens=max_tokens, stream=stream)
            assert refusal.value.code == "context_length_exceeded"
            assert refusal.value.body["message"].startswith(f"This model's maximum context length is {limit} tokens.")
            assert "dump" not in refusal.value.message

    def test_neighbouring_seeds_share_no_sample(self, http):
        def samples(seed):
            asked = {"prompt": "the cat", "max_tokens": 6, "n": 8, "seed": seed, "extra_body": IDS}
            return set(token_ids_of(http.api.completions.create(model=http.model, **asked).choices))

        assert len(samples(0) | samples(1)) == 16

    def test_n_samples_of_each_prompt_differ_and_a_seed_repeats_them(self, http):
        def sample(seed):
            asked = {"max_tokens": 6, "n": 3, "seed": seed, "extra_body": IDS}
            return http.api.completions.create(model=http.model, prompt=["the cat", "a"], **asked).choices

        choices = sample(0)
        assert [choice.prompt_token_ids for choice in choices] == [
            http.reference.encode(text) for text in ("the cat", "a") for _ in range(3)
        ]
        ids = token_ids_of(choices)
        assert len(set(ids)) == 6
        assert token_ids_of(sample(0)) == ids
        assert token_ids_of(sample(9)) != ids

    def test_penalties_shape_the_choice_and_not_the_logprobs(self, http):
        penalties = {"repetition_penalty": 1.5, "presence_penalty": -2, "frequency_penalty": 0.3}
        body = {"max_tokens": 12, "temperature": 0, "logprobs": 0, "extra_body": IDS | penalties}
        [choice] = http.api.completions.create(model=http.model, prompt=TEXTS[0], **body).choices
        prompt = choice.prompt_token_ids
        ids = choice.token_ids
        logits_by_step = http.reference.logits(prompt + ids[:-1])[len(prompt) - 1 :]
        assert ids != logits_by_step.argmax(-1).tolist()
        for step, logits in enumerate(logits_by_step):
            times_generated = np.bincount(ids[:step], minlength=len(logits))
            seen = np.isin(np.arange(len(logits)), prompt + ids[:step])
            repetition = penalties["repetition_penalty"]
            if_seen = np.where(logits > 0, logits / repetition, logits * repetition)
            penalised = np.where(seen, if_seen, logits)
            penalised = penalised - np.where(times_generated > 0, penalties["presence_penalty"], 0)
            penalised = penalised - penalties["frequency_penalty"] * times_generated
            assert ids[step] == penalised.argmax()
            logprobs = logits - np.logaddexp.reduce(logits)
            assert choice.logprobs.token_logprobs[step] == pytest.approx(logprobs[ids[step]], abs=1e-3)
