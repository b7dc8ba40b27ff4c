"""What `steerline serve` runs. The command declares the flags, and finds this through an entry point."""

import asyncio
from collections.abc import Mapping
from typing import Any

from steerline_data.display import visible
from steerline_server.engines.base import ModelInfo
from steerline_server.limits import Limits
from steerline_server.settings import Settings
from steerline_server.transport import server


def serve(limits: Mapping[str, str], engine: str, **other_settings: Any) -> None:
    """Runs a server until a signal stops it. `other_settings` are fields of `Settings`."""
    settings = Settings(limits=Limits.of(limits, engine), engine=engine, **other_settings)
    asyncio.run(server.serve(settings, _announce))


def _announce(address: str, info: ModelInfo, urls: Mapping[str, str]) -> None:
    for name, url in urls.items():
        print(f"{name} at {url}")
    if info.path_reason:
        print(visible(f"Taking the plain path, because {info.path_reason}"))
    how = f"{info.engine} engine, {info.path} path, {info.dtype}, {info.device}"
    print(visible(f"Serving {info.model} ({how}) on {address}"), flush=True)
