"""The short way to add a vector, beside the general one, and the way back to half precision."""

import pytest
import torch

from steerline_server.engines.edits.arithmetic import TERMS, add, rounded, steer

# Columns of the edits' terms, as `effect_tables` lays them out.
CONSTANT = 0
PER_NORM = 1
GATE_BAR = -1


def test_an_addition_has_the_same_bits_whatever_edits_are_applied_with_it():
    torch.manual_seed(0)
    states = torch.randn(40, 67) * 30
    directions = torch.randn(40, 2, 67)
    terms = torch.zeros(40, TERMS)
    terms[:20, CONSTANT] = torch.randn(20)
    terms[20:, PER_NORM] = torch.randn(20)
    terms[:, GATE_BAR] = -1  # every gate is open
    terms[3, CONSTANT] = 1e30  # the state is finite, and its norm is not

    short = add(states, directions, terms)
    general, _ = steer(states, directions, terms)
    torch.testing.assert_close(short, general, rtol=0, atol=0, equal_nan=True)
    assert short.isnan().any(1).nonzero().tolist() == [[3]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_keeps_a_small_edit_over_a_row_and_leaves_other_values_alone(dtype):
    torch.manual_seed(0)
    magnitudes = (torch.rand(8, 4096) * 0.8 + 1.1).to(dtype).float()  # between 1 and 2, and exact in the dtype
    states = magnitudes * torch.randn(8, 4096).sign()
    step = torch.finfo(dtype).eps  # from each of these to the next number
    edit = torch.randn(4096).sign() * step / 10
    assert ((states + edit).to(dtype) == states).all()  # rounding to the nearest loses it

    change = rounded(states + edit, dtype).float() - states
    assert change.abs().max() <= step
    share_kept = change @ edit / (edit @ edit)
    torch.testing.assert_close(share_kept, torch.ones(8), atol=0.15, rtol=0)

    states[0, :4] = torch.tensor([torch.nan, torch.inf, -torch.inf, 0])
    torch.testing.assert_close(rounded(states, dtype).float(), states, rtol=0, atol=0, equal_nan=True)
