"""Time and peak memory of `steerline study analyze` on a made-up run at the size of Qwen2.5-32B.

    python benchmarks/analysis_memory.py [--layers 64] [--hidden 5120]

The run has the paper's 200 pairs for each of seven concepts and 320 vignettes, and takes about 5 GB of temporary disk.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))


def make_run(folder: Path, layers: int, hidden: int) -> None:
    """Writes a study and a finished run of it, in which two factors are planted."""
    from steerline_analysis.study.data import load_study
    from support.planted import World, run_on_disk, write_study

    weights = {"spark": [0.6] * layers, "fuel": [0.8] * layers}
    gains = {factor: [2] * layers for factor in weights}
    world = World(layers=layers, hidden=hidden, signal=30, weights=weights, gains=gains)
    study = load_study(write_study(folder / "study", pairs=200, families=40))
    run_on_disk(world, study, folder / "run")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=64)
    parser.add_argument("--hidden", type=int, default=5120)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        # The run is made in a process of its own, because on Linux a child's peak starts from its parent's.
        maker = multiprocessing.Process(target=make_run, args=(Path(folder), args.layers, args.hidden))
        maker.start()
        maker.join()
        command = [Path(sys.executable).with_name("steerline"), "study", "analyze", Path(folder) / "run"]
        began = time.monotonic()
        analysis = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(analysis.pid, 0)
    if maker.exitcode or status:
        sys.exit("The run could not be made or analysed.")
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    peak = usage.ru_maxrss * bytes_per_unit
    print(f"{args.layers} layers x {args.hidden}: {time.monotonic() - began:.0f} s, peak {peak / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
