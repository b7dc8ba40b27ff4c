"""Fixtures for the tests of the kernels: each dtype, and each width of vector that this CPU can run."""

import platform

import pytest
import torch

from steerline_server.engines.torch.kernels.library import find_kernels

CPU = torch.device("cpu")
COMPILERS = ["cc", "cc -mno-avx512f", "cc -mno-avx"] if platform.machine() == "x86_64" else ["cc"]


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
def dtype(request):
    torch.manual_seed(0)
    with torch.no_grad():
        yield request.param


@pytest.fixture(params=COMPILERS)
def kernels(request, dtype, monkeypatch):
    monkeypatch.setenv("CC", request.param)
    return find_kernels(dtype, CPU)
