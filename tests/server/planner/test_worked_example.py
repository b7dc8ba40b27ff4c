"""Each table of the worked example in docs/architecture.md is what the planner's phases give for that batch."""

from pathlib import Path

import pytest

from steerline_server.engines.cache.batch import CachedBatch
from steerline_server.engines.cache.kv_cache import KVCache
from steerline_server.engines.edits.edit import CaseList
from steerline_server.engines.items import Item
from steerline_server.engines.planner.forest import RowForest
from steerline_server.engines.planner.forks import fork_rows
from steerline_server.engines.planner.liveness import find_liveness
from steerline_server.engines.planner.phases import make_plan
from steerline_server.engines.planner.plan import NOTHING_CACHED
from steerline_server.engines.planner.stages import cut_into_stages
from steerline_server.engines.planner.unsteered import make_unsteered_rows
from steerline_server.engines.planner.uses import find_uses
from steerline_server.engines.readouts.choices import Choices
from steerline_server.engines.torch.shared.layer_rows import embedded_rows, layer_rows
from support.edits import edit

PAGE = Path(__file__).parents[3] / "docs" / "architecture.md"
LAYERS = 3
WORDS = ["I", "feel", "good", "bad", "yes"]
STEERS = {"a": edit(0, "1:"), "b": edit(1, "last")}
CASES = CaseList([(), (STEERS["a"],), (STEERS["b"],)])
PROMPTS = ["I feel good", "I feel bad"]
CHOICES = Choices(((WORDS.index("yes"),),))
ITEMS = [Item(tuple(map(WORDS.index, prompt.split())), CASES, (CHOICES,)) for prompt in PROMPTS]

STAGED = cut_into_stages(ITEMS, [NOTHING_CACHED] * 2)
UNSTEERED = make_unsteered_rows(STAGED.items)
FORKED = fork_rows(STAGED.items, UNSTEERED)
USES = find_uses(STAGED.items, FORKED, LAYERS)
LIVENESS = find_liveness(USES, RowForest(USES.draft.parent))
PLAN = make_plan(ITEMS, [NOTHING_CACHED] * 2, LAYERS)


def table(lines):
    """Draws a line for each name, with its values in columns. "None" of any kind, which is -1, is drawn as a dash."""
    drawn = []
    for name, values in lines.items():
        texts = ["-" if value == -1 else str(value) for value in values]
        drawn.append(f"{name:<13}" + "".join(f"{text:>6}" for text in texts))
    return "\n".join(line.rstrip() for line in drawn)


def words(tokens):
    return [WORDS[token] for token in tokens]


def steer_names(steerings, entries):
    names = {steer: name for name, steer in STEERS.items()}
    return ["".join(names[steer] for steer in steerings[entry]) or "-" for entry in entries]


def stages():
    layout = STAGED.items[0].layout
    assert STAGED.items[1].layout is layout
    steered = layout.stages[1:]
    runs = [run for stage in steered for run in stage.runs]
    return table(
        {
            "stage": range(1, len(layout.stages)),
            "fork_layer": [stage.fork_layer for stage in steered],
            "last tokens": [run.length for run in runs],
            "steering": steer_names(STAGED.steerings, [run.steering for run in runs]),
        }
    )


def unsteered_rows():
    draft = UNSTEERED.draft
    return table({"draft row": range(draft.row_count), "token": words(draft.token), "parent": draft.parent})


def forks():
    draft = FORKED.draft
    return table(
        {
            "draft row": range(draft.row_count),
            "token": words(draft.token),
            "parent": draft.parent,
            "source": draft.source,
            "fork_layer": draft.fork_layer,
            "steering": steer_names(STAGED.steerings, draft.steering),
        }
    )


def uses():
    assert set(USES.outputs.layers) == {LAYERS - 1}
    rows = USES.outputs.rows.reshape(len(PROMPTS), len(CASES))
    return table({"case": ["base", *STEERS]} | dict(zip(PROMPTS, rows, strict=True)))


def liveness():
    rows = range(USES.draft.row_count)
    return table({"draft row": rows, "last_output": LIVENESS.last_output, "last_kv": LIVENESS.last_kv})


def numbered():
    plan = PLAN
    return table(
        {
            "row": range(plan.row_count),
            "token": words(plan.token),
            "steering": steer_names(plan.steerings, plan.steering),
            "parent": plan.parent,
            "subtree_end": plan.subtree_end,
            "source": plan.source,
        }
    )


def forest(row=0, indent="", branch=""):
    [steer] = steer_names(PLAN.steerings, [PLAN.steering[row]])
    label = f"{row} {WORDS[PLAN.token[row]]}" if steer == "-" else f"{row} {WORDS[PLAN.token[row]]} ({steer})"
    lines = [indent + branch + label]
    indent_below = {"": "", "├─ ": "│  ", "└─ ": "   "}
    indent += indent_below[branch]
    children = [child for child in range(PLAN.row_count) if PLAN.parent[child] == row]
    for child in children:
        lines.append(forest(child, indent, "└─ " if child == children[-1] else "├─ "))
    return "\n".join(lines)


def test_the_manual_counts_the_passes():
    passes = sum(rows_by_layer().count(mark) for mark in ("█", "kv"))
    assert f"That is {passes} passes" in PAGE.read_text()


def rows_by_layer(plan=PLAN):
    lines = {"row": range(plan.row_count), "token": words(plan.token)}
    lines["steering"] = steer_names(plan.steerings, plan.steering)
    present = embedded_rows(plan)
    for layer in range(LAYERS):
        rows = layer_rows(plan, layer, present)
        lines[f"layer {layer}"] = [mark(rows, row) for row in range(plan.row_count)]
        present = rows.leaving
    return table(lines)


def mark(rows, row):
    if rows.attending.is_member[row]:
        return "█"
    if rows.running.is_member[row]:
        return "kv"
    return "fork" if rows.leaving.is_member[row] else ""


def second_batch():
    """Plans the first prompt under `b` alone, with what the batch has left in the pool."""
    cache = KVCache(capacity=100, most_idle=100)
    for items in (ITEMS, [Item(ITEMS[0].tokens, CaseList([CASES[2]]), (CHOICES,))]):
        batch = CachedBatch(cache, items, LAYERS, state_slots=1)
        plan = make_plan(items, batch.look_up(), LAYERS)
        batch.reserve(plan)
        batch.publish()
        batch.commit()
        batch.close()
    assert [len(slots) for slots in plan.prefixes] == [2]
    return rows_by_layer(plan)


PICTURES = [stages, unsteered_rows, forks, uses, liveness, numbered, forest, rows_by_layer, second_batch]


@pytest.mark.parametrize("draw", PICTURES)
def test_the_manual_shows_what_the_phase_gives(draw):
    assert f"```text\n{draw()}\n```" in PAGE.read_text(), draw()
