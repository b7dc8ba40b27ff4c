"""Steering inside stock vLLM: a plugin, and the engine that serves gRPC through it. docs/vllm.md maps the modules."""
