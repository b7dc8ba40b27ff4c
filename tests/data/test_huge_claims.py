"""Small vector and study files that claim to be huge are refused, under a cap on memory and processor time."""

import io
import json
import struct
import sys
import zipfile

import numpy as np
import pytest
import torch
import yaml

from steerline_analysis.study.data import shipped_studies
from support.capped import run_capped

GUILT = shipped_studies()["guilt"]
GGUF_VERSION = 3
GGUF_UINT8 = 0
GGUF_STRING = 8
GGUF_ARRAY = 9


def gguf_header(tensors, fields):
    return b"GGUF" + struct.pack("<IQQ", GGUF_VERSION, tensors, fields)


def gguf_with_one_field(kind, value):
    name = struct.pack("<Q", 1) + b"k"
    return gguf_header(tensors=0, fields=1) + name + struct.pack("<I", kind) + value


def start_of_gguf_array(kind_of_members, length):
    return struct.pack("<IQ", kind_of_members, length)


def npy(shape):
    """Returns the header of a .npy file, without its numbers."""
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
    return file.getvalue()


def archive(name, data, claimed=None):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as zipped:
        zipped.writestr(name, data)
        zipped.getinfo(name).file_size = claimed or len(data)
    return file.getvalue()


def safetensors(name, shape):
    header = json.dumps({name: {"dtype": "F32", "shape": shape, "data_offsets": [0, 8]}}).encode()
    return struct.pack("<Q", len(header)) + header + bytes(8)


def pt(content):
    file = io.BytesIO()
    torch.save(content, file)
    return file.getvalue()


def study(factors):
    spec = yaml.safe_load(GUILT.read_text())
    added = [f"f{number}" for number in range(factors - len(spec["factors"]))]
    spec["factors"] += [spec["factors"][0] | {"name": name} for name in added]
    spec["vignettes"]["slots"] += added
    return yaml.safe_dump(spec).encode()


def nested_aliases(levels):
    """Returns YAML in which each level is a list of nine aliases of the level before."""
    lines = ["a0: &a0 [x, x]"]
    for level in range(1, levels + 1):
        aliases = ", ".join([f"*a{level - 1}"] * 9)
        lines.append(f"a{level}: &a{level} [{aliases}]")
    lines.append(f"version: *a{levels}")
    return "\n".join(lines).encode()


FILES = {  # each file's bytes, and a part of the message that refuses it
    "array.gguf": (
        gguf_with_one_field(GGUF_ARRAY, start_of_gguf_array(GGUF_UINT8, 2**40)),
        "claims 1,099,511,627,777 values",
    ),
    "nested.gguf": (gguf_with_one_field(GGUF_ARRAY, start_of_gguf_array(GGUF_ARRAY, 1) * 5000), "not a whole GGUF"),
    "string.gguf": (gguf_with_one_field(GGUF_STRING, struct.pack("<Q", 2**63)), "not a whole GGUF"),
    "tensors.gguf": (gguf_header(tensors=2**40, fields=0), "damaged, or it is a model"),
    "shape.npy": (npy((2**20, 2**20)), "not a .npy file"),
    "shape.npz": (archive("v.npy", npy((2**20, 2**20))), "not a .npz file"),
    "packed.npz": (archive("v.npy", npy((2**15, 2**14)), claimed=2**31), "far more than its own size"),
    "shape.safetensors": (safetensors("v", [2**20, 2**20]), "not a safetensors file"),
    "header.safetensors": (struct.pack("<Q", 2**40) + b"{}", "not a safetensors file"),
    "layer.safetensors": (safetensors("layer_2000000000", [2]), "far more than its own size"),
    "layer.svec": (b'{"directions": {"2000000000": [1, 2]}}', "far more than its own size"),
    "deep.svec": (b'{"directions": ' + b"[" * 100_000, "not a .svec file"),
    "layer.pt": (pt({2_000_000_000: torch.ones(2)}), "far more than its own size"),
    "layers.pt": (pt({f"v{n}": {9000: torch.ones(4096)} for n in range(20)}), "far more than its own size"),
    "view.pt": (pt(torch.ones(1).expand(2**15, 2**15)), "far more than its own size"),
    "sparse.pt": (pt(torch.empty(2**15, 2**15, layout=torch.sparse_coo)), "far more than its own size"),
    "repeats.pt": (pt([[[torch.ones(4)] * 1000] * 1000] * 1000), "far more than its own size"),
    "packed.pt": (archive("v/data/0", b"", claimed=2**31), "far more than its own size"),
    "aliases.yaml": (nested_aliases(11), "line 6: its aliases"),
    "deep.yaml": (b"version: 1\ntitle: " + b"[" * 5000 + b"]" * 5000, "line 2: it is nested over 20 levels"),
    "factors.yaml": (study(24), "at most 12"),
}


@pytest.fixture(scope="module")
def stderr(tmp_path_factory):
    """Maps each file's name to what the command that reads it printed."""
    folder = tmp_path_factory.mktemp("claims")
    commands = {}
    for name, (data, _) in FILES.items():
        (folder / name).write_bytes(data)
        commands[name] = ["study", "check", name] if name.endswith(".yaml") else ["vectors", "show", name]
    imports = ["torch", "gguf", "steerline_analysis.study.lint", "steerline_data.vectors"]
    return run_capped(folder, commands, imports=imports, more_bytes=1 << 30, seconds=10)


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
@pytest.mark.parametrize("name", FILES)
def test_the_file_is_refused_in_one_line(stderr, name):
    _, message = FILES[name]
    [line] = stderr[name].splitlines()
    assert line.startswith(f"Error: {name}")
    assert message in line
