"""Folding edits into a writer that gives `weight @ x + bias`."""

from typing import NamedTuple

import torch

from steerline_data.fixed_edits import Addition, FixedEdit, Projection
from steerline_server.baking.writers import WriterEdits


class Affine(NamedTuple):
    weight: torch.Tensor  # [hidden, inputs], in float32
    bias: torch.Tensor  # [hidden]


def fold(edits: WriterEdits, writer: Affine, multiplier: float) -> None:
    """Changes the writer in place. Its block scales its output by `multiplier`, as it adds that to the stream."""
    for edit in reversed(edits.of_input):  # the last to act is the nearest to the weight
        _fold_before(edit, writer)
    for edit in edits.of_output:
        _fold_after(edit, writer, multiplier)


def _fold_before(edit: FixedEdit, writer: Affine) -> None:
    """Makes the writer give what it gave for the edited `x`."""
    weight, bias = writer
    if isinstance(edit, Addition):
        bias += weight @ torch.tensor(edit.row)
    elif isinstance(edit, Projection):
        basis = torch.tensor(edit.basis)  # [rank, inputs]
        weight.addmm_(weight @ basis.T, basis, alpha=-edit.alpha)
    else:
        weight[:, edit.columns] = 0


def _fold_after(edit: FixedEdit, writer: Affine, multiplier: float) -> None:
    """Makes the writer give its output, edited."""
    weight, bias = writer
    if isinstance(edit, Addition):
        bias += torch.tensor(edit.row) / multiplier
    elif isinstance(edit, Projection):
        basis = torch.tensor(edit.basis)  # [rank, hidden]
        weight.addmm_(basis.T, basis @ weight, alpha=-edit.alpha)
        bias -= edit.alpha * (basis @ bias) @ basis
    else:
        weight[edit.columns] = 0
        bias[edit.columns] = 0
