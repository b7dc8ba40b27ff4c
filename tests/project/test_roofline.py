"""The benchmarks' roofline, which must work in either dtype on any CPU."""

import pytest
import torch

import roofline


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_best_rate_is_measured_even_in_a_dtype_that_onednn_lacks(dtype):
    assert roofline.best_rate(torch.nn.Linear(16, 32, dtype=dtype)) > 0
