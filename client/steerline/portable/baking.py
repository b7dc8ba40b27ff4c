"""`bake`: a steer as an ordinary checkpoint. `steerline_server.baking` edits the weights."""

import json
import os
from collections.abc import Sequence
from importlib.metadata import entry_points
from pathlib import Path
from typing import Unpack

from steerline.client import Client, client_of, launch
from steerline.portable.measured_steer import MeasuredSteer
from steerline.portable.measuring import reply_logprobs
from steerline.portable.new_folder import check_new_folder, new_folder
from steerline.portable.request import PortableOptions, Request
from steerline.portable.result import Portable
from steerline.portable.site_steers import site_steers_of
from steerline_data.errors import SteerlineError
from steerline_data.extras import require_extra
from steerline_data.fixed_edits import Baker
from steerline_data.readers.vectors.writable import is_gguf
from steerline_data.steer import Steer

RECORD = "steerline_bake.json"
_FORMAT = 1


def bake(
    model: Client | str | os.PathLike[str],
    steers: Sequence[Steer],
    *,
    out: str | os.PathLike[str],
    **options: Unpack[PortableOptions],
) -> Portable:
    """Writes a checkpoint that behaves as the steered model into `out`, a new or empty folder.

    `model` is a client, or a hub name or a folder that is launched for this call. The checkpoint is then loaded and
    measured against the live steers, and is refused if it keeps less than `min_kept` of their effect.
    """
    request = Request.of("bake", steers, options)
    require_extra("server")
    folder = Path(out)
    if is_gguf(folder):
        raise SteerlineError(
            f"bake writes a folder, and {folder} is named as a GGUF file; for a control vector, export"
        )
    check_new_folder(folder)
    with client_of(model, **request.launch_options) as client:
        info = client.info()
        baker = _baker_of(info.model, info.revision)
        baker.check_outside(folder)
        site_steers = site_steers_of(client, request)
        # Whether the weights can express an edit does not depend on its dose, which takes longer to find.
        at_any_dose = [edit for site_steer in site_steers for edit in site_steer.fixed_edits(state_norm=1)]
        baker.check(at_any_dose)
        measured = MeasuredSteer.measure(client, request, site_steers)

    with new_folder(folder) as unfinished:
        baked = baker.write(measured.absolute.edits, unfinished, request.progress("writing the weights"))
        # A model that was launched here has ended by now, so that the two need not fit in memory together.
        launch_options = request.launch_options | {"revision": None, "dtype": info.dtype}
        with launch(unfinished, **launch_options) as client:
            progress = request.progress("measuring the baked model")
            logprobs = reply_logprobs(client, measured.effect.replies, progress=progress)
        result = measured.compared_with(logprobs, folder, baked.differences)
        record = {
            "format_version": _FORMAT,
            **measured.record(result),
            "config_changes": baked.config_changes,
            "changed_tensors": baked.changed_tensors,
            "new_tensors": baked.new_tensors,
        }
        (unfinished / RECORD).write_text(json.dumps(record, indent=2), encoding="utf-8")
    return result


def _baker_of(model: str, revision: str) -> Baker:
    """Finds the baker through an entry point, since the SDK itself imports nothing of the server."""
    baker: Baker = entry_points(group="steerline")["bake"].load()(model, revision)
    return baker
