"""A server in a subprocess. It watches its standard input, which closes however this process ends."""

import json
import os
import secrets
import subprocess
import sys
from collections.abc import Mapping

from steerline.replica import ServerLost
from steerline_data.errors import SteerlineError
from steerline_data.extras import require_extra

_KILLED = -9  # the status after SIGKILL, which is how Linux ends a process when memory runs out
_STOP_SECONDS = 10


class LocalServer:
    def __init__(self, settings: Mapping[str, object]) -> None:
        require_extra("server")
        given = {name: value for name, value in settings.items() if value is not None}
        self.token = secrets.token_urlsafe(32)  # or any user of the machine could call it
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "steerline_server", json.dumps(given)],
            env=os.environ | {"STEERLINE_TOKEN": self.token},  # others can read a command line, but not this
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # so that interrupting a notebook's cell does not end the server
        )

    def wait_until_ready(self) -> str:
        """Returns the server's address, once it has loaded its model."""
        assert self._process.stdout is not None
        with self._process.stdout as report:
            line = report.readline()
        if not line:
            status = self._process.wait()
            if status == _KILLED:
                cause = "that usually means too little memory, and --dtype bfloat16 takes half as much as float32"
            else:
                cause = "what it printed above says why"
            raise ServerLost(f"the server ended with status {status} while loading; {cause}")
        outcome = json.loads(line)
        if "error" in outcome:
            raise SteerlineError(outcome["error"])
        return str(outcome["address"])

    def stop(self) -> None:
        assert self._process.stdin is not None
        self._process.stdin.close()
        try:
            self._process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
