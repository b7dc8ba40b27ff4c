"""The subprocess behind `steerline.launch`: reports one JSON line, then serves until its standard input closes."""

import asyncio
import json
import os
import sys
import threading

from steerline_data.errors import SteerlineError
from steerline_server.limits import Limits
from steerline_server.settings import Settings
from steerline_server.transport.server import serve


def main() -> None:
    report = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # what libraries print must not be taken for the report

    def end_with_parent() -> None:
        os.read(0, 1)
        os._exit(0)

    threading.Thread(target=end_with_parent, daemon=True).start()
    given = json.loads(sys.argv[1])
    limits = Limits.of({}, given.get("engine", Settings.engine))
    settings = Settings(**given, limits=limits, token=os.environ.pop("STEERLINE_TOKEN"), port=0, log_calls=False)
    try:
        asyncio.run(serve(settings, lambda address, *_: print(json.dumps({"address": address}), file=report)))
    except SteerlineError as error:
        print(json.dumps({"error": str(error)}), file=report)


if __name__ == "__main__":
    main()
