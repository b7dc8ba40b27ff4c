"""Ctrl-C in a process that has used polars, whose handler of that signal has the system resume any wait."""

import subprocess
import sys

PROGRAM = """
import asyncio, signal, threading
import polars as pl
from steerline.client import wait

async def work():
    await asyncio.sleep(0.2)  # until the main thread waits
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    await asyncio.sleep(20)
    print("ran to its end")

pl.DataFrame({"a": [1]}).sum()
try:
    wait(work())
except KeyboardInterrupt:
    print("interrupted")
"""


def test_ctrl_c_cancels_a_call_after_polars_has_been_used():
    printed = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=True).stdout
    assert printed == "interrupted\n"
