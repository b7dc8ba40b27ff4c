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
    """Yields the top-level name of each module that a file imports."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.partition(".")[0]


def declared_distributions():
    """Returns the names of what a user's install may bring: the dependencies, and every extra but `dev`."""
    requirements = list(SETTINGS["project"]["dependencies"])
    for extra, extra_requirements in SETTINGS["project"]["optional-dependencies"].items():
        if extra != "dev":
            requirements += extra_requirements
    return {canonicalize_name(Requirement(requirement).name) for requirement in requirements}


def test_every_library_that_is_imported_is_declared():
    modules = set()
    for package in PACKAGES:
        for path in package.rglob("*.py"):
            modules.update(imported(path))
    libraries = modules - sys.stdlib_module_names - {package.name for package in PACKAGES}
    assert "torch" in libraries

    declared = declared_distributions()
    providers = packages_distributions()
    undeclared = []
    for library in libraries:
        distributions = providers.get(library, [library])  # one that is not installed goes by its own name
        if declared.isdisjoint(map(canonicalize_name, distributions)):
            undeclared.append(library)
    assert undeclared == []


def test_the_packages_hold_no_link_which_a_windows_clone_would_make_a_text_file():
    assert [path for package in PACKAGES for path in package.rglob("*") if path.is_symlink()] == []
    assert (ROOT / "data/steerline_data/studies/jealousy/study.yaml").is_file()
