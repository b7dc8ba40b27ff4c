"""Checks a device against the reference and measures it, without downloads. Goes on after a failure; writes one report.

On a CPU it is a small rehearsal: without our CPU kernels, the engine runs the code that a GPU gets.
"""

import argparse
import os
import platform
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
import transformers

ROOT = Path(__file__).parents[1]
_TESTS = [
    "server/test_engine.py::TestTinyModels",
    "server/test_families.py",
    "server/test_sites.py",
    "server/test_patch.py",
    "server/test_experiments.py",
    "server/test_half_precision.py",
    "server/test_gradients.py",
    "server/test_qkv.py",
    "server/test_attention_weights.py",
    "server/test_attribution.py",
    "server/test_attribution_calls.py",
    "server/test_generate.py",
    "server/test_plain_sequences.py",
    "server/test_adapters.py",
    "server/test_no_read_back.py",
    "server/cache",
    "conformance/test_train.py",
    "client/test_noise.py",
    "client/test_sampling.py",
    "client/test_sae_fit.py",
    "client/test_feature_monitors_and_grids.py",
]
_REHEARSED = "gemma2 and (its_peculiarity or two_sums or a_sweep_equals or seeded)"
_WORKLOADS = ["last-token-sweep", "kl-sweep", "all-position-sweep", "last-token-dump", "every-token-dump", "64-steers"]
_MOST_TEST_PROCESSES = 16
_STEP_SECONDS = 900
_REPORTED_CHARACTERS = 20_000  # of a step's output, from its end


def steps(device, out):
    """Returns each step's command, by its title."""
    pytest = ["env", "OMP_NUM_THREADS=1", sys.executable, "-m", "pytest", "-q", "--tb=short", "--show-capture=no"]
    in_parallel = ["--numprocesses", str(min(os.cpu_count(), _MOST_TEST_PROCESSES)), "--dist", "worksteal"]
    tests = [*pytest, *(f"tests/{name}" for name in _TESTS)]
    bench = [sys.executable, "benchmarks/run.py", "--device", device, "--rounds", "1", "--out", out]
    bench += ["--only", *_WORKLOADS]
    if device == "cpu":
        tests += ["-k", _REHEARSED]
        bench += ["--model", "random-small", "--scale", "0.1", "--dtype", "float32"]
    else:
        tests += in_parallel
        bench += ["--model", "random-llama-8b", "--scale", "16"]
    attention = [sys.executable, "benchmarks/attention_kernels.py", "--device", device]
    commands = {"Against the reference": tests, "Attention's speed": attention, "Speed": bench}
    if device == "cpu":  # where `make test-triton` has those tests
        return commands
    return {"The Triton kernel": [*pytest, *in_parallel, "tests/gpu/test_triton_attention.py"], **commands}


def run(command, environment):
    """Returns whether a command passed, and what it printed. One that hangs is ended, with all that it started."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    with subprocess.Popen(command, cwd=ROOT, env=environment, **options) as process:
        try:
            printed, _ = process.communicate(timeout=_STEP_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            printed, _ = process.communicate()
            printed += f"\nEnded after {_STEP_SECONDS} s."
        except KeyboardInterrupt:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    return process.returncode == 0, printed


def describe_device(device):
    if device == "cpu":
        return torch.cpu.get_capabilities()["cpu_name"]
    if not torch.cuda.is_available():
        raise SystemExit(f"torch {torch.__version__} finds no CUDA device; DEVICE=cpu rehearses the check without one")
    _free, total = torch.cuda.mem_get_info()
    return f"{torch.cuda.get_device_name()}, {total / 2**30:.0f} GiB"


def step_section(title, passed, seconds, printed):
    """Returns a step's part of the report, without this machine's paths."""
    outcome = "passed" if passed else "FAILED"
    printed = printed.replace(str(ROOT), ".").replace(str(Path.home()), "~")
    ending = printed[-_REPORTED_CHARACTERS:].strip()
    return f"## {title}: {outcome}, in {seconds:.0f} s\n\n```\n{ending}\n```"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--out", type=Path, default=Path("build/gpu-check"))
    args = parser.parse_args()
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    if args.device == "cpu":  # otherwise the tests and their servers take the GPU by default
        environment |= {"CUDA_VISIBLE_DEVICES": "", "CC": "no-compiler"}

    versions = f"Python {platform.python_version()}, torch {torch.__version__}, transformers {transformers.__version__}"
    sections = [f"# Steerline on {describe_device(args.device)}", f"{versions}, {os.cpu_count()} cores."]
    failed = []
    report = args.out / "report.md"
    args.out.mkdir(parents=True, exist_ok=True)
    for title, command in steps(args.device, args.out.resolve()).items():
        print(f"{title}...", flush=True)
        began = time.monotonic()
        passed, printed = run(command, environment)
        if not passed:
            failed.append(title)
        sections.append(step_section(title, passed, time.monotonic() - began, printed))
        report.write_text("\n\n".join(sections) + "\n")
    print(report.read_text(), f"Wrote {report}", sep="\n")
    if failed:
        raise SystemExit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
