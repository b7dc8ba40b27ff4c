"""`export`: a steer as a control vector, which llama.cpp adds to the blocks' outputs at scale 1."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

import numpy as np

from steerline.client import Client, client_of
from steerline.portable.measured_steer import MeasuredSteer
from steerline.portable.measuring import reply_logprobs
from steerline.portable.request import PortableOptions, Request
from steerline.portable.result import Portable
from steerline.portable.site_steers import SiteSteer, site_steers_of
from steerline.records import Info
from steerline_data.errors import SteerlineError
from steerline_data.files import check_can_be_made
from steerline_data.fixed_edits import Addition, FixedEdit
from steerline_data.readers.vectors.gguf_files import write_gguf
from steerline_data.readers.vectors.writable import is_gguf
from steerline_data.sites import STREAM, Site, space_of
from steerline_data.steer import Steer
from steerline_data.vectors import Vectors

_NAME = "exported control vector"
_LOWEST_LAYER = 1  # llama.cpp refuses a file that has a row for layer 0


def export(
    model: Client | str | os.PathLike[str],
    steers: Sequence[Steer],
    *,
    out: str | os.PathLike[str],
    **options: Unpack[PortableOptions],
) -> Portable:
    """Writes the steers, with their layers and doses folded in, as the GGUF control vector `out`.

    `model` is a client, or a hub name or a folder that is launched for this call. The vector is measured against the
    live steers, and is refused if it keeps less than `min_kept` of their effect.
    """
    request = Request.of("export", steers, options)
    path = Path(out)
    _check_new_file(path)
    with client_of(model, **request.launch_options) as client:
        site_steers = site_steers_of(client, request)
        _check_additions(site_steers)
        measured = MeasuredSteer.measure(client, request, site_steers)
        control = _control_vector(measured.absolute.edits, measured.info)
        at_scale_1 = Steer(_NAME, control.layers(_NAME))
        progress = request.progress("measuring the control vector")
        logprobs = reply_logprobs(client, measured.effect.replies, [at_scale_1], control, progress)
    result = measured.compared_with(logprobs, path, _moves(site_steers))

    info = measured.info
    metadata = {
        "model": info.model,
        "architecture": info.architecture,
        "model_layers": str(info.layers),
        "export": json.dumps(measured.record(result)),
    }
    _check_new_file(path)  # again, since that took a while
    write_gguf(path, control[_NAME], info.architecture, metadata)
    return result


def _check_new_file(path: Path) -> None:
    if not is_gguf(path):
        raise SteerlineError(f"a control vector's file ends in .gguf, and {path} does not")
    if path.exists():
        raise SteerlineError(f"{path} exists; delete it, or choose another name")
    check_can_be_made(path)


def _check_additions(site_steers: Sequence[SiteSteer]) -> None:
    for site_steer in site_steers:
        if site_steer.steer.op != "add":
            raise SteerlineError(
                f"a control vector can only add, and a steer has the op {site_steer.steer.op!r}; bake it"
            )
        if space_of(site_steer.site.component) != STREAM:
            raise SteerlineError(
                f"a control vector adds to {STREAM}, and a steer acts on the {site_steer.site.component}; bake it"
            )


def _control_vector(edits: Sequence[FixedEdit], info: Info) -> Vectors:
    rows = np.zeros((info.layers, info.hidden), np.float32)
    for edit in edits:
        assert isinstance(edit, Addition)
        rows[_layer_for(edit.site)] += edit.row
    return Vectors({_NAME: rows})


def _layer_for(site: Site) -> int:
    """Returns the layer whose output is the nearest place to the site at which a control vector can add."""
    layer = site.layer - 1 if site.component == "resid_pre" else site.layer
    return max(layer, _LOWEST_LAYER)


def _moves(site_steers: Sequence[SiteSteer]) -> list[str]:
    """Describes the additions that `_layer_for` moves past some of the model's work."""
    sites = [site_steer.site for site_steer in site_steers]
    moves = []
    if any(site.order < Site(_LOWEST_LAYER, "attn_out").order for site in sites):
        moves.append("What was added below layer 1 is added after it, since llama.cpp cannot add earlier.")
    if any(site.component in ("attn_out", "resid_mid") for site in sites):
        moves.append("What was added before a layer's MLP is added after it.")
    return moves
