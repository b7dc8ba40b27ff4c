"""The plain path, for any causal model: its own forward pass, with hooks."""
