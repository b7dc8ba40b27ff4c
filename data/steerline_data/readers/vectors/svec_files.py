"""The .svec of IBM's activation-steering: JSON, with a direction for each layer."""

from pathlib import Path

import pydantic

from steerline_data.errors import SteerlineError
from steerline_data.readers.formats.text import read_text
from steerline_data.readers.vectors.gguf_files import MODEL_HINT


class _SteeringVector(pydantic.BaseModel):
    model_type: str = "unknown"
    directions: dict[int, list[float]]


def read_svec(path: Path) -> tuple[dict[int, list[float]], dict[str, str]]:
    """Each layer's row, and metadata."""
    try:
        stored = _SteeringVector.model_validate_json(read_text(path))
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        cause = ": ".join(filter(None, [".".join(map(str, fault["loc"])), fault["msg"]]))
        raise SteerlineError(f"not a .svec file, which is JSON with `directions` by layer ({cause})") from None
    return stored.directions, {MODEL_HINT: stored.model_type}
