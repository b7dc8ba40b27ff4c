"""`train` through a real server, against Adam and autograd on the model as transformers loads it."""

import math

import numpy as np
import pytest
import torch

import steerline as sl
from steerline_server.calls.train_objective import BETA
from support import tiny
from support.autograd_reference import reply_logprob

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


@pytest.mark.parametrize("positions", ["reply", "all", "@reply", "2,4"])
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
