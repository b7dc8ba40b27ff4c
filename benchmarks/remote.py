"""A contender that needs an environment of its own, in a process that answers pickled calls."""

import importlib
import os
import pickle
import subprocess
import sys
from functools import partial


def importing_from(folder):
    """Returns the environment variables under which Python imports Steerline from a folder with its code."""
    packages = ("data", "client", "server", "analysis")
    return {"PYTHONPATH": os.pathsep.join(str(folder.resolve() / package) for package in packages)}


class Remote:
    """Stands in for an instance of `class_path`, given as `module.Class`, that another process makes with `args`.

    Its methods take positional arguments only.
    """

    def __init__(self, python, environment, class_path, *args):
        command = [python, __file__, class_path]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | environment
        )
        self._exchange(args)

    def __getattr__(self, method):
        return partial(self._call, method)

    def close(self):
        self._process.communicate()

    def _call(self, method, *args):
        return self._exchange((method, args))

    def _exchange(self, message):
        pickle.dump(message, self._process.stdin)
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)


def answer_calls(class_path):
    """Makes the contender, and answers a `Remote` until it closes the standard input."""
    calls = sys.stdin.buffer
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # what the contender prints, as vLLM does, must not land among the answers

    module_name, class_name = class_path.split(".")
    contender_class = getattr(importlib.import_module(module_name), class_name)
    contender = contender_class(*pickle.load(calls))
    answers.write(pickle.dumps(None))  # it is ready
    while calls.peek():
        method, args = pickle.load(calls)
        answer = getattr(contender, method)(*args)
        answers.write(pickle.dumps(answer))


if __name__ == "__main__":
    answer_calls(sys.argv[1])
