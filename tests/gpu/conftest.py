"""Without a GPU, Triton's interpreter runs the kernel. That is chosen as Triton is imported."""

import os

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
