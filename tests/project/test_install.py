"""What a new user gets today: the README's install with nothing pinned, which takes the newest of every library."""

import shutil

from support.installing import Environment


def test_the_readmes_install_makes_every_call(tiny_model, tmp_path):
    environment = Environment(tmp_path)
    environment.install_as_the_readme_says()
    environment.make_every_call(tiny_model())
    shutil.rmtree(tmp_path / "env")  # several GB, which pytest would keep
