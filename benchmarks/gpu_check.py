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
    "test_engine.py::TestTinyModels",
    "test_families.py",
    "test_sites.py",
    "test_patch.py",
    "test_experiments.py",
    "test_no_read_back.py",
    "cache/test_sliding_windows.py",
]
_REHEARSED = "gemma2 and (its_peculiarity or two_sums or a_sweep_equals or seeded)"
_WORKLOADS = ["last-token-sweep", "kl-sweep", "all-position-sweep", "last-token-dump", "every-token-dump", "64-steers"]
_STEP_SECONDS = 900
_REPORTED_CHARACTERS = 20_000  # of a step's output, from its end


def steps(device, out):
    tests = [sys.executable, "-m", "pytest", "-q", "--tb=short", *(f"tests/server/{name}" for name in _TESTS)]
    bench = [sys.executable, "benchmarks/run.py", "--device", device, "--rounds", "1", "--out", out, "--only"]
    bench += _WORKLOADS
    if device == "cpu":
        return {
            "Against the reference": [*tests, "-k", _REHEARSED],
            "Speed": [*bench, "--model", "random-small", "--scale", "0.1", "--dtype", "float32"],
        }
    return {
        "Against the reference": [*tests, "--numprocesses", str(min(os.cpu_count(), 8)), "--dist", "worksteal"],
        "Speed": [*bench, "--model", "random-llama-8b", "--scale", "16"],
    }


def run(command, environment):
    """Whether it passed, and what it printed. One that hangs is ended, with the servers that it started."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    with subprocess.Popen(command, cwd=ROOT, env=environment, **options) as process:
        try:
            printed = process.communicate(timeout=_STEP_SECONDS)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            printed = f"{process.communicate()[0]}\nEnded after {_STEP_SECONDS} s."
        except KeyboardInterrupt:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    return process.returncode == 0, printed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--out", type=Path, default=Path("build/gpu-check"))
    args = parser.parse_args()
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    if args.device == "cpu":
        name = torch.cpu.get_capabilities()["cpu_name"]
        environment |= {"CUDA_VISIBLE_DEVICES": "", "CC": "no-compiler"}
    elif torch.cuda.is_available():  # the tests and their servers then take it by default
        name = f"{torch.cuda.get_device_name()}, {torch.cuda.mem_get_info()[1] / 2**30:.0f} GiB"
    else:
        raise SystemExit(f"torch {torch.__version__} finds no CUDA device; DEVICE=cpu rehearses the check without one")

    versions = f"Python {platform.python_version()}, torch {torch.__version__}, transformers {transformers.__version__}"
    sections, failed, report = (
        [f"# Steerline on {name}", f"{versions}, {os.cpu_count()} cores."],
        [],
        args.out / "report.md",
    )
    args.out.mkdir(parents=True, exist_ok=True)
    for title, command in steps(args.device, args.out.resolve()).items():
        print(f"{title}...", flush=True)
        began = time.monotonic()
        passed, printed = run(command, environment)
        failed += [] if passed else [title]
        printed = printed.replace(str(ROOT), ".").replace(str(Path.home()), "~")[-_REPORTED_CHARACTERS:]
        sections.append(f"## {title}: {'passed' if passed else 'FAILED'}, in {time.monotonic() - began:.0f} s")
        sections.append(f"```\n{printed.strip()}\n```")
        report.write_text("\n\n".join(sections) + "\n")
    print(report.read_text(), f"Wrote {report}", sep="\n")
    raise SystemExit(f"Failed: {', '.join(failed)}" if failed else None)


if __name__ == "__main__":
    main()
