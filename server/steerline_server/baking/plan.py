"""What becomes of each of a checkpoint's tensors, decided from their names and shapes alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from steerline_data.errors import SteerlineError
from steerline_data.fixed_edits import FixedEdit
from steerline_server.baking.layout import Layout, StoredModule
from steerline_server.baking.stored_tensors import Stored
from steerline_server.baking.writers import EMBEDDINGS, WriterEdits, edits_by_writer


class EditedModule(NamedTuple):
    names: StoredModule
    edits: WriterEdits


@dataclass
class Plan:
    tensors: dict[str, Stored]  # all that are written. One that is new, and neither edited nor a copy, is zeros.
    edited: dict[str, EditedModule] = field(default_factory=dict)  # by the name of each tensor that changes
    copies: dict[str, str] = field(default_factory=dict)  # for a new tensor, the name of the one that it copies
    config_changes: dict[str, bool] = field(default_factory=dict)


def make_plan(edits: Sequence[FixedEdit], layout: Layout, tensors: Mapping[str, Stored]) -> Plan:
    """Returns the plan, or refuses edits that the architecture cannot express."""
    plan = Plan(dict(tensors))
    by_writer = edits_by_writer(edits)
    for writer, writer_edits in by_writer.items():
        if writer != EMBEDDINGS and writer_edits.of_output and layout.norms_the_writers:
            raise SteerlineError(
                f"a {layout.model_type} model norms what its blocks write, which would undo a bias or a projection; "
                "only edits of its heads and neurons can be baked, and an addition can be exported"
            )
        for module in layout.modules(writer):
            if writer_edits.adds and module.bias not in plan.tensors:
                setting = layout.bias_setting(writer)
                plan.config_changes[setting] = True
                plan.tensors |= layout.biases_under(setting)
            for name in _changed_tensors(module, writer_edits):
                if name in plan.tensors:
                    plan.edited[name] = EditedModule(module, writer_edits)

    if EMBEDDINGS in by_writer and (head := layout.tied_head()):
        plan.config_changes["tie_word_embeddings"] = False
        plan.tensors[head.name] = tensors[head.embeddings]
        plan.copies[head.name] = head.embeddings
    return plan


def _changed_tensors(module: StoredModule, edits: WriterEdits) -> list[str]:
    changed = []
    if not edits.only_adds:
        changed.append(module.weight)
    if edits.adds or edits.of_output:
        changed.append(module.bias)
    return changed
