"""A step of `train` at the middle layer, beside transformers with a forward hook and autograd, on a CPU.

Both take the same examples, all of them in each step, and measure the same held-out examples after it. They must reach
the same losses. Prints Markdown.
"""

import argparse
import math
import statistics
import time
from itertools import pairwise
from typing import NamedTuple

import psutil
import torch
import transformers

import steerline as sl
from machine import describe_device, native_dtype
from steerline_server.engines.torch.allocator import reuse_freed_memory

_TRAINED = 8
_HELD_OUT = 2
_REPLY_TOKENS = 48
_LEARNING_RATE = 0.04
_TOLERANCES = {"float32": 1e-3, "bfloat16": 0.05}  # in nats
_TOPICS = ["tea", "tides", "chess", "bread", "comets", "bees", "maps", "violins", "glaciers", "lighthouses"]
_REPLY = (
    "Arr, matey, so ye be askin' about {topic}! Gather round and heed an old sailor, for I have crossed the seven seas "
    "and learned a thing or two about {topic} along the way. There be no finer treasure, I tell ye, so hoist the sails!"
)


class Clock(NamedTuple):
    wall: float
    processor: float  # of this process and of the server's


class Run(NamedTuple):
    losses: list[float]  # each step's, and then the held-out loss after each
    clocks: list[Clock]  # at the start, after the first held-out loss, and after each step

    def seconds(self, which):
        """Returns the seconds of a typical step after the first, and those of the whole run."""
        times = [getattr(clock, which) for clock in self.clocks]
        return statistics.median(end - start for start, end in pairwise(times[2:])), times[-1] - times[0]


def now():
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    used = [process.cpu_times() for process in processes]
    return Clock(time.perf_counter(), sum(times.user + times.system for times in used))


def make_examples(tokenizer):
    examples = []
    for topic in _TOPICS[: _TRAINED + _HELD_OUT]:
        chat = [{"role": "user", "content": f"What should I know about {topic}?"}]
        question = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        reply = tokenizer(_REPLY.format(topic=topic), add_special_tokens=False)["input_ids"][:_REPLY_TOKENS]
        ids = question + reply
        examples.append(sl.Prompt(token_ids=ids, spans={"reply": (len(question), len(ids))}))
    return examples


def by_steerline(client, examples, steps):
    """Returns the run, and the numbers of the examples that it held out."""
    clocks = [now()]
    trained = client.train(
        examples,
        steps=steps,
        learning_rate=_LEARNING_RATE,
        batch_size=_TRAINED,
        held_out=_HELD_OUT,
        progress=lambda done, total: clocks.append(now()),
    )
    history = trained.history.drop_nulls()
    if history.height < steps:
        raise SystemExit("Training stopped early; give fewer --steps")
    return Run([*history["loss"], *history["held_out_loss"]], clocks[: steps + 2]), trained.held_out


class Batch:
    """Examples that are padded on the right, which a causal model needs no mask for."""

    def __init__(self, examples):
        self.ids = torch.zeros(len(examples), max(len(example.token_ids) for example in examples), dtype=torch.long)
        self.predicts = torch.zeros_like(self.ids, dtype=torch.bool)  # the positions that are steered, too
        for number, example in enumerate(examples):
            start, stop = example.spans["reply"]
            self.ids[number, :stop] = torch.tensor(example.token_ids)
            self.predicts[number, start - 1 : stop - 1] = True
        self.targets = self.ids.roll(-1, 1)[self.predicts]


def by_hooks(model, training, held_out, steps):
    """The weights are frozen, so the layers below the hook have no graph. The head runs only where a token counts."""
    decoder = model.get_decoder()
    block = decoder.layers[len(decoder.layers) // 2]
    hidden = model.config.hidden_size
    parameter = torch.zeros(hidden, requires_grad=True)
    adam = torch.optim.Adam([parameter], lr=_LEARNING_RATE)
    unit = None

    def loss_of(batch, measures_unit=False):
        def add(module, args, states):
            nonlocal unit
            if measures_unit:
                by_text = zip(states.float(), batch.predicts, strict=True)
                norms = [of_text[chosen].norm(dim=1).median() for of_text, chosen in by_text]
                unit = statistics.median(map(float, norms)) / math.sqrt(hidden)
            return states if unit is None else states + batch.predicts[..., None] * (unit * parameter).to(states.dtype)

        with block.register_forward_hook(add):
            final = decoder(input_ids=batch.ids[:, :-1], use_cache=False).last_hidden_state
        # The replies are of one length, so the mean over tokens is the mean over examples.
        return torch.nn.functional.cross_entropy(model.lm_head(final[batch.predicts]).float(), batch.targets)

    for batch in (training, held_out):
        batch.predicts = batch.predicts[:, :-1]  # the last token predicts nothing, and is not run
    clocks = [now()]
    with torch.no_grad():
        loss_of(held_out)
    clocks.append(now())
    losses = []
    held_out_losses = []
    for step in range(steps):
        loss = loss_of(training, measures_unit=step == 0)
        adam.zero_grad()
        loss.backward()
        adam.step()
        losses.append(loss.item())
        with torch.no_grad():
            held_out_losses.append(loss_of(held_out).item())
        clocks.append(now())
    return Run(losses + held_out_losses, clocks)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default=native_dtype("cpu"))
    parser.add_argument("--steps", type=int, default=6, choices=range(2, 31), metavar="2-30")
    options = parser.parse_args()
    examples = make_examples(transformers.AutoTokenizer.from_pretrained(options.model))
    with sl.launch(options.model, dtype=options.dtype, device="cpu") as client:
        ours, held_out = by_steerline(client, examples, options.steps)

    reuse_freed_memory()
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype).requires_grad_(False)
    training = [example for number, example in enumerate(examples) if number not in held_out]
    theirs = by_hooks(model, Batch(training), Batch([examples[number] for number in held_out]), options.steps)

    print(f"{options.model} in {options.dtype}, on {describe_device('cpu')}")
    print(f"A step has {_TRAINED} replies of {_REPLY_TOKENS} tokens.\n")
    print("| Seconds | Steerline | Hooks | Ratio |\n|---|---|---|---|")
    for which in Clock._fields:
        parts = ("a step", f"all {options.steps} steps, from cold")
        for part, our_seconds, their_seconds in zip(parts, ours.seconds(which), theirs.seconds(which), strict=True):
            print(f"| {part}, {which} | {our_seconds:.2f} | {their_seconds:.2f} | {their_seconds / our_seconds:.2f} |")
    difference = max(abs(our - their) for our, their in zip(ours.losses, theirs.losses, strict=True))
    first, last = ours.losses[0], ours.losses[options.steps - 1]
    print(f"\nThe loss went from {first:.3f} to {last:.3f}. The two differ by at most {difference:.1e}.")
    if difference > _TOLERANCES[options.dtype]:
        raise SystemExit("The two did not reach the same losses")


if __name__ == "__main__":
    main()
