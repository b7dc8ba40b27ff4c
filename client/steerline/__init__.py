"""Steerline's Python SDK: steered scores, sweeps and activations from a served model."""

from steerline.async_client import AsyncClient
from steerline.calibration import Calibration
from steerline.client import Client, connect, launch
from steerline.records import Info, Tokens
from steerline_data.errors import LowMassWarning, SteerlineError
from steerline_data.generating import Monitor, Token
from steerline_data.prompt import Prompt
from steerline_data.results import Results, load
from steerline_data.steer import Steer
from steerline_data.vectors import Vectors

__all__ = [
    "AsyncClient",
    "Calibration",
    "Client",
    "Info",
    "LowMassWarning",
    "Monitor",
    "Prompt",
    "Results",
    "Steer",
    "SteerlineError",
    "Token",
    "Tokens",
    "Vectors",
    "connect",
    "launch",
    "load",
]
