"""Telling the user which extra to install."""

from importlib.util import find_spec

from steerline_data.errors import SteerlineError

_MODULES = {
    "server": ("torch", "transformers", "grpc_health", "grpc_reflection", "prometheus_client", "psutil", "uvicorn"),
    "play": ("nicegui", "fastapi", "uvicorn"),
    "vllm": ("vllm",),
    "ray": ("ray",),
}


def require_extra(extra: str) -> None:
    """Refuses to go on if a module of the extra is missing. It imports none of them."""
    if missing := [module for module in _MODULES[extra] if find_spec(module) is None]:
        raise SteerlineError(
            f"this needs the {extra} extra ({missing[0]} is not installed); "
            f'in a clone of Steerline, run: pip install ".[{extra}]"'
        )
