"""`train` through a real server, against Adam and autograd on the model as transformers loads it."""

import math
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import torch

import steerline as sl
from steerline_data.prompt import EmptyRow
from steerline_server.calls.train_objective import BETA
from support import tiny
from support.autograd_reference import reply_logprob
from support.serving import metric

RANDOM = np.random.default_rng(0)
QUESTION_TOKENS = 6


def example(question, reply):
    return sl.Prompt(token_ids=[*question, *reply], spans={"reply": (len(question), len(question) + len(reply))})


QUESTIONS = RANDOM.integers(2, 300, (10, QUESTION_TOKENS)).tolist()
WANTED = [
    example(question, RANDOM.integers(10, 14, 3 + number % 4).tolist()) for number, question in enumerate(QUESTIONS)
]
UNWANTED = [example(question, RANDOM.integers(20, 24, 5).tolist()) for question in QUESTIONS]
PAIRS = list(zip(WANTED, UNWANTED, strict=True))


def reference_loss(reference, examples, vectors):
    def logprob(prompt, vectors):
        ids = list(prompt.token_ids)
        steered = range(QUESTION_TOKENS - 1, len(ids))
        return reply_logprob(reference, ids, range(QUESTION_TOKENS, len(ids)), steered, vectors)

    losses = []
    for given in examples:
        if isinstance(given, sl.Prompt):
            losses.append(-logprob(given, vectors))
            continue
        wanted_gain, unwanted_gain = (logprob(side, vectors) - logprob(side, {}).detach() for side in given)
        preference = -torch.nn.functional.logsigmoid(BETA * (wanted_gain - unwanted_gain))
        losses.append(preference - logprob(given[0], vectors))
    return torch.stack(losses).mean()


@pytest.mark.parametrize(("examples", "layers"), [(WANTED, [2]), (PAIRS, [0, 2])], ids=["lone", "pairs"])
def test_training_follows_adam_on_the_reference(examples, layers, client, reference):
    steps = 4
    rate = 0.05
    trained = client.train(examples, layers=layers, name="t", steps=steps, learning_rate=rate, batch_size=99)
    held_out = [examples[number] for number in trained.held_out]
    training = [number for number in range(len(examples)) if number not in trained.held_out]
    assert (len(held_out), trained.kept_step) == (2, steps)

    units = []
    for layer in layers:
        states = [reference.states(list(WANTED[number].token_ids))[layer] for number in training]
        norms = [torch.tensor(of_text[QUESTION_TOKENS - 1 : -1]).norm(dim=1).median() for of_text in states]
        units.append(float(np.median(norms)) / math.sqrt(tiny.HIDDEN))
    parameters = torch.zeros(len(layers), tiny.HIDDEN, requires_grad=True)
    adam = torch.optim.Adam([parameters], lr=rate / math.sqrt(len(layers)))

    def vectors():
        return dict(zip(layers, parameters * torch.tensor(units)[:, None], strict=True))

    losses = []
    held_out_losses = [reference_loss(reference, held_out, vectors()).item()]
    for _ in range(steps):
        loss = reference_loss(reference, [examples[number] for number in training], vectors())
        [parameters.grad] = torch.autograd.grad(loss, parameters)
        adam.step()
        losses.append(loss.item())
        held_out_losses.append(reference_loss(reference, held_out, vectors()).item())
    assert trained.history["step"].to_list() == list(range(steps + 1))
    assert trained.history["loss"].to_list() == pytest.approx([None, *losses], abs=1e-3)
    assert trained.history["held_out_loss"].to_list() == pytest.approx(held_out_losses, abs=1e-3)
    assert trained.layers("t") == layers
    for layer, row in vectors().items():
        assert np.linalg.norm(trained["t"][layer] - row.detach().numpy()) <= 1e-3 * row.norm().item()


@pytest.mark.parametrize("positions", ["reply", "all", "2,4"])
def test_the_steer_gives_the_held_out_loss_of_the_kept_step(positions, client):
    chats = [[{"role": "user", "content": f"Is it {number}?"}] for number in range(6)]
    examples = [sl.Prompt(messages=chat, prefill="the cat sat") for chat in chats[:3]]
    examples += [[*chat, {"role": "assistant", "content": "the cat ran"}] for chat in chats[3:]]
    trained = client.train(examples, layers="1-2", positions=positions, steps=5, held_out=3)
    held_out = [examples[number] for number in trained.held_out]
    table = client.loss(held_out, vectors=trained, cases={"trained": [trained.steer]}, on="@reply")
    held_out_losses = trained.history["held_out_loss"]
    assert table.filter(case="trained")["nll"].mean() == pytest.approx(held_out_losses[trained.kept_step], abs=1e-3)
    assert held_out_losses[trained.kept_step] == held_out_losses.min() < held_out_losses[0]


