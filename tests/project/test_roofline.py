"""The benchmarks' roofline, which must work in either dtype on any CPU."""

import os
import subprocess
import sys
from pathlib import Path

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
MEASURE = "import roofline, torch; assert roofline.best_rate(torch.nn.Linear(16, 32, dtype=torch.bfloat16)) > 0"


def test_the_best_rate_is_measured_in_bfloat16_where_onednn_lacks_it():
    without_bfloat16 = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}  # read once, so it takes a new process
    subprocess.run([sys.executable, "-c", MEASURE], cwd=BENCHMARKS, env=without_bfloat16, check=True)
