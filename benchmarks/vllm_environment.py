"""The environment in which the benchmarks and the tests run vLLM on a CPU."""

from importlib.metadata import version
from pathlib import Path

# Without these, vLLM probes an outside address to learn its own, and reports usage.
LOOPBACK = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
}
LOCAL = LOOPBACK | {
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # vLLM's engine and its lone worker get no processes of their own
}
BENCHMARK = LOCAL | {"VLLM_WORKER_MULTIPROC_METHOD": "spawn", "VLLM_LOGGING_LEVEL": "ERROR"}


def for_the_command(folder: Path) -> dict[str, str]:
    """Returns what `vllm serve` needs: it looks up a distribution named vllm, and the CPU build's is vllm-cpu."""
    alias = folder / "vllm.dist-info"
    alias.mkdir()
    (alias / "METADATA").write_text(f"Name: vllm\nVersion: {version('vllm-cpu')}+cpu\n")
    return {"PYTHONPATH": str(folder)}