@pytest.mark.parametrize("positions", ["reply", "all", "prompt", "1:", "-3:", "last", "answer", "0,answer", "@who"])
def test_it_steers_the_tokens_that_the_steer_does_as_it_generates(positions, client):
    asked = sl.Prompt(token_ids=QUESTIONS[0], spans={"who": (1, 3)})
    greedy = {"max_tokens": 4, "temperature": 0, "ignore_eos": True}
    reply = [token.token_id for token in client.generate(asked, **greedy)]
    # The two differ only in their first token. Training makes the model's own reply likelier, so it is generated again.
    questions = [QUESTIONS[0], [QUESTIONS[0][0] + 1, *QUESTIONS[0][1:]]]
    examples = [example(question, reply) for question in questions]
    examples = [replace(given, spans={**given.spans, **asked.spans}) for given in examples]
    trained = client.train(examples, layers=[0, 1], positions=positions, steps=3, held_out=1)
    [held_out] = trained.held_out
    steering = {"steers": [trained.steer], "vectors": trained}
    generated = list(client.generate(replace(asked, token_ids=questions[held_out]), logprobs=0, **greedy, **steering))
    assert [token.token_id for token in generated] == reply
    nll = -np.mean([token.logprob for token in generated])
    assert nll == pytest.approx(trained.history["held_out_loss"][trained.kept_step], abs=1e-4)


def test_empty_rows_are_left_out_and_the_others_keep_their_numbers(client, vectors):
    table = client.complete(
        [f"Is it {number}?" for number in range(5)],
        steers=[sl.Steer("held", [1], alpha=20)],
        max_tokens=4,
        temperature=0,
    )
    withheld = client.complete(["the cat"], monitors=[sl.Monitor("a", 1, above=-1e9)], vectors=vectors)
    with pytest.warns(UserWarning, match="row 0 has no generated token"):
        trained = client.train(pl.concat([withheld, table], how="diagonal"), steps=2)
    expected = client.train(table, steps=2)
    assert trained == expected
    assert trained.held_out == [number + 1 for number in expected.held_out]
    empty = EmptyRow("none")
    assert client.train([empty, (WANTED[0], empty), *PAIRS], steps=2) == client.train(PAIRS, steps=2)


def test_a_seed_repeats_the_training_and_another_changes_it(client):
    first, again, other = (client.train(PAIRS, steps=4, seed=seed) for seed in (1, 1, 2))
    assert first == again
    assert first.history.equals(again.history)
    assert first != other
    assert first.held_out != other.held_out


def test_it_stops_once_the_held_out_loss_stops_falling_and_keeps_the_best_step(client):
    reports = []
    settings = {"learning_rate": 0.5, "batch_size": 4}
    trained = client.train(WANTED, steps=99, progress=lambda *report: reports.append(report), **settings)
    last_step = trained.history["step"][-1]
    assert trained.kept_step == trained.history["held_out_loss"].arg_min() == last_step - 3
    assert trained == client.train(WANTED, steps=trained.kept_step, **settings)
    assert reports == [*((step, 99) for step in range(last_step + 1)), (99, 99)]


