"""The short way to add a vector, beside the general one, and the way back to half precision."""

import pytest
import torch

from steerline_server.engines.edits.arithmetic import TERMS, add, rounded, steer


def test_an_addition_has_the_same_bits_whatever_edits_share_its_turn():
    torch.manual_seed(0)
    states, directions, terms = torch.randn(40, 67) * 30, torch.randn(40, 2, 67), torch.zeros(40, TERMS)
    terms[:20, 0], terms[20:, 1], terms[:, -1] = torch.randn(20), torch.randn(20), -1
    terms[3, 0] = 1e30  # the state is finite, and its norm is not
    short = add(states, directions, terms)
    torch.testing.assert_close(short, steer(states, directions, terms)[0], rtol=0, atol=0, equal_nan=True)
    assert short.isnan().any(1).nonzero().tolist() == [[3]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_keeps_a_small_edit_over_a_row_and_leaves_other_values_alone(dtype):
    torch.manual_seed(0)
    states = (torch.rand(8, 4096) * 0.8 + 1.1).to(dtype).float() * torch.randn(8, 4096).sign()
    step = torch.finfo(dtype).eps  # from each of these to the next number
    edit = torch.randn(4096).sign() * step / 10
    assert ((states + edit).to(dtype) == states).all()  # to the nearest
    change = rounded(states + edit, dtype).float() - states
    assert change.abs().max() <= step
    torch.testing.assert_close(change @ edit / (edit @ edit), torch.ones(8), atol=0.15, rtol=0)
    states[0, :4] = torch.tensor([torch.nan, torch.inf, -torch.inf, 0])
    torch.testing.assert_close(rounded(states, dtype).float(), states, rtol=0, atol=0, equal_nan=True)
