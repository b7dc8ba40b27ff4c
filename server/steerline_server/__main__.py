"""The subprocess behind `steerline.launch`: reports one JSON line, then serves until its standard input closes."""

import asyncio
import json
import os
import sys
import threading
from collections.abc import Mapping

from steerline_data.errors import SteerlineError
from steerline_server.engines.base import ModelInfo
from steerline_server.limits import Limits
from steerline_server.settings import Settings
from steerline_server.transport.server import serve

_STDIN, _STDOUT, _STDERR = 0, 1, 2  # file descriptors


def main() -> None:
    report = os.fdopen(os.dup(_STDOUT), "w", buffering=1)
    os.dup2(_STDERR, _STDOUT)  # what libraries print must not be taken for the report

    def end_with_parent() -> None:
        os.read(_STDIN, 1)
        os._exit(0)

    def report_ready(address: str, info: ModelInfo, urls: Mapping[str, str]) -> None:
        print(json.dumps({"address": address}), file=report)

    threading.Thread(target=end_with_parent, daemon=True).start()
    given = json.loads(sys.argv[1])
    limits = Limits.of({}, given.get("engine", Settings.engine))
    token = os.environ.pop("STEERLINE_TOKEN")
    settings = Settings(**given, limits=limits, token=token, port=0, log_calls=False)
    try:
        asyncio.run(serve(settings, report_ready))
    except SteerlineError as error:
        print(json.dumps({"error": str(error)}), file=report)


if __name__ == "__main__":
    main()
