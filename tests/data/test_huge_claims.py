"""Small vector and study files that claim to be huge are refused, under a cap on memory and processor time."""

import io
import json
import struct
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
import yaml

from steerline_analysis.study.data import shipped_studies

# One process runs the command on every file, and forks for each so that one that hits a cap spoils no other.
CAPPED = """
import os, resource, sys
import psutil, torch, gguf, steerline_analysis.study.lint, steerline_data.vectors
from steerline_cli.main import main

for file in sys.argv[1:]:
    if not os.fork():
        resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + (1 << 30),) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
        os.dup2(os.open(file + ".said", os.O_WRONLY | os.O_CREAT), 2)
        sys.argv[1:] = ["study", "check", file] if file.endswith(".yaml") else ["vectors", "show", file]
        try:
            main()
        except BaseException as error:
            print(error if isinstance(error, SystemExit) else repr(error), file=sys.stderr, flush=True)
        os._exit(0)  # a full exit takes a second, with torch imported
    os.wait()
"""
GUILT = shipped_studies()["guilt"]


def gguf(tensors, values, rest=b""):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, values) + rest


def npy(shape):
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": shape})
    return file.getvalue()


def archive(name, data, claimed=None):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as zipped:
        zipped.writestr(name, data)
        zipped.getinfo(name).file_size = claimed or len(data)
    return file.getvalue()


def safetensors(name, shape):
    header = json.dumps({name: {"dtype": "F32", "shape": shape, "data_offsets": [0, 8]}}).encode()
    return struct.pack("<Q", len(header)) + header + bytes(8)


def pt(content):
    torch.save(content, file := io.BytesIO())
    return file.getvalue()


def study(factors):
    spec = yaml.safe_load(GUILT.read_text())
    spec["factors"] += [spec["factors"][0] | {"name": f"f{n}"} for n in range(factors - 2)]
    spec["vignettes"]["slots"] += [f"f{n}" for n in range(factors - 2)]
    return yaml.safe_dump(spec).encode()


KEY = struct.pack("<Q", 1) + b"k"
ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12))
FILES = {
    "array.gguf": (gguf(0, 1, KEY + struct.pack("<IIQ", 9, 0, 2**40)), "claims 1,099,511,627,777 values"),
    "nested.gguf": (gguf(0, 1, KEY + struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 5000), "not a whole GGUF"),
    "string.gguf": (gguf(0, 1, KEY + struct.pack("<IQ", 8, 2**63)), "not a whole GGUF"),
    "tensors.gguf": (gguf(2**40, 0), "damaged, or it is a model"),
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
    "aliases.yaml": (f"{ALIASES}version: *a11".encode(), "line 6: its aliases"),
    "deep.yaml": (b"version: 1\ntitle: " + b"[" * 5000 + b"]" * 5000, "line 2: it is nested over 20 levels"),
    "factors.yaml": (study(24), "at most 12"),
}


@pytest.fixture(scope="module")
def said(tmp_path_factory):
    folder = tmp_path_factory.mktemp("claims")
    for name, (data, _) in FILES.items():
        (folder / name).write_bytes(data)
    subprocess.run([sys.executable, "-c", CAPPED, *FILES], cwd=folder, check=True, timeout=300)
    return {name: (folder / f"{name}.said").read_text() for name in FILES}


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
@pytest.mark.parametrize("name", FILES)
def test_the_file_is_refused_in_one_line(said, name):
    (line,) = said[name].splitlines()
    assert line.startswith(f"Error: {name}")
    assert FILES[name][1] in line
