"""Real server processes."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

COMMAND = str(Path(sys.executable).with_name("steerline"))


@contextmanager
def serve(model, *flags, **options):
    """Runs `steerline serve` on a free port, and gives the process with its `address`."""
    command = [COMMAND, "serve", str(model), "--port", "0", *map(str, flags)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            ready = next((line for line in process.stdout if line.startswith("Serving")), None)
            assert ready, "the server did not start"
            process.address = ready.split()[-1]
            yield process
        finally:
            process.terminate()
