"""What a server is started with."""

import ipaddress
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from steerline_data.cases import Preset
from steerline_data.sae import Sae
from steerline_data.vectors import Vectors
from steerline_server.limits import Limits


@dataclass(frozen=True)
class Settings:
    model: str
    engine: str = "torch"
    dtype: str | None = None
    device: str | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    vllm_flags: tuple[str, ...] = ()
    vectors: Sequence[Vectors | Sae] = ()
    data_dir: Path | None = None
    batch_tokens: int | None = None
    kv_cache_bytes: int | None = None
    prefix_cache_bytes: int | None = None
    limits: Limits = field(default_factory=Limits)
    host: str = "127.0.0.1"
    port: int = 50051
    http_port: int | None = None
    presets: Mapping[str, Preset] = field(default_factory=dict)
    metrics_port: int | None = None
    token: str | None = field(default=None, repr=False)
    allow_unauthenticated: bool = False
    tls_cert: Path | None = None
    tls_key: Path | None = None
    grace_seconds: float = 25
    log_calls: bool = True

    @property
    def on_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    @property
    def bracketed_host(self) -> str:
        """Returns the host as it stands before a port, where an IPv6 address needs brackets."""
        return f"[{self.host}]" if ":" in self.host else self.host
