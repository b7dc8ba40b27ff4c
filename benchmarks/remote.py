"""A contender that needs an environment of its own, in a process that answers pickled calls."""

import importlib
import os
import pickle
import subprocess
import sys
from functools import partial


def importing_from(source):
    """Returns the environment variables under which Python imports Steerline from a folder with its source."""
    packages = ("data", "client", "server", "analysis")
    return {"PYTHONPATH": os.pathsep.join(str(source.resolve() / package) for package in packages)}


class Remote:
    """Has the methods of the class `name`, given as `module.Class`, made with `args`."""

    def __init__(self, python, environment, name, *args):
        self._process = subprocess.Popen(
            [python, __file__, name], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | environment
        )
        self._call(*args)

    def __getattr__(self, name):
        return partial(self._call, name)

    def close(self):
        self._process.communicate()

    def _call(self, *call):
        pickle.dump(call, self._process.stdin)
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)


if __name__ == "__main__":
    calls, answers = sys.stdin.buffer, os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # vLLM prints
    module, name = sys.argv[1].split(".")
    contender = getattr(importlib.import_module(module), name)(*pickle.load(calls))
    answers.write(pickle.dumps(None))
    while calls.peek():
        method, *args = pickle.load(calls)
        answers.write(pickle.dumps(getattr(contender, method)(*args)))
