"""All that defines a sparse autoencoder apart from its weights."""

from typing import Literal

import pydantic

from steerline_data.sites import Component


class SaeSettings(pydantic.BaseModel, frozen=True, extra="forbid"):
    """Says where an SAE reads, how it prepares a state, and how many features may be active."""

    site: Component
    layer: pydantic.NonNegativeInt
    # Whether to subtract each state's mean over its width first. With None, a server finds out: see `Sae.on_model`.
    center: bool | None = False
    bos: bool = False  # it was trained on texts that are led by the model's start token
    normalize: Literal["none", "constant_norm_rescale", "layer_norm"] = "none"
    k: pydantic.PositiveInt | None = None  # only the k largest features are active
    groupmax: bool = False  # those are the largest of each of k equal, consecutive groups
    module_output: bool = False  # it reads a module's own output, which is the site only if no norm follows
