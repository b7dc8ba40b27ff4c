"""Jobs that are killed, or whose disk fills, and that then resume."""

import errno
import os
import resource
import subprocess

import pytest

import steerline as sl
from support.crashes import survive
from support.serving import COMMAND


@pytest.mark.parametrize(("kind", "victims"), [("dump", ["client"]), ("sweep", ["server", "client"])])
def test_a_killed_job_resumes_with_each_row_once(tiny_model, tmp_path, kind, victims):
    survive(tiny_model(), tmp_path, kind, victims)


def test_a_disk_that_fills_is_named_and_the_finished_shards_are_kept(server, tmp_path):
    texts = ["a"] * 256 + [f"{number} the cat sat on the mat" * 4 for number in range(256)]
    (tmp_path / "p.txt").write_text("\n".join(texts))
    command = [COMMAND, "dump", "p.txt", "--positions", "all", "--server", server.address, "--out", "out"]

    def little_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    failed = subprocess.run(command, cwd=tmp_path, preexec_fn=little_room, capture_output=True, text=True)
    assert f"Error: cannot write out/part-000000000256.parquet: {os.strerror(errno.EFBIG)}" in failed.stderr
    assert [path.name for path in (tmp_path / "out").glob("*part*")] == ["part-000000000000.parquet"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert sl.load(tmp_path / "out").manifest.complete
