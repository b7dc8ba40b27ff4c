"""What a server is started with."""

from dataclasses import dataclass, field
from pathlib import Path

from steerline_data.vectors import Vectors
from steerline_server.limits import Limits


@dataclass(frozen=True)
class Settings:
    model: str
    engine: str = "torch"
    dtype: str | None = None
    device: str | None = None
    trust_remote_code: bool = False
    vllm_flags: tuple[str, ...] = ()
    vectors: Vectors | None = None
    data_dir: Path | None = None
    batch_tokens: int | None = None
    limits: Limits = field(default_factory=Limits)
    host: str = "127.0.0.1"
    port: int = 50051
    metrics_port: int | None = None
    token: str | None = field(default=None, repr=False)
    allow_unauthenticated: bool = False
    tls_cert: Path | None = None
    tls_key: Path | None = None
    grace_seconds: float = 25
    log_calls: bool = True
