"""What keeps Ray from probing outside addresses. Read its source again before raising its version."""

import os
import secrets
import sys
from pathlib import Path

from huggingface_hub.constants import HF_HOME

RAY = Path(sys.executable).with_name("ray")
NODE_FLAGS = ["--num-gpus=0", '--resources={"TPU": 0}', "--object-store-memory=200000000"]
HEAD_FLAGS = ["--head", "--include-dashboard=false", *NODE_FLAGS]


def ray_environment(home):
    """Returns the environment of one cluster. `home` is a new folder, with a path short enough for Unix sockets."""
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    return os.environ | {
        "HOME": str(home),
        "HF_HOME": HF_HOME,
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_TMPDIR": str(home),
    }