def test_the_set_records_its_model_and_by_default_has_the_middle_layer(client, tmp_path):
    trained = client.train(iter(WANTED), name="mine", steps=2)
    trained.save(tmp_path / "mine.safetensors")
    loaded = sl.Vectors.load(tmp_path / "mine.safetensors")
    info = client.info()
    assert (loaded, loaded.layers("mine"), loaded.site) == (trained, [tiny.LAYERS // 2], "resid_post")
    assert (loaded.metadata["model"], loaded.metadata["architecture"]) == (info.model, "llama")
    assert trained.steer == sl.Steer("mine", [2], alpha=1, positions="reply")
    assert "gradients" in info.readouts


def test_the_table_or_the_folder_of_complete_gives_examples(client, server, steerline, tmp_path):
    questions = [f"Is it {number}?" for number in range(5)]
    strong = [sl.Steer("held", [1], alpha=20)]  # so that the replies have something in common
    table = client.complete(questions, steers=strong, max_tokens=4, temperature=0, out=tmp_path / "replies")
    asked = client.tokenize(questions, pieces=True)
    examples = [
        example(tokens.token_ids, reply) for tokens, reply in zip(asked, table["token_ids"].to_list(), strict=True)
    ]
    computed = metric(server, "tokens_computed_total")
    expected = client.train(examples, steps=2)
    assert metric(server, "tokens_computed_total") > computed
    assert client.train(table, steps=2) == expected
    assert client.train(sl.load(tmp_path / "replies"), steps=2) == expected
    out = tmp_path / "trained.safetensors"
    steerline("vectors", "train", tmp_path / "replies", "--steps", 2, "--server", server.address, "--out", out)
    assert sl.Vectors.load(out) == expected


def test_copies_of_an_example_are_held_out_together(client):
    trained = client.train(WANTED + WANTED, steps=2, held_out=3)
    first, second = trained.held_out[:2]
    assert trained.held_out == [first, second, first + len(WANTED), second + len(WANTED)]


def test_a_loss_that_diverges_or_never_falls_is_an_error(client):
    with pytest.raises(sl.SteerlineError, match="diverged to NaN or infinity; lower learning_rate"):
        client.train(WANTED, learning_rate=3e38)
    # Whichever of these is trained on, the other wants the opposite.
    opposed = [(WANTED[0], UNWANTED[0]), (UNWANTED[0], WANTED[0])]
    with pytest.raises(sl.SteerlineError, match=r"diverged on the held-out examples: it went from .* lower learning"):
        client.train(opposed, learning_rate=1)
    with pytest.raises(sl.SteerlineError, match="no step lowered the held-out loss"):
        client.train(opposed, learning_rate=0.001)


CHAT = [{"role": "user", "content": "Is it so?"}]


@pytest.mark.parametrize(
    ("examples", "settings", "message"),
    [
        ([], {}, "there are no examples"),
        ("the cat", {}, "examples must be a list"),
        (WANTED[:1], {}, "two or more examples that differ"),
        (WANTED[:1] * 5, {}, "two or more examples that differ"),
        (WANTED, {"held_out": 10}, "holding out 10 of 10 examples leaves none"),
        ([*WANTED, "the cat"], {}, "prompt 10: it has no reply"),
        ([*WANTED, CHAT], {}, "prompt 10: it has no reply"),
        ([*WANTED, [*CHAT, {"role": "assistant", "content": ""}]], {}, "prompt 10: it has no reply, or an empty one"),
        ([*WANTED, example([], [5])], {}, "prompt 10: its reply is only its first token"),
        ([*WANTED, example([5] * tiny.MAX_TOKENS, [6])], {}, "prompt 10: .*1025"),
        ([*PAIRS, (WANTED[0], "the cat")], {}, "unwanted: prompt 10: it has no reply"),
        ([*PAIRS, (WANTED[0], WANTED[0])], {}, "pair 10: its wanted and its unwanted side are the same"),
        ([*PAIRS, WANTED[0]], {}, "some examples are pairs and some are not"),
        ([replace(WANTED[0], steers=[sl.Steer("held", [1])]), *WANTED], {}, "prompt 0: .* steers of its own"),
        ([EmptyRow("none")], {}, "there are no examples"),
        (WANTED, {"positions": "@reply[2:]"}, "name the span @reply.*give reply"),
        (WANTED, {"positions": "7"}, "prompt 0: position 7 is out of range for a prompt of 6 tokens"),
        (WANTED, {"positions": "6:"}, "prompt 0: positions '6:' select nothing"),
        ([sl.Prompt(messages=CHAT, prefill="No")], {"positions": "@prefill"}, "@prefill does not end before its reply"),
        (WANTED, {"positions": "@subject"}, "prompt 0: it has no span @subject"),
        (WANTED, {"layers": [4]}, "layer 4 is out of range"),
        (WANTED, {"name": ""}, "cannot be a vector's name"),
        (WANTED, {"steps": 0}, "steps must be a whole number from 1 up"),
        (WANTED, {"batch_size": 2.5}, "batch_size must be a whole number"),
        (WANTED, {"learning_rate": float("nan")}, "learning_rate must be a number above 0"),
        (WANTED, {"held_out": 0}, "held_out must be a number of examples"),
        (WANTED, {"seed": -1}, "seed must be a whole number"),
    ],
)
def test_bad_examples_and_settings_are_refused_before_any_work(examples, settings, message, client, server):
    computed = metric(server, "tokens_computed_total")
    with pytest.raises(sl.SteerlineError, match=message):
        client.train(examples, **settings)
    assert metric(server, "tokens_computed_total") == computed
