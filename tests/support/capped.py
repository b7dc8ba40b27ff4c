"""Runs the command under caps on memory and processor time, for files that might take all of either."""

import json
import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path


def run_capped(folder, commands, *, imports, more_bytes, seconds):
    """Returns what each command printed to stderr, by its name in `commands`. They run in `folder`.

    One process imports `imports` and forks for each command, so that a command that hits a cap spoils no other.
    Each may take `more_bytes` beyond what that process has, and `seconds` of processor time.
    """
    settings = {"commands": commands, "imports": imports, "more_bytes": more_bytes, "seconds": seconds}
    # -P keeps this folder off the import path, where its modules would hide packages of the same names.
    subprocess.run([sys.executable, "-P", __file__, json.dumps(settings)], cwd=folder, check=True, timeout=300)
    return {name: (folder / f"{name}.stderr").read_text() for name in commands}


def fork_for_each(commands, imports, more_bytes, seconds):
    import resource  # which Windows lacks

    import psutil

    from steerline_cli.main import main

    for module in imports:
        import_module(module)
    for name, arguments in commands.items():
        is_parent = os.fork() != 0
        if is_parent:
            os.wait()
            continue
        most_bytes = psutil.Process().memory_info().data + more_bytes
        resource.setrlimit(resource.RLIMIT_DATA, (most_bytes, most_bytes))
        resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
        with Path(f"{name}.stderr").open("w") as log:
            os.dup2(log.fileno(), sys.stderr.fileno())
        sys.argv[1:] = arguments
        try:
            main()
        except BaseException as error:
            print(error if isinstance(error, SystemExit) else repr(error), file=sys.stderr, flush=True)
        os._exit(0)  # a full exit takes a second, with torch imported


if __name__ == "__main__":
    fork_for_each(**json.loads(sys.argv[1]))
