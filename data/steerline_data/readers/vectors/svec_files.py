"""The .svec of IBM's activation-steering: JSON, with a direction for each layer."""

from pathlib import Path

import pydantic

from steerline_data.errors import SteerlineError
from steerline_data.readers.formats.text import read_text
from steerline_data.readers.vectors.gguf_files import MODEL_HINT, NO_HINT


class _SteeringVector(pydantic.BaseModel, defer_build=True):
    model_type: str = NO_HINT
    directions: dict[int, list[float]]


def read_svec(path: Path) -> tuple[dict[int, list[float]], dict[str, str]]:
    """Returns each layer's row, and the metadata."""
    try:
        stored = _SteeringVector.model_validate_json(read_text(path))
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        field = ".".join(map(str, fault["loc"]))
        cause = f"{field}: {fault['msg']}" if field else fault["msg"]
        raise SteerlineError(f"not a .svec file, which is JSON with `directions` by layer ({cause})") from None
    return stored.directions, {MODEL_HINT: stored.model_type}
