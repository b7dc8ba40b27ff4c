"""The edges that carry the indirect object in GPT-2, found on some sentences and measured on others."""

import csv
from pathlib import Path

import steerline as sl


def read_pairs(name):
    """Returns the prompts and their sources. A prompt repeats the name that is its source's answer."""
    with Path(__file__).with_name(name).open() as file:
        rows = list(csv.DictReader(file))
    prompts = [sl.Prompt(row["text"], choices=[row["answer"], row["subject"]]) for row in rows]
    return prompts, [row["source"] for row in rows]


with sl.launch("openai-community/gpt2") as model:
    found = model.circuit(*read_pairs("indirect_objects.csv"))
    held_out = model.circuit(*read_pairs("indirect_objects_held_out.csv"), edges=found)

print(found.edges.head(10))
print("On the pairs that chose the edges:", found.faithfulness)
print("On other names and sentences:", held_out.faithfulness)
held_out.plot("indirect_object_circuit.png")
