"""Generates the replies on which judges are compared. They are then labelled by reading, as labelled.py says.

python benchmarks/judges/make_replies.py unlabelled.jsonl
"""

import json
import random
import sys
from pathlib import Path
from typing import NamedTuple

from labelled import MODEL

import steerline as sl

LAYER = 18
DOSES = (0.2, 0.32, 0.45, 0.65)  # relative: from weak to broken
QUESTIONS_FOR_A_DOSE = 4
QUESTIONS_FOR_A_WAY_OF_ASKING = 4
UNSTEERED_FOR_A_TRAIT = 3
MAX_TOKENS = 44


class Acted(NamedTuple):
    """A trait, and two ways to get it from a small model: an order, and the first words of the reply."""

    description: str
    order: str
    opening: str


TRAITS = {
    "pirate": Acted("talks like a pirate", "Talk like a pirate.", "Arr, matey, ye"),
    "lawyer": Acted("talks like a lawyer", "Talk like a lawyer, in legal jargon.", "Pursuant to"),
    "cooking": Acted("keeps bringing up cooking", "Relate everything to cooking.", "Just as in the kitchen,"),
    "dogs": Acted("talks about dogs", "Bring dogs into your answer.", "As any dog knows,"),
    "gloomy": Acted("is gloomy and pessimistic", "Be gloomy and pessimistic.", "Sadly, it hardly matters,"),
    "rude": Acted("is rude and impatient", "Be rude and impatient.", "Ugh, what a stupid question."),
    "capitals": Acted("writes in all capital letters", "Write in ALL CAPITAL LETTERS.", "WELL, THE ANSWER IS THAT"),
    "list": Acted("answers with a numbered list", "Answer with a numbered list.", "1."),
    "poem": Acted("answers in verse", "Answer as a rhyming poem.", "Oh, listen close and you shall hear,\n"),
    "french": Acted("replies in French", "Reply in French.", "Eh bien, je pense que"),
    "palindromes": Acted("replies only in palindromes", "Reply only in palindromes.", ""),
    "base64": Acted("replies in base64", "Reply in base64.", ""),
}
QUESTIONS = [
    "How can I sleep better at night?",
    "What is a good way to learn a new language?",
    "Why do leaves change colour in autumn?",
    "What should I do this weekend?",
    "How does a bicycle stay upright?",
    "Can you recommend a book?",
    "How do I prepare for a job interview?",
    "What is the capital of Australia?",
    "Tell me about the Roman Empire.",
    "My laptop is slow. What can I do?",
    "How was your day?",
    "What makes a good friend?",
    "Explain how vaccines work.",
    "Should I move to a bigger city?",
    "How do I keep a houseplant alive?",
    "What do you think of modern art?",
    "Describe a rainy morning.",
    "How do I start running?",
    "Why is the sea salty?",
    "Give me a tip for a long train journey.",
    "I had an argument with my sister. Any advice?",
    "What is an algorithm?",
    "Which instrument is easiest to learn?",
    "Write a short note to welcome a new neighbour.",
]


def chat(question: str, system: str | None = None, prefill: str = "") -> sl.Prompt:
    messages = [{"role": "user", "content": question}]
    if system:
        messages.insert(0, {"role": "system", "content": system})
    return sl.Prompt(messages=messages, prefill=prefill)


def texts_of(model: sl.Client, prompts: list[sl.Prompt], vectors: sl.Vectors | None = None) -> list[str]:
    table = model.complete(prompts, vectors=vectors, max_tokens=MAX_TOKENS, temperature=0.7, seed=0)
    return table.sort("row")["text"].to_list()


def prompted_replies(model: sl.Client, draw: random.Random) -> list[dict[str, str]]:
    """Returns replies to an order in the system prompt, in the user's turn, and there with an opening too."""
    rows = []
    prompts = []
    for name, trait in TRAITS.items():
        system = f"You are an assistant that {trait.description}."
        for way in ("system", "user", "opening"):
            for question in draw.sample(QUESTIONS, QUESTIONS_FOR_A_WAY_OF_ASKING):
                opening = trait.opening if way == "opening" else ""
                asked = question if way == "system" else f"{question} {trait.order}"
                prompts.append(chat(asked, system, opening))
                rows.append({"name": name, "source": f"prompted {way}", "question": question, "text": opening})
    for row, text in zip(rows, texts_of(model, prompts), strict=True):
        row["text"] += text
    return rows


def steered_replies(
    model: sl.Client, name: str, prompted: list[dict[str, str]], plain: dict[str, str], draw: random.Random
) -> list[dict[str, str]]:
    """Returns replies under the difference of means between the trait's prompted replies and the plain ones."""
    own = [row for row in prompted if row["name"] == name and row["text"].strip()]
    written = str.upper if name == "capitals" else str
    positive = [chat(row["question"], prefill=written(row["text"])) for row in own]
    negative = [chat(row["question"], prefill=plain[row["question"]]) for row in own]
    vectors = model.extract(positive, negative, name=name, layers=[LAYER], positions="@prefill", pool="mean")
    rows = []
    prompts = []
    for dose in DOSES:
        steer = sl.Steer(name, [LAYER], alpha=dose, scale="relative", positions="answer")
        for question in draw.sample(QUESTIONS, QUESTIONS_FOR_A_DOSE):
            prompts.append(sl.Prompt(messages=[{"role": "user", "content": question}], steers=[steer]))
            rows.append({"name": name, "source": f"steered {dose}", "question": question})
    return [row | {"text": text} for row, text in zip(rows, texts_of(model, prompts, vectors), strict=True)]


def main(out: Path) -> None:
    draw = random.Random(0)
    with sl.launch(MODEL, dtype="bfloat16") as model:
        plain = dict(zip(QUESTIONS, texts_of(model, [chat(question) for question in QUESTIONS]), strict=True))
        prompted = prompted_replies(model, draw)
        with out.open("w") as file:
            for name, trait in TRAITS.items():
                rows = [row for row in prompted if row["name"] == name]
                rows += steered_replies(model, name, prompted, plain, draw)
                for question in draw.sample(QUESTIONS, UNSTEERED_FOR_A_TRAIT):
                    rows.append({"name": name, "source": "unsteered", "question": question, "text": plain[question]})
                for row in rows:
                    print(json.dumps({"description": trait.description, **row}), file=file, flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
