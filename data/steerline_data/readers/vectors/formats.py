"""Choosing a vector file's reader."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from steerline_data.errors import SteerlineError
from steerline_data.readers.vectors.gguf_files import read_gguf
from steerline_data.readers.vectors.layout import Placed, find_vectors, is_plain_set
from steerline_data.readers.vectors.numpy_files import read_npy, read_npz
from steerline_data.readers.vectors.safetensors_files import is_safetensors, parse_safetensors
from steerline_data.readers.vectors.svec_files import read_svec
from steerline_data.readers.vectors.torch_files import read_torch

ENDINGS = (".safetensors", ".gguf", ".npy", ".npz", ".svec", ".pt", ".pth", ".bin")


def read_vector_file(path: Path, layers: Sequence[int] | None) -> tuple[Mapping[str, Placed], dict[str, str]]:
    """Returns the vectors by name, and the metadata, in which only a set of ours has a `format_version`.

    `layers` places the rows whose layers the file does not give, and leaves any others as they are.
    """
    content: object
    metadata: dict[str, str] = {}
    ending = ".safetensors" if is_safetensors(path) else path.suffix.lower()
    match ending:
        case ".safetensors":
            content, metadata = parse_safetensors(path.read_bytes())
            is_ours = "format_version" in metadata
            if is_ours or (layers is None and is_plain_set(content, metadata)):
                return content, metadata
        case ".gguf":
            content, metadata = read_gguf(path)
        case ".svec":
            content, metadata = read_svec(path)
        case ".npy":
            content = read_npy(path)
        case ".npz":
            content = read_npz(path)
        case ".pt" | ".pth" | ".bin":
            content = read_torch(path)
        case _:
            raise SteerlineError(f"its ending is unknown; a vector file ends in {', '.join(ENDINGS)}")
    return find_vectors(content, path, layers, metadata)
