"""What an install needs from the repository."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import steerline

ROOT = Path(steerline.__file__).parents[2]
SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text())
PACKAGES = [ROOT / path for path in SETTINGS["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]]


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.partition(".")[0]


def test_every_library_that_is_imported_is_declared():
    extras = SETTINGS["project"]["optional-dependencies"]
    lines = SETTINGS["project"]["dependencies"] + [line for name in extras if name != "dev" for line in extras[name]]
    declared, providers = {canonicalize_name(Requirement(line).name) for line in lines}, packages_distributions()
    modules = {name for package in PACKAGES for path in package.rglob("*.py") for name in imported(path)}
    modules -= sys.stdlib_module_names | {package.name for package in PACKAGES}
    assert "torch" in modules
    assert [name for name in modules if declared.isdisjoint(map(canonicalize_name, providers.get(name, [name])))] == []


def test_the_packages_hold_no_link_which_a_windows_clone_would_make_a_text_file():
    assert [path for package in PACKAGES for path in package.rglob("*") if path.is_symlink()] == []
    assert (ROOT / "data/steerline_data/studies/jealousy/study.yaml").is_file()
