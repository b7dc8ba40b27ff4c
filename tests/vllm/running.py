"""How the tests run real vLLM on a CPU."""

import json
import os
import signal
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

import steerline as sl
from support.serving import serve
from vllm_environment import LOCAL

ENVIRONMENT = LOCAL | {
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",  # even in eager mode, the sampler would compile a kernel
}
COMPILED = {"TORCHDYNAMO_DISABLE": "0"}
V2 = {
    "VLLM_USE_V2_MODEL_RUNNER": "1",
    "TRITON_INTERPRET": "1",
    "PYTHONPATH": str(Path(__file__).with_name("interpreted_triton")),
}
AS_IN_GRAPHS = "--worker-cls=graph_steps.Worker"
BLOCK = 32
# Prompts of a few dozen tokens span cache blocks and steps. The cache holds one longest prompt and little more, and the
# table of effects only two fully steered requests, so that batches are preempted and effects evicted all the time.
CRAMPED = {
    "block_size": BLOCK,
    "max_num_batched_tokens": 56,
    "max_num_seqs": 16,
    "max_model_len": 768,
    "num_gpu_blocks_override": 30,
}
MAX_EFFECTS = 32
MAX_READ = 40  # tokens, so that a capture shortens the steps


def flags(options):
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]


@contextmanager
def service(model, *vllm_flags, server_flags=(), environment=None, ending=signal.SIGTERM):
    """Yields a client of a cramped `steerline serve --engine vllm`, and checks that vLLM's processes end with it."""
    plugin = json.dumps({"steerline": {"max_effects": MAX_EFFECTS, "max_read_tokens": MAX_READ}})
    options = [*server_flags, "--engine", "vllm", "--", *flags(CRAMPED), f"--additional-config={plugin}", *vllm_flags]
    variables = os.environ | (environment or {})
    if AS_IN_GRAPHS in vllm_flags:
        variables["PYTHONPATH"] = str(Path(__file__).parent)
    with serve(model, *options, env=variables) as process:
        family = psutil.Process(process.pid).children(recursive=True)
        with sl.connect(process.address, retry_seconds=0) as client:
            client.server = process
            yield client
        process.send_signal(ending)
        process.wait(60)
    deadline = time.monotonic() + 30
    while any(map(is_alive, family)) and time.monotonic() < deadline:
        time.sleep(0.2)
    left = [member for member in family if is_alive(member)]
    for member in left:
        member.kill()
    assert family
    assert not left


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
