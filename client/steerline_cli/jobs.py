"""Running a command's job into a folder."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from steerline_cli.output.progress import progress

if TYPE_CHECKING:
    import steerline as sl
    from steerline.runner.corpus import Corpus
    from steerline_data.specs import RunSpec
    from steerline_data.store.manifest import Kind


def write_folder(
    client: "sl.Client",
    spec: "RunSpec",
    corpus: "Corpus",
    held: Sequence["sl.Vectors | sl.Sae"],
    target: tuple["Kind", Path],
    doing: str,
    skip_too_long: bool,
) -> tuple[int, int]:
    """How many rows were run, and how many skipped."""
    from steerline.client import wait

    with progress(doing) as report:
        manifest = wait(client.runner.to_folders(spec, corpus, dict([target]), held, report, skip_too_long))
    return manifest.rows - len(manifest.skipped), len(manifest.skipped)
