"""A server in a subprocess. It watches its standard input, which closes however this process ends."""

import json
import subprocess
import sys
from collections.abc import Mapping

from steerline_data.errors import SteerlineError
from steerline_data.extras import require_extra


class LocalServer:
    def __init__(self, settings: Mapping[str, object]) -> None:
        require_extra("server")
        given = {name: value for name, value in settings.items() if value is not None}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "steerline_server", json.dumps(given)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # so that interrupting a notebook's cell does not end the server
        )

    def wait_until_ready(self) -> str:
        """The server's address."""
        assert self._process.stdout is not None
        with self._process.stdout as report:
            line = report.readline()
        if not line:
            raise SteerlineError(
                f"the server ended with status {self._process.wait()} while loading; -9 usually means too little memory"
            )
        outcome = json.loads(line)
        if "error" in outcome:
            raise SteerlineError(outcome["error"])
        return str(outcome["address"])

    def stop(self) -> None:
        assert self._process.stdin is not None
        self._process.stdin.close()
        try:
            self._process.wait(10)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
