"""What a server is started with."""

from dataclasses import dataclass
from pathlib import Path

from steerline_data.vectors import Vectors


@dataclass(frozen=True)
class Settings:
    model: str
    engine: str = "torch"
    dtype: str | None = None
    device: str | None = None
    host: str = "127.0.0.1"
    port: int = 50051
    vectors: Vectors | None = None
    data_dir: Path | None = None
    batch_tokens: int | None = None
    max_steers: int = 4
    vllm_flags: tuple[str, ...] = ()
