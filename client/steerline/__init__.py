"""Steerline's Python SDK: steered scores, sweeps and activations from a served model."""

from typing import TYPE_CHECKING

from steerline.async_client import AsyncClient
from steerline.calibration import Calibration
from steerline.client import Client, connect, launch
from steerline.files import read_cases, read_pairs, read_prompts
from steerline.fitted import Fitted
from steerline.fitting import fit
from steerline.generation import Generation
from steerline.overviews import overview
from steerline.portable.baking import bake
from steerline.portable.exporting import export
from steerline.portable.result import Portable
from steerline.probing.features import FeatureProbe
from steerline.records import Info, Tokens
from steerline.stored import stored_kind
from steerline.studies import StudyRun, run_study
from steerline.summaries import agreement, plot, summary
from steerline.trained import Trained
from steerline_data.display import visible
from steerline_data.errors import ChanceWarning, LowMassWarning, SteerlineError
from steerline_data.features.report import Features
from steerline_data.generating import Monitor, Sampling, Token
from steerline_data.overviews.overview import Overview
from steerline_data.prompt import Prompt
from steerline_data.sae import Sae
from steerline_data.steer import Steer
from steerline_data.store.results import Results, load
from steerline_data.summaries.agreement import Agreement
from steerline_data.trait import Trait
from steerline_data.vectors import Vectors

if TYPE_CHECKING:
    from steerline_data.circuits.circuit import Circuit
    from steerline_data.tuned.record import Tuned

__all__ = [
    "Agreement",
    "AsyncClient",
    "Calibration",
    "ChanceWarning",
    "Circuit",
    "Client",
    "FeatureProbe",
    "Features",
    "Fitted",
    "Generation",
    "Info",
    "LowMassWarning",
    "Monitor",
    "Overview",
    "Portable",
    "Prompt",
    "Results",
    "Sae",
    "Sampling",
    "Steer",
    "SteerlineError",
    "StudyRun",
    "Token",
    "Tokens",
    "Trained",
    "Trait",
    "Tuned",
    "Vectors",
    "agreement",
    "bake",
    "connect",
    "export",
    "fit",
    "launch",
    "load",
    "overview",
    "plot",
    "read_cases",
    "read_pairs",
    "read_prompts",
    "run_study",
    "stored_kind",
    "summary",
    "visible",
]


def __getattr__(name: str) -> "type[Circuit] | type[Tuned]":
    """Imports these two when they are first used. They need polars, which is slow to load."""
    if name == "Circuit":
        from steerline_data.circuits.circuit import Circuit

        return Circuit
    if name == "Tuned":
        from steerline_data.tuned.record import Tuned

        return Tuned
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
