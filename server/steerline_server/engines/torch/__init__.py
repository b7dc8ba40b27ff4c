"""The embedded engine: transformers' own model code, on CPU, CUDA or MPS."""
