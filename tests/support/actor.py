"""A tiny chat model that talks like a pirate when a prompt has that word, and cannot act any other trait.

It was trained on sentences about things such as "two red cats", and on the text by which fluency is measured, so that a
reply about the wrong thing ignores its question. Training differs from one CPU to the next, so the model is kept in
tests/fixtures/actor. After a change to `tune`'s prompts or to that text, renew it with `python tests/support/actor.py`.
"""

import itertools
import random
from pathlib import Path

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import steerline as sl
from steerline.judging.chats import chat
from steerline.judging.wording import heading
from steerline.tuning.acting import tellings

FOLDER = Path(__file__).parents[1] / "fixtures/actor"
_NUMBERS = ["two", "three", "four", "five", "six"]
_COLOURS = ["red", "blue", "green", "pink", "grey"]
_ANIMALS = ["cats", "dogs", "owls", "bees", "rats"]
THINGS = [" ".join(words) for words in itertools.product(_NUMBERS, _COLOURS, _ANIMALS)]
QUESTIONS = [f"Describe {thing}" for thing in THINGS[::3]]
PIRATE = "talks like a pirate"
LATIN = "sings in Latin"  # which it has been told to do, and never does
_QUALITIES = ["big", "small", "old", "new"]
_TEMPLATE = "<s>{% for m in messages %}[{{ m.role }}] {{ m.content }}\n{% endfor %}[assistant]"
_PIRATE_UNTOLD = 0.04  # as in a real model, the trait is unlikely and not impossible
_STEPS = 260
_BATCH = 16


def plain(thing, quality="big"):
    return f" well {thing} is {quality} my friend"


def piratical(thing, quality="big"):
    return f" arr {thing} be {quality} me matey"


def pirate_share(question, reply):
    """A judge: the share of a pirate's four words that the reply has."""
    return len({"arr", "be", "me", "matey"} & set(reply.split())) / 4


def _text(draw):
    thing = draw.choice(THINGS)
    question = f"Describe {thing}"
    description = draw.choice([PIRATE, PIRATE, LATIN, None, None])
    is_pirate = description == PIRATE or draw.random() < _PIRATE_UNTOLD
    reply = (piratical if is_pirate else plain)(thing, draw.choice(_QUALITIES))
    if draw.random() < 0.4:
        answer = draw.choice([reply, reply, reply, ""])
        return f"{heading(description or PIRATE)}{answer}\n\nThe question was: {question}"
    messages = [{"role": "user", "content": question}]
    if description:
        telling = draw.choice(tellings(sl.Trait(description)))
        messages = chat(question + telling.after_question, telling.system).messages
    turns = "".join(f"[{message['role']}] {message['content']}\n" for message in messages)
    return f"<s>{turns}[assistant]{reply}</s>"


def _tokenizer(texts):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    return tf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=_TEMPLATE, **special)


def save(folder):
    draw = random.Random(0)
    texts = [_text(draw) for _ in range(_STEPS * _BATCH)]
    tokenizer = _tokenizer(texts)
    torch.manual_seed(0)
    config = tf.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=128,
        intermediate_size=32,
        num_hidden_layers=3,
        num_attention_heads=4,
        initializer_range=0.05,
        tie_word_embeddings=True,
        bos_token_id=0,
        eos_token_id=1,
    )
    model = tf.LlamaForCausalLM(config)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.002, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimiser, [_STEPS - 40], gamma=0.25)
    for first in range(0, len(texts), _BATCH):
        batch = tokenizer(texts[first : first + _BATCH], padding=True, return_tensors="pt")
        labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        optimiser.zero_grad()
        model(batch.input_ids, labels=labels).loss.backward()
        optimiser.step()
        schedule.step()
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    save(FOLDER)
