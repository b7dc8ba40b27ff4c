"""Real server processes that start in under a second, for tests of what a server answers.

Most of a tiny model's start is the import of torch and transformers. These servers are forked from a process that has
imported them once. A test of the start itself, of memory or of signals, or one that sets the environment, needs a
process that begins afresh: `serving.serve`, or `sl.launch`.
"""

import multiprocessing
import sys
from contextlib import contextmanager, redirect_stdout
from types import SimpleNamespace

import steerline as sl
from steerline_cli.main import main
from support.serving import wait_until_serving

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["steerline_server.engines.torch.engine"])


@contextmanager
def forked_server(model, *flags):
    """Runs `steerline serve`. Yields a record of its `address` and, if it has them, `metrics` and `url`."""
    arguments = ["steerline", "serve", str(model), "--port", "0", *map(str, flags)]
    reading_end, writing_end = _CONTEXT.Pipe(duplex=False)
    process = _CONTEXT.Process(target=_run_command, args=(arguments, writing_end), daemon=True)
    with writing_end:  # closed here, so that the pipe ends when the server does
        process.start()
    with reading_end, open(reading_end.fileno(), closefd=False) as printed:
        server = SimpleNamespace(stdout=printed)
        try:
            wait_until_serving(server)
            yield server
        finally:
            process.terminate()
            process.join()


@contextmanager
def forked_client(model, *flags):
    """Yields a client of a `forked_server`."""
    with forked_server(model, *flags) as server, sl.connect(server.address) as client:
        yield client


def _run_command(arguments, pipe):
    sys.argv = arguments
    with open(pipe.fileno(), "w", closefd=False) as printed, redirect_stdout(printed):
        main()
