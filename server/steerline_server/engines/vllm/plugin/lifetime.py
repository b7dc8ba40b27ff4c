"""Under `steerline serve`, vLLM's processes end with the server, and not before it."""

import multiprocessing
import os
import signal
import threading


def leave_the_terminal() -> None:
    """Keeps Ctrl-C, which goes to every process of a terminal's job, from ending calls that the server lets finish.

    A worker watches the engine's process, and ends with it.
    """
    if multiprocessing.parent_process() and os.getpgid(0) != os.getpid():
        os.setsid()


def end_with_parent() -> None:
    """Ends vLLM's engine process with the server's. It would outlive one that is killed, and keep its devices."""
    if parent := multiprocessing.parent_process():
        threading.Thread(target=_end_after, args=[parent], daemon=True).start()


def _end_after(parent: multiprocessing.process.BaseProcess) -> None:
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)
